"""Sites: coordinates, and the maps that have been built on them."""

import operator
import weakref
from collections.abc import Hashable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from tapconv import _settings
from tapconv._arguments import positive_ints, require_tensor
from tapconv.backends.choice import for_device, is_capturing
from tapconv.backends.interface import Geometry, Map

__all__ = ["Geometry", "Sites"]

_MAX_DIMENSIONS = 4
_INT32_MAX = torch.iinfo(torch.int32).max

_T = TypeVar("_T")
# By key, then by stream. Callers cannot order their streams around work that they never see, so each stream builds its
# own maps and sites.
_Cache = dict[Hashable, dict[int, _T]]


class Sites:
    """The occupied cells of a batch of grids, one per row. The arguments are those of `SparseTensor`.

    Layers on the same sites share their maps and the sites that they create. Both are built on first use and freed with
    this object. A map between two `Sites` goes with whichever is freed first.
    """

    __slots__ = (
        "__weakref__",
        "_batch_size",
        "_captured",
        "_conv_maps",
        "_coords",
        "_created",
        "_device",
        "_gpu",
        "_maps",
        "_rows",
        "_spatial_shape",
    )

    def __init__(
        self, coords: Tensor, spatial_shape: Sequence[int], batch_size: int | None = None, check: bool = True
    ) -> None:
        spatial_shape = positive_ints(spatial_shape, "spatial_shape")
        _check_layout(coords, spatial_shape)
        if batch_size is not None and (batch_size := operator.index(batch_size)) < 0:
            raise ValueError(f"batch_size must not be negative, but is {batch_size}")

        if coords.dtype is not torch.int32:
            coords = coords.long()
        if check or (_settings.debug.get() == "1" and not is_capturing(coords.device)):
            samples = for_device(coords.device).check_sites(coords, spatial_shape, batch_size)
            batch_size = samples if batch_size is None else batch_size
        elif coords.dtype is torch.int64:
            coords = coords.clamp(-1, _INT32_MAX)  # Or narrowing could wrap a bad value into the grid.

        # Always a copy: the maps must stay true whatever the caller does to its tensor.
        coords = coords.to(torch.int32, memory_format=torch.contiguous_format, copy=True)
        self._own(coords, spatial_shape, batch_size)

    @staticmethod
    def _adopt(coords: Tensor, spatial_shape: tuple[int, ...], batch_size: int | None) -> "Sites":
        """Without the check and the copy, for contiguous int32 coordinates that the library made."""
        sites = object.__new__(Sites)
        sites._own(coords, spatial_shape, batch_size)
        return sites

    def _own(self, coords: Tensor, spatial_shape: tuple[int, ...], batch_size: int | None) -> None:
        self._coords = coords
        self._spatial_shape = spatial_shape
        self._batch_size = batch_size
        self._rows = coords.shape[0]
        self._device = coords.device
        self._gpu = coords.get_device() if coords.is_cuda else -1
        self._captured = self._is_capturing()
        self._maps: _Cache[Map] = {}
        # Only sites that were created from these are held strongly, so there can be no cycle.
        self._created: _Cache[Sites] = {}
        self._conv_maps: weakref.WeakKeyDictionary[Sites, _Cache[Map]] = weakref.WeakKeyDictionary()

    @property
    def coords(self) -> Tensor:
        """int32 `[N, 1 + D]`: the sample's index, then the position. Do not change it in place: maps depend on it."""
        return self._coords

    @property
    def spatial_shape(self) -> tuple[int, ...]:
        return self._spatial_shape

    @property
    def batch_size(self) -> int:
        """The number of samples. If it was neither given nor found by the check, the first use waits for the GPU."""
        if self._batch_size is None:
            self._batch_size = max(int(self._coords[:, 0].max()) + 1, 0) if self._rows else 0
        return self._batch_size

    def __len__(self) -> int:
        return self._rows

    def __repr__(self) -> str:
        return f"Sites(rows={self._rows}, spatial_shape={self._spatial_shape}, device='{self._coords.device}')"

    def __reduce__(self) -> tuple[type["Sites"], tuple[object, ...]]:
        return Sites, (self._coords, self._spatial_shape, self._batch_size, False)

    def _to(self, device: torch.device) -> "Sites":
        if device == self._coords.device:
            return self
        return Sites(self._coords.to(device), self._spatial_shape, self._batch_size, check=False)

    def _submanifold_map(self, kernel: tuple[int, ...], dilation: tuple[int, ...], channelwise: bool = False) -> Map:
        backend = for_device(self._device)
        key = backend, kernel, dilation, channelwise
        if (map := self._find(self._maps, key)) is not None:
            return map
        map = backend.submanifold_map(self._coords, self._spatial_shape, kernel, dilation, channelwise)
        return self._keep(self._maps, key, map)

    def _reached(self, geometry: Geometry) -> "Sites":
        """The sites that a layer of this geometry creates. Finding them waits for the GPU once."""
        if (sites := self._find(self._created, geometry)) is not None:
            return sites
        if self._is_capturing():
            raise RuntimeError(
                "a layer that creates sites must read back their count, which a CUDA graph cannot capture: "
                "run it once on the same sites before the capture, or give it its output sites"
            )
        coords, grid = for_device(self._device).reached_sites(
            self._coords, self._spatial_shape, geometry, self._batch_size
        )
        return self._keep(self._created, geometry, Sites._adopt(coords, tuple(grid), self._batch_size))

    def _conv_map(self, output: "Sites", geometry: Geometry, reversible: bool, channelwise: bool) -> Map:
        """The map from these sites onto `output`. A reversible one serves every request, in both directions."""
        backend = for_device(self._device)
        if paired := output._conv_maps.get(self):
            opposite = geometry._replace(transposed=not geometry.transposed)
            if (map := self._find(paired, (backend, opposite, True, channelwise))) is not None:
                return map.transposed()

        # A one-way map stays when a reversible one joins it, because a CUDA graph may have captured its address.
        maps = self._conv_maps.setdefault(output, {})
        key, reversible_key = (backend, geometry, reversible, channelwise), (backend, geometry, True, channelwise)
        if maps and (map := self._find(maps, reversible_key) or self._find(maps, key)) is not None:
            return map
        map = backend.conv_map(self._coords, self._spatial_shape, output._coords, output._spatial_shape, *key[1:])
        return self._keep(maps, key, map)

    def _find(self, cache: _Cache[_T], key: Hashable) -> _T | None:
        if (by_stream := cache.get(key)) is None:
            return None
        found = by_stream.get(self._stream())
        if found is None and self._outlives_capture():
            return next(iter(by_stream.values()))  # Any stream's work is complete: a capture begins by synchronising.
        return found

    def _keep(self, cache: _Cache[_T], key: Hashable, value: _T) -> _T:
        # A captured map holds nothing until its graph is replayed, so no one else may see it.
        if not self._outlives_capture():
            cache.setdefault(key, {})[self._stream()] = value
        return value

    def _stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self._gpu) if self._gpu >= 0 else 0

    def _outlives_capture(self) -> bool:
        return not self._captured and self._is_capturing()

    def _is_capturing(self) -> bool:
        return self._gpu >= 0 and torch.cuda.is_current_stream_capturing()


def _check_layout(coords: Tensor, spatial_shape: tuple[int, ...]) -> None:
    require_tensor(coords, "coords")
    if coords.dtype.is_floating_point or coords.dtype.is_complex or coords.dtype is torch.bool:
        raise TypeError(f"coords must hold integers, not {coords.dtype}")
    if coords.is_meta:
        raise ValueError("coords must have values, so they cannot be on the meta device")
    if not 1 <= len(spatial_shape) <= _MAX_DIMENSIONS:
        raise ValueError(f"spatial_shape must have 1 to {_MAX_DIMENSIONS} dimensions, not {len(spatial_shape)}")
    if coords.ndim != 2 or coords.shape[1] != 1 + len(spatial_shape):
        raise ValueError(
            f"coords must be [N, {1 + len(spatial_shape)}], the sample's index and then a position in "
            f"{spatial_shape}, not {list(coords.shape)}"
        )
