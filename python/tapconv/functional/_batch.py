"""Joining samples into a batch, and giving each sample's sites a row of their own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data._utils.collate import default_collate_fn_map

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
    one grid, unless any is on an open one, and positions are kept. `SparseTensor.unbind` is the inverse.
    """
    if isinstance(tensors, SparseTensor):
        raise TypeError("tensors must be a sequence of SparseTensors, not a single one")
    if not tensors:
        raise ValueError("tensors must not be empty")
    for index, x in enumerate(tensors):
        require_sparse(x, f"tensor {index}")
        if _kind(x) != _kind(tensors[0]):
            raise ValueError(f"tensor {index} has {_kind(x)}, but tensor 0 has {_kind(tensors[0])}")
    grid = common_grid([x.sites._grid for x in tensors])
    if grid.is_open and (filled := [x.sites._grid for x in tensors if len(x)]):
        grid = _grid.hull(filled)  # The box of an empty sample lies at zero, which may be far from the others.

    parts, samples = [], 0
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


def _kind(x: SparseTensor) -> str:
    return f"{x.shape[1]} channels of {x.dtype} on {x.device}"


def _collate_for_loader(tensors: Sequence[SparseTensor], **_: Any) -> SparseTensor:
    return collate(tensors)


default_collate_fn_map[SparseTensor] = _collate_for_loader
