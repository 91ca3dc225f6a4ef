"""Finding rows at points and by a mask, and moving them to and from dense tensors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tapconv import _core
from tapconv._backends.interface import RowTable
from tapconv._backends.pytorch.cells import Directory, cells_at, cells_of, divide, indices_of
from tapconv._backends.pytorch.checks import require_device, require_vector, without_rows
from tapconv._backends.pytorch.sums import sum_dtype


def find_rows(
    coords: Tensor, grid: Sequence[int], batch_size: int | None, points: Tensor, scale: Sequence[int]
) -> RowTable:
    directory = _checked_search(coords, grid, batch_size, points, scale)
    samples, *positions = _whole(points).unbind(1)
    positions = [divide(position, factor)[0] for position, factor in zip(positions, scale, strict=True)]
    cells = cells_at([samples, *positions], grid)
    return RowTable(directory.find(cells).int()[:, None])


def find_corners(
    coords: Tensor, grid: Sequence[int], batch_size: int | None, points: Tensor, dtype: torch.dtype
) -> RowTable:
    directory = _checked_search(coords, grid, batch_size, points, (1,) * len(grid))
    dtype = sum_dtype(dtype)
    points = points.to(torch.promote_types(points.dtype, dtype))
    corners = torch.arange(2 ** len(grid), device=points.device)
    columns, weights = [_whole(points[:, :1])], points.new_ones(1)
    for axis, position in enumerate(points[:, 1:, None].unbind(1)):
        # Not `position + 0.5`, which would round.
        floor = position.floor()
        inward = position - floor
        beyond_centre = inward >= 0.5
        below = floor.nan_to_num(-2).clamp(-2, 2.0**31).long() - 1 + beyond_centre
        upper = ((corners & 2**axis) != 0).long()
        columns.append(below + upper)
        distance = torch.where(beyond_centre, inward - 0.5, 0.5 - inward)  # From the centre of the point's own cell.
        weights = weights * torch.where((upper == 1) == beyond_centre, distance, 1 - distance)

    # A corner without weight is left out, or its NaN would reach a point that lies exactly on another centre.
    weights = weights.to(dtype)
    rows = directory.find(cells_at(columns, grid)).masked_fill(~(weights > 0), -1)
    weights = weights.masked_fill(rows < 0, 0)
    totals = weights.sum(1, keepdim=True)
    return RowTable(rows.int(), weights / totals.masked_fill(totals == 0, 1))


def prune_sites(coords: Tensor, grid: Sequence[int], keep: Tensor) -> tuple[Tensor, RowTable]:
    _core.check_sites(without_rows(coords), grid, None)
    require_device(keep, "keep", coords, "coords")
    require_vector(keep, "keep", coords.shape[0])
    rows = indices_of(keep)
    return coords[rows], RowTable(rows.int()[:, None])


def to_dense(coords: Tensor, features: Tensor, shape: Sequence[int]) -> Tensor:
    stand_in = without_rows(features)
    _core.to_dense(without_rows(coords), stand_in, stand_in.new_empty(0, *shape[1:]))
    rows, samples, places = _shown(coords, shape)
    dense = features.new_zeros(tuple(shape))
    dense.flatten(2)[samples, :, places] = features[rows]
    return dense


def from_dense(coords: Tensor, dense: Tensor) -> Tensor:
    rows, samples, places = _shown(coords, dense.shape)
    features = dense.new_zeros(coords.shape[0], dense.shape[1])
    features[rows] = dense.flatten(2)[samples, :, places]
    return features


def nonzero_sites(dense: Tensor) -> Tensor:
    _core.nonzero_sites(without_rows(dense))
    return (dense != 0).any(1).nonzero().to(torch.int32, memory_format=torch.contiguous_format)


def _checked_search(
    coords: Tensor, grid: Sequence[int], batch_size: int | None, points: Tensor, scale: Sequence[int]
) -> Directory:
    require_device(points, "points", coords, "coords")
    stand_in = without_rows(coords)
    _core.find_rows(stand_in, grid, without_rows(points), scale, stand_in.new_empty(0, 1), batch_size)
    return Directory(cells_of(coords, grid, batch_size))


def _whole(values: Tensor) -> Tensor:
    """Rounds down to int64. What no grid can hold, NaN included, becomes negative."""
    if values.is_floating_point():
        values = values.masked_fill(~((values >= 0) & (values < 2.0**31)), -1)
    return values.long()


def _shown(coords: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The lowest row at each site of a dense tensor, with its sample and its place in that sample's flattened grid."""
    cells = cells_of(coords, shape[2:], shape[0])
    rows = Directory(cells).lowest_rows()
    return rows, *divide(cells[rows], math.prod(shape[2:]))
