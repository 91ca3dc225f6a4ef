"""What has been built on a tensor of coordinates. It is kept on that tensor, and freed with it.

Such tensors are the library's own. Callers see copies, which are watched for changes.
"""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tapconv import _core
from tapconv._ops import capture

_T = TypeVar("_T")
# By key, then by stream. Callers cannot order their streams around work that they never see, so each stream builds its
# own maps and sites.
Table = dict[Hashable, dict[int, Any]]


class Copy(NamedTuple):
    tensor: Tensor
    version: int
    # On the CPU, what it should hold: NumPy can write there without PyTorch counting a version.
    expected: Tensor | None = None


class Cache:
    __slots__ = (
        "__weakref__",
        "between",
        "captured",
        "copies",
        "device",
        "entries",
        "gpu",
        "index",
        "index_readers",
        "samples",
    )

    def __init__(self, coords: Tensor) -> None:
        self.device = coords.device
        self.gpu = coords.get_device() if coords.is_cuda else -1
        self.entries: Table = {}
        # Maps onto other sites, which go with whichever are freed first. Most sites never have any.
        self.between: weakref.WeakKeyDictionary[Cache, Table] | None = None
        self.copies: list[Copy] = []
        self.captured = False  # Whether the coordinates were made within a CUDA graph.
        self.samples: int | None = None  # One more than the largest sample index, if a check has found it.
        self.index: _core.SiteIndex | None = None
        self.index_readers = 0  # How many maps a compiled model has yet to build on these sites.

    def keep_index(self, index: _core.SiteIndex) -> None:
        """It is larger than the coordinates, which may never get a map. So only the latest sites have one."""
        global _latest_indexed
        if _latest_indexed and (earlier := _latest_indexed()):
            earlier.index = None
        self.index, _latest_indexed = index, weakref.ref(self)

    def take_index(self) -> _core.SiteIndex | None:
        index, self.index = self.index, None
        self.index_readers -= 1
        if self.index_readers > 0:
            index = self.index = index or _core.SiteIndex()
        return None if index is None or self.is_capturing() else index  # A CUDA graph would outlive it.

    def find(self, table: Table, key: Hashable) -> Any:
        if (by_stream := table.get(key)) is None:
            return None
        if self.gpu < 0:
            return by_stream.get(0)
        stream = torch._C._cuda_getCurrentRawStream(self.gpu)
        found = by_stream.get(stream)
        if stream and torch._C._cuda_isCurrentStreamCapturing():  # The default stream, 0, cannot be captured.
            if found is None and not self.captured:
                # Any stream's work is complete: a capture begins by synchronising.
                found = next(iter(by_stream.values()), None)
            capture.hold(found, self.gpu)
        return found

    def keep(self, table: Table, key: Hashable, value: _T) -> _T:
        # A captured map holds nothing until its graph is replayed, so only sites of that same graph may keep it.
        if self.captured or not self.is_capturing():
            table.setdefault(key, {})[torch._C._cuda_getCurrentRawStream(self.gpu) if self.gpu >= 0 else 0] = value
        return value

    def is_capturing(self) -> bool:
        return self.gpu >= 0 and torch._C._cuda_isCurrentStreamCapturing()

    def is_changed(self) -> bool:
        for tensor, version, expected in self.copies:
            if tensor._version != version or (expected is not None and not _core.same_bytes(tensor, expected)):
                return True
        return False

    def require_unchanged(self) -> None:
        if self.is_changed():
            raise RuntimeError(
                "the coords of these sites were changed in place, through this SparseTensor or another on the same "
                "Sites. Change coords.clone() instead, and make a new SparseTensor from it"
            )


_latest_indexed: "weakref.ref[Cache] | None" = None


def cache_of(coords: Tensor) -> Cache:
    attributes = coords.__dict__
    cache: Cache = attributes.get("_tapconv") or attributes.setdefault("_tapconv", Cache(coords))
    return cache


def share_index(coords: Tensor, maps: int) -> None:
    """Lets the next maps on these sites share one index, which goes with the last."""
    cache_of(coords).index_readers = maps


def unchanged(tensor: Tensor) -> Tensor:
    """For kernels to read. If it holds coordinates, no copy may have changed, and a capturing graph keeps it alive."""
    if (cache := tensor.__dict__.get("_tapconv")) is not None:
        if cache.copies:
            cache.require_unchanged()
        if cache.is_capturing():
            capture.hold(tensor, cache.gpu)
    return tensor
