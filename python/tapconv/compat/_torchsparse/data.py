"""Quantising and batching a data set's points."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from tapconv.compat._torchsparse.tensor import AnySparse, SparseTensorBase


def sparse_quantize(
    coords: npt.ArrayLike,
    voxel_size: float | Sequence[float] = 1,
    *,
    return_index: bool = False,
    return_inverse: bool = False,
) -> Any:
    """The distinct voxels in lexicographic order, and if asked for, each one's first point and each point's voxel."""
    sizes = np.asarray(voxel_size)
    if sizes.shape not in ((), (3,)) or not (sizes > 0).all():
        raise ValueError(f"voxel_size must be one positive number or three, not {voxel_size!r}")
    cells = np.floor(np.asarray(coords) / np.broadcast_to(sizes, 3))
    if cells.ndim != 2 or not (np.abs(cells) < 2**31).all():
        raise ValueError("coords must be [N, 3], finite, and within 2^31 voxels of zero")
    cells = cells.astype(np.int32)
    order = np.lexsort(cells.T[::-1])  # It is stable, so a voxel's first point leads its run.
    starts = np.ones(len(cells), dtype=bool)
    starts[1:] = np.diff(cells[order], axis=0).any(axis=1)
    inverse = np.empty_like(order)
    inverse[order] = starts.cumsum() - 1
    maps = [order[starts]] * return_index + [inverse] * return_inverse
    return [cells[order[starts]], *maps] if maps else cells[order[starts]]


def collate_tensors(inputs: Sequence[SparseTensorBase], kind: type[AnySparse], sample_column: int) -> AnySparse:
    """The samples end to end, each with its index in that column of the coordinates."""
    if len({x.stride for x in inputs}) != 1:
        raise ValueError(f"the samples must have one stride, not {[x.stride for x in inputs]}")
    padding = (0, 1) if sample_column else (1, 0)
    coords = [torch.nn.functional.pad(_as_tensor(x.coords), padding, value=index) for index, x in enumerate(inputs)]
    return kind(torch.cat([_as_tensor(x.feats) for x in inputs]), torch.cat(coords), inputs[0].stride)


def collate_items(inputs: Sequence[Any], collate: Callable[[Sequence[Any]], Any]) -> Any:
    """Dictionaries are joined key by key, and their arrays stacked. Other items stay as they are."""
    if not isinstance(inputs[0], dict):
        return inputs

    def joined(values: list[Any]) -> Any:
        if isinstance(values[0], (np.ndarray, torch.Tensor)):
            return torch.stack([_as_tensor(value) for value in values])
        return collate(values) if isinstance(values[0], SparseTensorBase) else collate_items(values, collate)

    return {key: joined([item[key] for item in inputs]) for key in inputs[0]}


def _as_tensor(values: Any) -> torch.Tensor:
    return values if isinstance(values, torch.Tensor) else torch.from_numpy(np.array(values, order="C"))
