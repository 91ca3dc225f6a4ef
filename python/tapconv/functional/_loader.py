"""What a default `DataLoader` does with sparse tensors, and with the rows of their points."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.utils.data._utils import collate as default

from tapconv._tensor import SparseTensor
from tapconv._tracing import is_watched
from tapconv.functional._batch import collate

_MARK = "_tapconv_sites"
_pytorch_send = ForkingPickler._extra_reducers[Tensor]  # type: ignore[attr-defined]


def mark_rows(rows: Tensor, sites: int) -> Tensor:
    """Notes on the tensor that it holds rows among so many sites. Nothing else tells them from labels."""
    if not is_watched():
        setattr(rows, _MARK, sites)
    return rows


def marked_sites(rows: Tensor) -> int | None:
    return getattr(rows, _MARK, None)


def moved_rows(parts: Sequence[Tensor], sites: Sequence[int]) -> list[Tensor]:
    """Each sample's rows as rows of the batch, given each sample's number of `sites`."""
    starts = itertools.accumulate(sites, initial=0)
    return [part.where(part < 0, part + start) for part, start in zip(parts, starts, strict=False)]


def _collate_sparse(tensors: Sequence[SparseTensor], **_: Any) -> SparseTensor:
    return collate(tensors)


def _collate_items(items: Sequence[Any], *, collate_fn_map: dict[Any, Callable[..., Any]]) -> Any:
    """PyTorch collates the items, and only it reads them. Then any rows that were beside their sites are moved."""
    site_counts: list[list[int]] = []
    stacks: list[tuple[Sequence[Tensor], Any]] = []

    def join(tensors: Sequence[SparseTensor], **options: Any) -> Any:
        joined = collate_fn_map[SparseTensor](tensors, **options)
        site_counts.append([len(x) for x in tensors])
        return joined

    def stack(parts: Sequence[Tensor], **options: Any) -> Any:
        stacks.append((parts, stacked := collate_fn_map[Tensor](parts, **options)))
        return stacked

    watchers: dict[type, Callable[..., Any]] = {SparseTensor: join, Tensor: stack}
    functions = {kind: watchers.get(kind, own) for kind, own in collate_fn_map.items() if own is not _collate_items}
    batch = default.collate(items, collate_fn_map=functions)
    for parts, stacked in stacks if site_counts else ():
        marks: list[Any] = [marked_sites(part) for part in parts]
        if marks in site_counts and isinstance(stacked, Tensor):  # A program may have its own way with tensors.
            stacked.copy_(collate_fn_map[Tensor](moved_rows(parts, marks), collate_fn_map=collate_fn_map))
        elif None in marks and (any(marks) or any(_are_copied_rows(parts, sites) for sites in site_counts)):
            raise ValueError(
                "an item has another tensor in place of the rows that voxelize or find_rows returned, and only those "
                "are moved to their place in a batch: return the rows as they are, and convert them after loading"
            )
    return batch


def _are_copied_rows(parts: Sequence[Tensor], sites: Sequence[int]) -> bool:
    """Whether each sample's indices end at its own last site, as those of `rows.long()` do and labels do not."""
    if len(set(sites)) < 2 or not all(part.dtype in (torch.int32, torch.int64) and part.ndim for part in parts):
        return False
    return all(part.numel() and part.max() == count - 1 for part, count in zip(parts, sites, strict=True))


def _send(tensor: Tensor) -> Any:
    """PyTorch drops a tensor's attributes on its way to another process, such as a spawned worker."""
    sent = _pytorch_send(tensor)
    return (_receive, (*sent, getattr(tensor, _MARK))) if hasattr(tensor, _MARK) else sent


def _receive(rebuild: Callable[..., Tensor], arguments: Sequence[Any], sites: int) -> Tensor:
    return mark_rows(rebuild(*arguments), sites)


default.default_collate_fn_map[SparseTensor] = _collate_sparse
default.default_collate_fn_map[tuple, list, Mapping] = _collate_items
ForkingPickler.register(Tensor, _send)
