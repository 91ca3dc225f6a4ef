"""What the adapters on open grids share: coordinates that carry a stride, and cropping."""

import functools
import math
import operator
from collections.abc import Sequence

from torch import Tensor

from tapconv import _grid
from tapconv._grid import Geometry
from tapconv._ops.prune_sites import prune_sites
from tapconv._ops.reached_sites import reached_sites
from tapconv._ops.sites import shifted
from tapconv._sites import Sites


def in_cells(coords: Tensor, stride: Sequence[int]) -> Tensor:
    """`(sample, *position)` in the finest units, as cells of a grid with this stride. Waits unless that is 1."""
    if max(stride) == 1:
        return coords
    steps = coords.new_tensor([1, *stride])
    if (coords % steps).any():
        raise ValueError(f"the coordinates of a tensor with stride {tuple(stride)} must be multiples of that stride")
    return coords // steps


def in_finest_units(sites: Sites, stride: Sequence[int]) -> Tensor:
    """The inverse of `in_cells`, as a tensor that the caller may change."""
    coords = shifted(sites._grid_coords, sites.origin)
    for axis, step in enumerate(stride):
        if step != 1:
            coords[:, 1 + axis].mul_(step)
    return coords


def mirrored(geometry: Geometry) -> Geometry:
    """It reaches each input plus an offset, where these libraries create sites, though a tap reads the other way."""
    kernel, stride, padding, dilation, _ = geometry
    far = tuple((size - 1) * step - near for size, step, near in zip(kernel, dilation, padding, strict=True))
    return Geometry(kernel, stride, far, dilation)


def reached_within(sites: Sites, geometry: Geometry, least: Sequence[int], greatest: Sequence[int]) -> Sites:
    """The sites between two corners that a forward layer reaches.

    Cropping waits for the GPU again. So where it can, this ends the input's grid where the last output ends instead.
    """
    grid = _grid.reached(sites._grid, geometry)
    whole, _, padded, _ = _grid.pair(sites._grid, grid, geometry)
    extents = [last - first + 1 for first, last in zip(grid.origin, greatest, strict=True)]
    shape = tuple(
        min(cells, extent * step + (size - 1) * spread - 2 * padding)
        for cells, extent, size, step, padding, spread in zip(whole, extents, *padded[:4], strict=True)
    )
    # With a stride or more of padding, the last output would read beyond that end.
    if shape == whole or min(*extents, *shape) < 1 or any(map(operator.ge, padded.padding, padded.stride)):
        return cropped(sites._reached(geometry), least, greatest)
    coords = reached_sites(sites._grid_coords, shape, padded, sites._batch_size)
    return cropped(Sites._on(grid, coords, sites._batch_size), least, [math.inf] * len(shape))


def cropped(sites: Sites, least: Sequence[int], greatest: Sequence[float]) -> Sites:
    """Those between two corners. Only the faces that cut the sites' box cost anything."""
    coords, conditions = sites._grid_coords, []
    for axis, (first, extent) in enumerate(zip(sites.origin, sites.spatial_shape, strict=True)):
        if least[axis] > first:
            conditions.append(coords[:, 1 + axis] >= least[axis] - first)
        if greatest[axis] < first + extent - 1:
            conditions.append(coords[:, 1 + axis] <= greatest[axis] - first)
    return pruned(sites, functools.reduce(operator.and_, conditions)) if conditions else sites


def pruned(sites: Sites, keep: Tensor) -> Sites:
    """`functional.prune` without features."""
    return Sites._on(sites._grid, prune_sites(sites._grid_coords, sites.spatial_shape, keep)[0], sites._batch_size)
