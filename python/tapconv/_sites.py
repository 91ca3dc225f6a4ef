"""Sites: coordinates, and the maps that have been built on them."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tapconv import _coords, _core, _grid, _settings
from tapconv._arguments import positive_int, positive_ints, require_size, require_tensor
from tapconv._backends import traced
from tapconv._backends.choice import TRACED, for_device, for_values, is_capturing
from tapconv._backends.interface import Geometry, Map
from tapconv._grid import Grid
from tapconv._ops import capture as _capture
from tapconv._tracing import is_tracing, untraced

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
    this object. A map between two `Sites` goes with whichever is freed first. What a CUDA graph has captured lives as
    long as that graph.
    """

    __slots__ = (
        "__weakref__",
        "_batch_size",
        "_captured",
        "_conv_maps",
        "_coords",
        "_copies",
        "_created",
        "_device",
        "_gpu",
        "_grid",
        "_maps",
        "_shown",
    )

    def __init__(
        self,
        coords: Tensor,
        spatial_shape: Sequence[int] | None = None,
        batch_size: int | None = None,
        check: bool = True,
    ) -> None:
        if spatial_shape is not None:
            spatial_shape = positive_ints(spatial_shape, "spatial_shape")
        _check_layout(coords, spatial_shape)
        if batch_size is not None:
            batch_size = positive_int(batch_size, "batch_size", _INT32_MAX + 1, allow_zero=True)
        if spatial_shape is None:
            self._own(*untraced(_boxed)(coords, batch_size))
            return

        grid = _grid.from_zero(spatial_shape)
        if is_tracing():
            self._own(traced.own_sites(coords, spatial_shape, batch_size, check), grid, batch_size)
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
        self._own(own, grid, batch_size)
        if check:  # Last, because the GPU stands idle after it.
            samples = for_values(coords.device).check_sites(coords, spatial_shape, batch_size)
            self._batch_size: int | None = samples if batch_size is None else batch_size

    @staticmethod
    def _on(grid: Grid, coords: Tensor, batch_size: int | None) -> "Sites":
        """Without the check and the copy, for contiguous int32 coordinates from the grid's origin that no one else has.

        While tracing they must be an operator's result, since operators find their maps by that memory.
        """
        sites = object.__new__(Sites)
        sites._own(coords, grid, batch_size)
        return sites

    @staticmethod
    def _adopt(coords: Tensor, spatial_shape: tuple[int, ...], batch_size: int | None) -> "Sites":
        """`_on` a given grid."""
        return Sites._on(_grid.from_zero(spatial_shape), coords, batch_size)

    def _own(self, coords: Tensor, grid: Grid, batch_size: int | None) -> None:
        self._coords = coords
        self._grid = grid
        self._batch_size = batch_size
        self._device = coords.device
        self._gpu = self._device.index if coords.is_cuda else -1
        self._captured = not is_tracing() and self._is_capturing()
        self._maps: _Cache[Map] = {}
        # Only sites that were created from these are held strongly, so there can be no cycle.
        self._created: _Cache[Sites] = {}
        self._conv_maps: weakref.WeakKeyDictionary[Sites, _Cache[Map]] | None = None  # Most sites never have any.
        self._shown: _Cache[Tensor] = {}  # What `coords` returns.
        self._copies: list[_coords.Copy] = []  # All that it has ever returned.
        if self._captured:
            self._show()  # Within the graph, so that each replay brings `coords` up to date.

    @property
    def coords(self) -> Tensor:
        """int32 `[N, 1 + D]`: the sample's index, then the position. Operations refuse sites if it is changed."""
        if is_tracing():
            return traced.shifted_coords(self._coords, self._grid.origin)
        if self._captured:
            return self._copies[0].tensor
        shown = self._find(self._shown, None)
        return self._show() if shown is None else shown

    def _show(self) -> Tensor:
        return self._keep(self._shown, None, _coords.hand_out(self._grid_coords, self._grid.origin, self._copies))

    @property
    def _grid_coords(self) -> Tensor:
        """What the kernels read: coordinates that count from the grid's first cell. No caller may get hold of them."""
        if not is_tracing():
            _coords.require_unchanged(self._copies)
            if self._is_capturing():
                _capture.hold(self._coords, self._gpu)
        return self._coords

    def _shifted_coords(self, shift: Sequence[int] | None) -> Tensor:
        """`_grid_coords` with any `shift` added to the positions."""
        if shift is None:
            return self._grid_coords
        return (traced.shifted_coords if is_tracing() else _coords.shifted)(self._grid_coords, shift)

    def _sample_indices(self) -> Tensor:
        """Contiguous int32 `[N]`. A tracer goes through `coords`, whose operator notices a change."""
        return (self.coords if is_tracing() else self._grid_coords)[:, 0].contiguous()

    @property
    def spatial_shape(self) -> tuple[int, ...]:
        """The extents of a given grid, or of a box that holds the sites of an open one."""
        return self._grid.shape

    @property
    def origin(self) -> tuple[int, ...]:
        """The position of that box's first cell. It is zero on a given grid."""
        return self._grid.origin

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
        origin = f", origin={self.origin}" if self._grid.is_open else ""
        return f"Sites(rows={len(self)}, spatial_shape={self.spatial_shape}{origin}, device='{self._device}')"

    def __reduce__(self) -> tuple[Any, ...]:
        shape, origin, anchored, is_open = self._grid
        return Sites, (self._grid_coords, shape, self._batch_size, False), (origin, anchored) if is_open else None

    def __setstate__(self, state: tuple[tuple[int, ...], tuple[bool, ...]]) -> None:
        """Only open sites have a state."""
        self._own(self._coords, Grid(self._grid.shape, *state, True), self._batch_size)

    def _to(self, device: torch.device, non_blocking: bool = False) -> "Sites":
        if device == self._device:
            return self
        # A copy to the host always waits, or a map could be built and kept before the coordinates had arrived.
        coords = self._grid_coords.to(device, non_blocking=non_blocking and torch.device(device).type != "cpu")
        if coords is self._coords:
            return self
        _check_layout(coords, self.spatial_shape)
        if is_tracing():
            coords = traced.own_sites(coords, self.spatial_shape, self._batch_size, False)
        return Sites._on(self._grid, coords, self._batch_size)

    def _pinned(self) -> "Sites":
        """The same sites, with their coordinates in pinned memory."""
        coords = self._grid_coords
        return self if coords.is_pinned() else Sites._on(self._grid, coords.pin_memory(), self._batch_size)

    def _submanifold_map(self, kernel: tuple[int, ...], dilation: tuple[int, ...], channelwise: bool = False) -> Map:
        backend = for_device(self._device)
        if backend is TRACED:
            return backend.submanifold_map(self._coords, self._grid.shape, kernel, dilation, channelwise)
        if self._copies:
            _coords.require_unchanged(self._copies)
        key = backend, kernel, dilation, channelwise
        if (map := self._find(self._maps, key)) is not None:
            return map
        map = backend.submanifold_map(self._grid_coords, self._grid.shape, kernel, dilation, channelwise)
        return self._keep(self._maps, key, map)

    def _reached(self, geometry: Geometry) -> "Sites":
        """The sites that a layer of this geometry creates. Finding them waits for the GPU once."""
        if is_tracing():
            return self._create(geometry)
        if (sites := self._find(self._created, geometry)) is not None:
            if sites._copies and _coords.any_changed(sites._copies):  # That is an earlier result's affair alone.
                fresh = Sites._on(sites._grid, sites._coords.clone(), sites._batch_size)
                return self._keep(self._created, geometry, fresh)
            return sites
        if self._is_capturing():
            raise RuntimeError(
                "a layer that creates sites must read back their count, which a CUDA graph cannot capture: "
                "run it once on the same sites before the capture, or give it its output sites"
            )
        return self._keep(self._created, geometry, self._create(geometry))

    def _create(self, geometry: Geometry) -> "Sites":
        backend = for_device(self._device)
        if not self._grid.is_open:
            coords, shape = backend.reached_sites(self._grid_coords, self._grid.shape, geometry, self._batch_size)
            return Sites._adopt(coords, tuple(shape), self._batch_size)
        grid = _grid.reached(self._grid, geometry)
        pairing = _grid.pair(self._grid, grid, geometry)
        coords, _ = backend.reached_sites(self._grid_coords, pairing.input_shape, pairing.geometry, self._batch_size)
        return Sites._on(grid, coords, self._batch_size)

    def _conv_map(self, output: "Sites", geometry: Geometry, reversible: bool, channelwise: bool) -> Map:
        """The map from these sites onto `output`. A reversible one serves every request, in both directions."""
        backend = for_device(self._device)
        if backend is TRACED:
            return backend.conv_map(*self._sides(output, geometry), reversible, channelwise)
        if self._copies or output._copies:
            _coords.require_unchanged(self._copies + output._copies)
        if self._conv_maps is None:
            self._conv_maps = weakref.WeakKeyDictionary()
        maps = self._conv_maps.get(output)
        key, reversible_key = (backend, geometry, reversible, channelwise), (backend, geometry, True, channelwise)
        if maps and (map := self._find(maps, reversible_key) or self._find(maps, key)) is not None:
            return map

        if output._conv_maps is not None and (paired := output._conv_maps.get(self)):
            opposite = Geometry(*geometry[:4], not geometry.transposed)
            if (map := self._find(paired, (backend, opposite, True, channelwise))) is not None:
                return map.transposed()
        map = backend.conv_map(*self._sides(output, geometry), reversible, channelwise)
        return self._keep(self._conv_maps.setdefault(output, {}), key, map)

    def _sides(
        self, output: "Sites", geometry: Geometry
    ) -> tuple[Tensor, tuple[int, ...], Tensor, tuple[int, ...], Geometry]:
        """A back end's arguments for the map onto `output`."""
        input_shape, output_shape, geometry, shift = _grid.pair(self._grid, output._grid, geometry)
        input_coords = self._shifted_coords(shift if geometry.transposed else None)
        output_coords = output._shifted_coords(None if geometry.transposed else shift)
        return input_coords, input_shape, output_coords, output_shape, geometry

    def _find(self, cache: _Cache[_T], key: Hashable) -> _T | None:
        if (by_stream := cache.get(key)) is None:
            return None
        if self._gpu < 0:
            return by_stream.get(0)
        stream = torch._C._cuda_getCurrentRawStream(self._gpu)
        found = by_stream.get(stream)
        if stream and torch._C._cuda_isCurrentStreamCapturing():  # The default stream, 0, cannot be captured.
            if found is None and not self._captured:
                # Any stream's work is complete: a capture begins by synchronising.
                found = next(iter(by_stream.values()), None)
            _capture.hold(found, self._gpu)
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


