"""Maps for operators, which are given coordinates as plain tensors and yet must share what is built on them."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from tapconv._backends.interface import Geometry, Links, RowTable
from tapconv._coords import watched
from tapconv._sites import Sites

# By memory, because autograd may hand the backward pass another tensor on it. What it holds cannot change: coordinates
# come from a `Sites` or from an operator. Each entry has its own copy of them, so it does not keep its key alive.
# Then by grid, because each layer on an open grid extends it in its own way.
_sites: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[tuple[int, ...], Sites]] = weakref.WeakKeyDictionary()


def sites_at(coords: Tensor, grid: Sequence[int], batch_size: int | None = None) -> Sites:
    by_grid = _sites.setdefault(watched(coords).untyped_storage(), {})
    sites = by_grid.get(tuple(grid))
    if sites is None or sites._coords.shape != coords.shape:
        sites = by_grid[tuple(grid)] = Sites(coords, grid, batch_size, check=False)
    if sites._batch_size is None:
        sites._batch_size = batch_size
    return sites


def coords_for(sites: Sites) -> Tensor:
    """A new tensor, as an operator must return, by which `sites_at` finds these sites."""
    coords = sites._grid_coords.clone()
    _sites[coords.untyped_storage()] = {sites.spatial_shape: sites}
    return coords


def links_from(tensors: Sequence[Tensor], recipe: Sequence[int]) -> Links:
    """The map or table that a `traced.Map` stands for."""
    if len(recipe) == 1:
        rows, *weights = (tensor.contiguous() for tensor in tensors)
        return RowTable(rows, weights[0] if weights else None, bool(recipe[0]))
    transposed, reversible, channelwise = map(bool, recipe[:3])
    dimensions = len(recipe[3:]) // 6
    grid, output_grid, kernel, stride, padding, dilation = (
        tuple(recipe[start : start + dimensions]) for start in range(3, len(recipe), dimensions)
    )
    sites = sites_at(tensors[0], grid)
    if len(tensors) == 1:
        return sites._submanifold_map(kernel, dilation, channelwise)
    geometry = Geometry(kernel, stride, padding, dilation, transposed)
    return sites._conv_map(sites_at(tensors[1], output_grid), geometry, reversible, channelwise)
