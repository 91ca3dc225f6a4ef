"""The rows around each point, and their weights in a linear interpolation."""

import torch
from torch import Tensor

from tapconv import _core
from tapconv._backends.pytorch.cells import Directory, cells_at, cells_of, whole
from tapconv._backends.pytorch.sums import sum_dtype
from tapconv._ops.operation import operation
from tapconv._ops.schema import Axes


@operation()
def find_corners(
    coords: Tensor, grid: Axes, batch_size: int | None, points: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Both are `[points, 2^D]`. The weights are for features of this dtype."""
    rows = coords.new_empty(points.shape[0], 2 ** len(grid))
    return rows, torch.empty_like(rows, dtype=sum_dtype(dtype))


@find_corners.native
def _(coords: Tensor, grid: Axes, batch_size: int | None, points: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    results = find_corners.shapes(coords, grid, batch_size, points, dtype)
    _core.find_corners(coords, grid, points.contiguous(), *results, batch_size)
    return results


@find_corners.pytorch
def _(coords: Tensor, grid: Axes, batch_size: int | None, points: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    dtype = sum_dtype(dtype)
    points = points.to(torch.promote_types(points.dtype, dtype))
    corners = torch.arange(2 ** len(grid), device=points.device)
    columns, weights = [whole(points[:, :1])], points.new_ones(1)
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
    rows = Directory(cells_of(coords, grid, batch_size)).find(cells_at(columns, grid)).masked_fill(~(weights > 0), -1)
    weights = weights.masked_fill(rows < 0, 0)
    totals = weights.sum(1, keepdim=True)
    return rows.int(), weights / totals.masked_fill(totals == 0, 1)
