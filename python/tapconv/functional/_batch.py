"""Joining samples into a batch, and giving each sample's sites a row of their own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tapconv import _grid
from tapconv._arguments import require_tensor
from tapconv._ops.reduce import gather
from tapconv._ops.sites import own_sites, shifted
from tapconv._sites import Sites
from tapconv._tensor import SparseTensor, require_sparse, sites_of
from tapconv.functional._resample import common_grid


def collate(tensors: Sequence[SparseTensor]) -> SparseTensor:
    """The samples of all the tensors as one batch, with their rows end to end. A default `DataLoader` calls this.

    Each tensor adds its `batch_size` samples, and at least one, so that an empty scan keeps its place. The tensors have
    one given grid, or open ones with the same edges, and positions are kept. `SparseTensor.unbind` is the inverse.
    """
    if isinstance(tensors, SparseTensor):
        raise TypeError("tensors must be a sequence of SparseTensors, not a single one")
    if not tensors:
        raise ValueError("tensors must not be empty")
    for index, x in enumerate(tensors):
        require_sparse(x, f"tensor {index}")
        if _kind(x) != _kind(tensors[0]):
            raise ValueError(f"tensor {index} has {_kind(x)}, but tensor 0 has {_kind(tensors[0])}")
    grid, parts, samples = _batch_grid(tensors), [], 0
    for x in tensors:
        shift = _grid.shift_onto(x.sites._grid, grid) if len(x) else None
        parts.append(shifted(x.sites._grid_coords, shift or ()))
        parts[-1][:, 0] += samples
        samples += max(x.batch_size, 1)
    sites = Sites._on(grid, own_sites(torch.cat(parts), grid.shape, samples, False), samples)
    return SparseTensor._on(sites, torch.cat([x.features for x in tensors]))


def broadcast(values: Tensor, sites: Sites | SparseTensor) -> SparseTensor:
    """Gives each site its sample's row of `values`, which is `[batch_size, C]` as global pooling returns it."""
    require_tensor(values, "values")
    sites = sites_of(sites)
    if values.ndim != 2 or values.shape[0] != sites.batch_size:
        raise ValueError(f"values must be [{sites.batch_size}, channels], one row per sample, not {list(values.shape)}")
    # Not `index_select`, whose gradient adds with atomics on a GPU.
    return SparseTensor._on(sites, gather(values, sites._sample_indices()[:, None]))


def _batch_grid(tensors: Sequence[SparseTensor]) -> _grid.Grid:
    """Edges decide which sites a layer creates, so each sample must keep its own."""
    grid = common_grid([x.sites._grid for x in tensors])
    # An empty sample loses nothing to an edge, and its box lies at zero, which may be far from the others.
    filled = [(index, x.sites._grid) for index, x in enumerate(tensors) if len(x)]
    if not grid.is_open or not filled:
        return grid
    first, edges = filled[0][0], _edges(filled[0][1])
    for index, own in filled:
        if _edges(own) != edges:
            raise ValueError(
                f"tensor {index} is on {_edges(own)}, but tensor {first} is on {edges}, so layers would give a sample "
                "other sites in the batch than alone: make all in one way, such as SparseTensor(x.features, x.coords)"
            )
    return common_grid([own for _, own in filled])


def _edges(grid: _grid.Grid) -> str:
    if not grid.is_open:
        return f"the given grid {grid.shape}"
    axes = [axis for axis, is_anchored in enumerate(grid.anchored) if is_anchored]
    return f"an open grid with an edge at zero on the axes {axes}" if axes else "an open grid without edges"


def _kind(x: SparseTensor) -> str:
    return f"{x.shape[1]} channels of {x.dtype} on {x.device}"
