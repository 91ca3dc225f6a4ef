"""Finding the rows at and around points."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tapconv._arguments import require_size, require_tensor
from tapconv._grid import Grid
from tapconv._ops.find_rows import find_rows
from tapconv._sites import Sites


def flat_points(points: Tensor, sites: Sites, allow_integers: bool = False) -> Tensor:
    """A `points` argument as `[P, 1 + D]`. Floating ones are in float32 at least."""
    require_tensor(points, "points")
    is_integer = not (points.is_floating_point() or points.is_complex() or points.dtype is torch.bool)
    if not (points.is_floating_point() or (allow_integers and is_integer)):
        raise TypeError(f"points must be floating{' or integer' * allow_integers}, not {points.dtype}")
    columns = 1 + len(sites.spatial_shape)
    if points.shape[-1:] != (columns,):
        raise ValueError(
            f"points must be [..., {columns}], the sample's index and then a position, not {list(points.shape)}"
        )
    require_size("points", rows=points.numel() // columns)
    flat = points.reshape(-1, columns)
    return flat if is_integer else flat.to(torch.promote_types(points.dtype, torch.float32))


def from_origin(points: Tensor, grid: Grid, floor: bool = False) -> Tensor:
    """Points that count from the grid's first cell, in float64 if that could round. `floor` keeps only their cells."""
    if all(grid.anchored):
        return points
    samples, *positions = _widest(points.floor() if floor else points).unbind(1)
    return torch.stack([samples, *(axis - first for axis, first in zip(positions, grid.origin, strict=True))], dim=1)


def find_cells(sites: Sites, points: Tensor, scale: Sequence[int] | None = None) -> Tensor:
    """int32 `[P, 1]`, for `points` that count from the grid's first cell."""
    scale = scale or (1,) * len(sites.spatial_shape)
    return find_rows(sites._grid_coords, sites.spatial_shape, sites._batch_size, points, scale)


def corners_around(sites: Sites, points: Tensor) -> tuple[Tensor, Tensor]:
    """`[P, 2^D]`: the rows around points that count from the grid's first cell, and their differentiable weights.

    An absent corner has row -1 and no weight, and the others are not rescaled. Unlike `find_corners`, this keeps a
    corner without weight, because that still has a slope. On a centre that is the slope above it.
    """
    points, dimensions = _widest(points), points.shape[1] - 1
    centred = points[:, None, 1:].where(points[:, None, 1:].isfinite(), -2) - 0.5  # Nothing lies around -2.
    below = centred.detach().floor()
    axes, corners = torch.arange(dimensions, device=points.device), torch.arange(2**dimensions, device=points.device)
    is_upper = (corners[:, None] >> axes) % 2 == 1
    cells = torch.cat([points.detach()[:, None, :1].expand(-1, 2**dimensions, 1), below + is_upper], dim=2)
    table = find_cells(sites, cells.flatten(0, 1)).view(-1, 2**dimensions)

    weights = (table >= 0).to(points.dtype)
    for factor in torch.where(is_upper, centred - below, below + 1 - centred).unbind(2):
        weights = weights * factor
    return table, weights


def _widest(points: Tensor) -> Tensor:
    return points if points.is_mps else points.double()
