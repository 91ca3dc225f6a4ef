"""Sites: coordinates, and the maps that have been built on them."""

import weakref
from collections.abc import Hashable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from tapconv import _core, _settings
from tapconv._arguments import positive_int, positive_ints, require_size, require_tensor
from tapconv._tracing import is_tracing
from tapconv.backends import traced
from tapconv.backends.choice import TRACED, for_device, for_values, is_capturing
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
        "_spatial_shape",
    )

    def __init__(
        self, coords: Tensor, spatial_shape: Sequence[int], batch_size: int | None = None, check: bool = True
    ) -> None:
        spatial_shape = positive_ints(spatial_shape, "spatial_shape")
        _check_layout(coords, spatial_shape)
        if batch_size is not None:
            batch_size = positive_int(batch_size, "batch_size", _INT32_MAX + 1, allow_zero=True)

        if is_tracing():
            self._own(traced.own_sites(coords, spatial_shape, batch_size, check), spatial_shape, batch_size)
            return
        _core.check_grid(spatial_shape, batch_size)
        require_size("coords", rows=coords.shape[0])
        check = check or (_settings.debug.get() == "1" and not is_capturing(coords.device))
        # Always a copy: the maps must stay true whatever the caller does to its tensor.
        if coords.dtype is torch.int32:
            coords = own = coords.clone(memory_format=torch.contiguous_format)
        else:
            coords = coords.long()
            # Narrowing could wrap a bad value into the grid.
            own = (coords if check else coords.clamp(-1, _INT32_MAX)).int().contiguous()
        self._own(own, spatial_shape, batch_size)
        if check:  # Last, because the GPU stands idle after it.
            samples = for_values(coords.device).check_sites(coords, spatial_shape, batch_size)
            self._batch_size: int | None = samples if batch_size is None else batch_size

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
        self._device = coords.device
        self._gpu = self._device.index if coords.is_cuda else -1
        self._captured = not is_tracing() and self._is_capturing()
        self._maps: _Cache[Map] = {}
        # Only sites that were created from these are held strongly, so there can be no cycle.
        self._created: _Cache[Sites] = {}
        self._conv_maps: weakref.WeakKeyDictionary[Sites, _Cache[Map]] | None = None  # Most sites never have any.

    @property
    def coords(self) -> Tensor:
        """int32 `[N, 1 + D]`: the sample's index, then the position. Do not change it in place: maps depend on it."""
        return self._coords

    @property
    def _grid_coords(self) -> Tensor:
        """What the kernels read: coordinates that count from the grid's first cell."""
        return self._coords

    @property
    def spatial_shape(self) -> tuple[int, ...]:
        return self._spatial_shape

    @property
    def batch_size(self) -> int:
        """The number of samples. If it was neither given nor found by the check, the first use waits for the GPU."""
        if self._batch_size is None:
            if is_tracing():
                raise ValueError("batch_size cannot be found while tracing: give it to the SparseTensor")
            self._batch_size = max(int(self._coords[:, 0].max()) + 1, 0) if len(self) else 0
        return self._batch_size

    def __len__(self) -> int:
        return self._coords.shape[0]

    def __repr__(self) -> str:
        return f"Sites(rows={len(self)}, spatial_shape={self._spatial_shape}, device='{self._coords.device}')"

    def __reduce__(self) -> tuple[type["Sites"], tuple[object, ...]]:
        return Sites, (self._coords, self._spatial_shape, self._batch_size, False)

    def _to(self, device: torch.device) -> "Sites":
        if device == self._coords.device:
            return self
        return Sites(self._coords.to(device), self._spatial_shape, self._batch_size, check=False)

    def _submanifold_map(self, kernel: tuple[int, ...], dilation: tuple[int, ...], channelwise: bool = False) -> Map:
        backend = for_device(self._device)
        if backend is TRACED:
            return backend.submanifold_map(self._coords, self._spatial_shape, kernel, dilation, channelwise)
        key = backend, kernel, dilation, channelwise
        if (map := self._find(self._maps, key)) is not None:
            return map
        map = backend.submanifold_map(self._coords, self._spatial_shape, kernel, dilation, channelwise)
        return self._keep(self._maps, key, map)

    def _reached(self, geometry: Geometry) -> "Sites":
        """The sites that a layer of this geometry creates. Finding them waits for the GPU once."""
        if is_tracing():
            return self._create(geometry)
        if (sites := self._find(self._created, geometry)) is not None:
            return sites
        if self._is_capturing():
            raise RuntimeError(
                "a layer that creates sites must read back their count, which a CUDA graph cannot capture: "
                "run it once on the same sites before the capture, or give it its output sites"
            )
        return self._keep(self._created, geometry, self._create(geometry))

    def _create(self, geometry: Geometry) -> "Sites":
        backend = for_device(self._device)
        coords, grid = backend.reached_sites(self._coords, self._spatial_shape, geometry, self._batch_size)
        return Sites._adopt(coords, tuple(grid), self._batch_size)

    def _conv_map(self, output: "Sites", geometry: Geometry, reversible: bool, channelwise: bool) -> Map:
        """The map from these sites onto `output`. A reversible one serves every request, in both directions."""
        backend = for_device(self._device)
        sides = self._coords, self._spatial_shape, output._coords, output._spatial_shape
        if backend is TRACED:
            return backend.conv_map(*sides, geometry, reversible, channelwise)
        if self._conv_maps is None:
            self._conv_maps = weakref.WeakKeyDictionary()
        maps = self._conv_maps.get(output)
        # A one-way map stays when a reversible one joins it, because a CUDA graph may have captured its address.
        key, reversible_key = (backend, geometry, reversible, channelwise), (backend, geometry, True, channelwise)
        if maps and (map := self._find(maps, reversible_key) or self._find(maps, key)) is not None:
            return map

        if output._conv_maps is not None and (paired := output._conv_maps.get(self)):
            opposite = Geometry(*geometry[:4], not geometry.transposed)
            if (map := self._find(paired, (backend, opposite, True, channelwise))) is not None:
                return map.transposed()
        map = backend.conv_map(*sides, geometry, reversible, channelwise)
        return self._keep(self._conv_maps.setdefault(output, {}), key, map)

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
        return self._gpu >= 0 and torch._C._cuda_isCurrentStreamCapturing()


def _check_layout(coords: Tensor, spatial_shape: tuple[int, ...]) -> None:
    require_tensor(coords, "coords")
    dtype = coords.dtype
    if dtype.is_floating_point or dtype.is_complex or dtype is torch.bool:
        raise TypeError(f"coords must hold integers, not {dtype}")
    if coords.is_meta:
        raise ValueError("coords must have values, so they cannot be on the meta device")
    if not 1 <= len(spatial_shape) <= _MAX_DIMENSIONS:
        raise ValueError(f"spatial_shape must have 1 to {_MAX_DIMENSIONS} dimensions, not {len(spatial_shape)}")
    if coords.ndim != 2 or coords.shape[1] != 1 + len(spatial_shape):
        raise ValueError(
            f"coords must be [N, {1 + len(spatial_shape)}], the sample's index and then a position in "
            f"{spatial_shape}, not {list(coords.shape)}"
        )