torch.serialization.add_safe_globals([Sites])


def _boxed(coords: Tensor, batch_size: int | None) -> tuple[Tensor, Grid, int]:
    """`coords` from the origin of the least box that holds them, that box, and the batch size. Waits for the GPU."""
    if is_tracing() or is_capturing(coords.device):
        raise RuntimeError(
            "sites without a spatial_shape must read back their extent, which neither torch.export nor a CUDA graph "
            "can record: give a spatial_shape, or make them beforehand"
        )
    require_size("coords", rows=coords.shape[0])
    coords = coords if coords.dtype is torch.int32 else coords.long()
    if coords.shape[0] == 0:
        least, greatest = [0] * coords.shape[1], [-1] + [0] * (coords.shape[1] - 1)
    else:
        least, greatest = torch.stack(coords.aminmax(dim=0)).tolist()
    if least[0] < 0:
        raise ValueError(f"coords has the negative batch index {least[0]}")
    if batch_size is None:
        batch_size = greatest[0] + 1
    elif greatest[0] >= batch_size:
        raise ValueError(f"coords has the batch index {greatest[0]}, which is not below the batch size {batch_size}")
    grid = _grid.around(least[1:], greatest[1:])
    _core.check_grid(grid.shape, batch_size)
    own = coords.to(torch.int32, memory_format=torch.contiguous_format, copy=True)
    for axis, first in enumerate(grid.origin):
        own[:, 1 + axis].sub_(first)
    return own, grid, batch_size


def _check_layout(coords: Tensor, spatial_shape: tuple[int, ...] | None) -> None:
    require_tensor(coords, "coords")
    dtype = coords.dtype
    if dtype.is_floating_point or dtype.is_complex or dtype is torch.bool:
        raise TypeError(f"coords must hold integers, not {dtype}")
    if coords.is_meta:
        raise ValueError("coords must have values, so they cannot be on the meta device")
    if spatial_shape is None:
        if coords.ndim != 2 or not 1 <= coords.shape[1] - 1 <= _MAX_DIMENSIONS:
            raise ValueError(
                f"coords must be [N, 1 + D], the sample's index and then a position on 1 to {_MAX_DIMENSIONS} axes, "
                f"not {list(coords.shape)}"
            )
        return
    if not 1 <= len(spatial_shape) <= _MAX_DIMENSIONS:
        raise ValueError(f"spatial_shape must have 1 to {_MAX_DIMENSIONS} dimensions, not {len(spatial_shape)}")
    if coords.ndim != 2 or coords.shape[1] != 1 + len(spatial_shape):
        raise ValueError(
            f"coords must be [N, {1 + len(spatial_shape)}], the sample's index and then a position in "
            f"{spatial_shape}, not {list(coords.shape)}"
        )
