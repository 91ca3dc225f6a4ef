"""Reductions and dense copies as differentiable functions.

Each is linear in the features, a maximum once its winners are fixed. It and its adjoint are therefore each other's
derivatives, to any order. As in `_autograd`, autograd is bypassed unless something will be recorded.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import Function

from tapconv._autograd import is_recorded
from tapconv._backends.choice import TRACED, for_device, for_map, for_values
from tapconv._backends.interface import Backend, Links, Reduction, RowTable


def reduce(links: Links, reduction: Reduction, features: Tensor, rows: int) -> Tensor:
    backend = for_device(features.device) if isinstance(links, RowTable) else for_map(links)
    if is_recorded(features) and backend is not TRACED:
        return cast(Tensor, _Reduce.apply(features, links, reduction, rows))
    return backend.reduce(links, reduction, features, rows)


def gather(table: RowTable, features: Tensor) -> Tensor:
    """For each row of the table, the weighted sum of the rows that it names."""
    return reduce(table, Reduction.sum, features, table.rows.shape[0])


def to_dense(coords: Tensor, features: Tensor, shape: Sequence[int]) -> Tensor:
    backend = for_device(coords.device)
    if is_recorded(features) and backend is not TRACED:
        return cast(Tensor, _ToDense.apply(features, coords, shape))
    return backend.to_dense(coords, features, shape)


def from_dense(coords: Tensor, dense: Tensor) -> Tensor:
    backend = for_device(coords.device)
    if is_recorded(dense) and backend is not TRACED:
        return cast(Tensor, _FromDense.apply(dense, coords))
    return backend.from_dense(coords, dense)


def backend_of(links: Links) -> Backend:
    return for_values(links.rows.device) if isinstance(links, RowTable) else for_map(links)


def empty_trace(reduction: Reduction, features: Tensor, rows: int) -> Tensor | None:
    """Room for what the gradient of a reduction into `rows` rows needs."""
    if reduction is Reduction.sum:
        return None
    return features.new_empty((rows, features.shape[1]) if reduction is Reduction.max else (rows,), dtype=torch.int32)


class _Reduce(Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, links: Links, reduction: Reduction, rows: int) -> Tensor:
        trace = empty_trace(reduction, features, rows)
        ctx.save_for_backward(trace)
        ctx.call = links, reduction, features.shape[0]
        return backend_of(links).reduce(links, reduction, features, rows, trace)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        links, reduction, rows = ctx.call
        (trace,) = ctx.saved_tensors
        if is_recorded(grad):
            return _ReduceGrad.apply(grad, links, reduction, rows, trace), None, None, None
        return backend_of(links).reduce_grad(links, reduction, grad, rows, trace), None, None, None


class _ReduceGrad(Function):
    @staticmethod
    def forward(
        ctx: Any, output_grad: Tensor, links: Links, reduction: Reduction, rows: int, trace: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(trace)
        ctx.call = links, reduction, output_grad.shape[0]
        return backend_of(links).reduce_grad(links, reduction, output_grad, rows, trace)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        links, reduction, rows = ctx.call
        if reduction is Reduction.max:  # An output without a winner has -1, and reads the row of zeros put in front.
            result = torch.nn.functional.pad(grad, (0, 0, 1, 0)).gather(0, ctx.saved_tensors[0].long() + 1)
        else:
            result = reduce(links, reduction, grad, rows)
        return result, None, None, None, None


class _ToDense(Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, coords: Tensor, shape: Sequence[int]) -> Tensor:
        ctx.coords = coords
        return for_values(coords.device).to_dense(coords, features, shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return from_dense(ctx.coords, grad), None, None


class _FromDense(Function):
    @staticmethod
    def forward(ctx: Any, dense: Tensor, coords: Tensor) -> Tensor:
        ctx.call = coords, dense.shape
        return for_values(coords.device).from_dense(coords, dense)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        coords, shape = ctx.call
        return to_dense(coords, grad, shape), None
