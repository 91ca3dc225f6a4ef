"""The part of the native back end that is no matrix product."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tapconv import _core
from tapconv._backends.interface import Curve, Links, Reduction, RowTable


def reduce(links: Links, reduction: Reduction, features: Tensor, rows: int, trace: Tensor | None = None) -> Tensor:
    output = features.new_empty(rows, features.shape[1])
    _core.reduce(links, reduction, features.contiguous(), output, trace)
    return output


def reduce_grad(links: Links, reduction: Reduction, output_grad: Tensor, rows: int, trace: Tensor | None) -> Tensor:
    input_grad = output_grad.new_empty(rows, output_grad.shape[1])
    _core.reduce_grad(links, reduction, output_grad.contiguous(), input_grad, trace)
    return input_grad


def find_rows(
    coords: Tensor, grid: Sequence[int], batch_size: int | None, points: Tensor, scale: Sequence[int]
) -> RowTable:
    rows = coords.new_empty(points.shape[0], 1)
    _core.find_rows(coords, grid, points.contiguous(), scale, rows, batch_size)
    return RowTable(rows)


def find_corners(
    coords: Tensor, grid: Sequence[int], batch_size: int | None, points: Tensor, dtype: torch.dtype
) -> RowTable:
    rows = coords.new_empty(points.shape[0], 2 ** len(grid))
    weights = torch.empty_like(rows, dtype=torch.promote_types(dtype, torch.float32))
    _core.find_corners(coords, grid, points.contiguous(), rows, weights, batch_size)
    return RowTable(rows, weights)


def prune_sites(coords: Tensor, grid: Sequence[int], keep: Tensor) -> tuple[Tensor, RowTable]:
    kept, rows = _core.prune_sites(coords, grid, keep.int().contiguous())
    return kept, RowTable(rows)


def to_dense(coords: Tensor, features: Tensor, shape: Sequence[int]) -> Tensor:
    dense = features.new_empty(shape)
    _core.to_dense(coords, features.contiguous(), dense)
    return dense


def from_dense(coords: Tensor, dense: Tensor) -> Tensor:
    features = dense.new_empty(coords.shape[0], dense.shape[1])
    _core.from_dense(coords, dense.contiguous(), features)
    return features


def nonzero_sites(dense: Tensor) -> Tensor:
    return _core.nonzero_sites(dense.contiguous())


def encode_sites(curve: Curve, coords: Tensor, grid: Sequence[int], batch_size: int) -> Tensor:
    codes = coords.new_empty(coords.shape[0], dtype=torch.int64)
    _core.encode_sites(curve, coords, grid, batch_size, codes)
    return codes


def decode_sites(curve: Curve, codes: Tensor, grid: Sequence[int]) -> Tensor:
    coords = codes.new_empty(codes.numel(), 1 + len(grid), dtype=torch.int32)
    _core.decode_sites(curve, codes.contiguous(), coords, grid)
    return coords
