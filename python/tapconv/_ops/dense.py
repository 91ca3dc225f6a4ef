"""Copying rows to a dense tensor and from one. Each is the other's derivative."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tapconv import _core
from tapconv._backends.pytorch.cells import Directory, cells_of, divide
from tapconv._ops.operation import operation
from tapconv._ops.schema import Axes


@operation()
def to_dense(coords: Tensor, features: Tensor, shape: Axes) -> Tensor:
    return features.new_empty(shape)


@to_dense.native
def _(coords: Tensor, features: Tensor, shape: Axes) -> Tensor:
    dense = features.new_empty(shape)
    _core.to_dense(coords, features.contiguous(), dense)
    return dense


@to_dense.pytorch
def _(coords: Tensor, features: Tensor, shape: Axes) -> Tensor:
    rows, samples, places = _shown(coords, shape)
    dense = features.new_zeros(tuple(shape))
    dense.flatten(2)[samples, :, places] = features[rows]
    return dense


@operation()
def from_dense(coords: Tensor, dense: Tensor) -> Tensor:
    return dense.new_empty(coords.shape[0], dense.shape[1])


@from_dense.native
def _(coords: Tensor, dense: Tensor) -> Tensor:
    features = from_dense.shapes(coords, dense)
    _core.from_dense(coords, dense.contiguous(), features)
    return features


@from_dense.pytorch
def _(coords: Tensor, dense: Tensor) -> Tensor:
    rows, samples, places = _shown(coords, dense.shape)
    features = dense.new_zeros(coords.shape[0], dense.shape[1])
    features[rows] = dense.flatten(2)[samples, :, places]
    return features


def _save(ctx: Any, arguments: Sequence[Any], _: Tensor) -> None:
    # Without the cache, or a change to the caller's copy of the coordinates would stop the backward pass.
    ctx.coords, ctx.shape = arguments[0].detach(), arguments[1].shape


to_dense.derivative(_save, lambda ctx, grad: (None, from_dense(ctx.coords, grad)))
from_dense.derivative(_save, lambda ctx, grad: (None, to_dense(ctx.coords, grad, ctx.shape)))


def _shown(coords: Tensor, shape: Axes) -> tuple[Tensor, Tensor, Tensor]:
    """The lowest row at each site of a dense tensor, with its sample and its place in that sample's flattened grid."""
    cells = cells_of(coords, shape[2:], shape[0])
    rows = Directory(cells).lowest_rows()
    return rows, *divide(cells[rows], math.prod(shape[2:]))
