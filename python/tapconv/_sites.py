"""Sites: coordinates, and the maps that have been built on them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tapconv import _grid
from tapconv._arguments import positive_int, positive_ints, require_size, require_tensor
from tapconv._backends.choice import is_capturing
from tapconv._grid import Geometry, Grid, Pairing
from tapconv._ops.cache import Copy, cache_of, unchanged
from tapconv._ops.maps import strided_map, submanifold_map
from tapconv._ops.reached_sites import reached_levels, reached_sites
from tapconv._ops.schema import Map
from tapconv._ops.sites import own_sites, range_of, shifted, shifted_coords
from tapconv._tracing import is_compiling_model, is_tracing, is_watched, untraced

_MAX_DIMENSIONS = 4
_MAX_SAMPLES = 2**31


class Sites:
    """The occupied cells of a batch of grids, one per row. The arguments are those of `SparseTensor`.

    Layers on the same sites share their maps and the sites that they create. Both are built on first use and freed with
    this object. A map between two `Sites` goes with whichever is freed first. What a CUDA graph has captured lives as
    long as that graph.
    """

    __slots__ = ("__weakref__", "_batch_size", "_coords", "_device", "_grid")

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
            batch_size = positive_int(batch_size, "batch_size", _MAX_SAMPLES, allow_zero=True)
        require_size("coords", rows=coords.shape[0])
        if spatial_shape is None:
            self._own(*_in_least_box(coords, batch_size))
            return
        self._own(own_sites(coords, spatial_shape, batch_size, check), _grid.from_zero(spatial_shape), batch_size)
        if not is_tracing():
            cache = cache_of(self._coords)
            self._batch_size: int | None = cache.samples if batch_size is None else batch_size
            if cache.captured:
                self._show()  # Within the graph, so that each replay brings `coords` up to date.

    @staticmethod
    def _on(grid: Grid, coords: Tensor, batch_size: int | None) -> "Sites":
        """Without the check and the copy, for an operation's result that counts from the grid's origin."""
        sites = object.__new__(Sites)
        sites._own(coords, grid, batch_size)
        return sites

    def _own(self, coords: Tensor, grid: Grid, batch_size: int | None) -> None:
        self._coords = coords
        self._grid = grid
        self._batch_size = batch_size
        self._device = coords.device

    @property
    def coords(self) -> Tensor:
        """int32 `[N, 1 + D]`: the sample's index, then the position. Operations refuse sites if it is changed."""
        if is_tracing():
            return shifted_coords(self._coords, self._grid.origin)
        cache = cache_of(self._coords)
        # Two layers may find the same cells in different boxes, and then share these coordinates.
        key = "coords", self._grid.origin
        shown = (
            next(iter(cache.entries.get(key, {}).values()), None) if cache.captured else cache.find(cache.entries, key)
        )
        return self._show() if shown is None else shown

    def _show(self) -> Tensor:
        # Tensors that are made in inference mode count no versions, and a transform's would not outlive it.
        with torch.inference_mode(False), torch._C._DisableFuncTorch():
            shown = shifted(self._grid_coords, self._grid.origin)
            copy = Copy(shown, shown._version, shown.clone() if shown.is_cpu else None)
        cache = cache_of(self._coords)
        cache.copies.append(copy)
        return cache.keep(cache.entries, ("coords", self._grid.origin), shown)

    @property
    def _grid_coords(self) -> Tensor:
        """What the kernels read: coordinates that count from the grid's first cell. No caller may get hold of them."""
        return self._coords if is_tracing() else unchanged(self._coords)

    def _shifted_coords(self, shift: Sequence[int] | None) -> Tensor:
        """`_grid_coords` with any `shift` added to the positions."""
        return self._grid_coords if shift is None else shifted_coords(self._grid_coords, shift)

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
            if is_tracing() or self._coords.is_meta:
                raise ValueError(
                    "batch_size cannot be found while tracing or on the meta device: give it to the SparseTensor"
                )
            self._batch_size = max(int(self._coords[:, 0].max()) + 1, 0) if len(self) else 0
        return self._batch_size

    def __len__(self) -> int:
        return self._coords.shape[0]

    def __repr__(self) -> str:
        origin = f", origin={self.origin}" if self._grid.is_open else ""
        return f"Sites(rows={len(self)}, spatial_shape={self.spatial_shape}{origin}, device='{self._device}')"

    def __reduce__(self) -> tuple[Any, ...]:
        shape, origin, anchored, is_open = self._grid
        coords = self._grid_coords.detach()  # Without its cache.
        return Sites, (coords, shape, self._batch_size, False), (origin, anchored) if is_open else None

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
        if is_watched():
            coords = own_sites(coords, self.spatial_shape, self._batch_size, False)
        return Sites._on(self._grid, coords, self._batch_size)

    def _pinned(self) -> "Sites":
        """The same sites, with their coordinates in pinned memory."""
        coords = self._grid_coords
        return self if coords.is_pinned() else Sites._on(self._grid, coords.pin_memory(), self._batch_size)

    def _submanifold_map(self, kernel: tuple[int, ...], dilation: tuple[int, ...], channelwise: bool = False) -> Map:
        return submanifold_map(self._coords, self._grid.shape, kernel, dilation, True, channelwise)

    def _map_onto(
        self, output: "Sites", geometry: Geometry, reversible: bool, channelwise: bool, pair_products: int = 0
    ) -> Map:
        if self._grid.is_open or output._grid.is_open:
            pairing = _grid.pair(self._grid, output._grid, geometry)
        else:
            pairing = Pairing(self._grid.shape, output._grid.shape, geometry)
        return strided_map(self._coords, output._coords, pairing, reversible, pair_products, channelwise)

    def _reached(self, geometry: Geometry) -> "Sites":
        """The sites that a layer of this geometry creates. Finding them waits for the GPU once."""
        grid = _grid.reached(self._grid, geometry)
        shape, _, padded, _ = _grid.pair(self._grid, grid, geometry)
        if is_tracing():
            # A graph looks for sites first, and so would fail before earlier norms have updated their statistics.
            # Raising while tracing leaves the call to run eagerly, where it fails at this layer.
            if is_compiling_model() and not all(extent > 0 for extent in grid.shape):
                raise ValueError("the layer's output grid is empty")
            return Sites._on(grid, reached_sites(self._coords, shape, padded, self._batch_size), self._batch_size)
        [coords] = reached_levels(self._coords, [(shape, padded)], self._batch_size)
        cache = cache_of(self._coords)
        sites: Sites | None = cache.find(cache.entries, (grid, geometry))
        if sites is not None and sites._coords is coords:
            return sites
        return cache.keep(cache.entries, (grid, geometry), Sites._on(grid, coords, self._batch_size))

    def _is(self, other: "Sites") -> bool:
        """A compiled model makes several objects of sites that an eager one would share."""
        return self is other or (self._coords is other._coords and self._grid == other._grid)


torch.serialization.add_safe_globals([Sites])


@untraced
def _in_least_box(coords: Tensor, batch_size: int | None) -> tuple[Tensor, Grid, int]:
    """`coords` from the origin of the least box that holds them, that box, and the batch size. Waits for the GPU."""
    if is_tracing() or coords.is_meta or is_capturing(coords.device):
        raise RuntimeError(
            "sites without a spatial_shape must read back their extent, which a tracer, a CUDA graph and the "
            "meta device cannot: give a spatial_shape, or make them beforehand"
        )
    coords = coords if coords.dtype is torch.int32 else coords.long()
    if coords.shape[0] == 0:
        least, greatest = [0] * coords.shape[1], [-1] + [0] * (coords.shape[1] - 1)
    else:
        least, greatest = range_of(coords)
    if least[0] < 0:
        raise ValueError(f"coords has the negative batch index {least[0]}")
    if batch_size is None:
        batch_size = greatest[0] + 1
    elif greatest[0] >= batch_size:
        raise ValueError(f"coords has the batch index {greatest[0]}, which is not below the batch size {batch_size}")
    grid = _grid.around(least[1:], greatest[1:])
    from_origin = shifted(coords.long(), [-first for first in grid.origin]) if any(grid.origin) else coords
    return own_sites(from_origin, grid.shape, batch_size, False), grid, batch_size


def _check_layout(coords: Tensor, spatial_shape: tuple[int, ...] | None) -> None:
    require_tensor(coords, "coords")
    dtype = coords.dtype
    if dtype.is_floating_point or dtype.is_complex or dtype is torch.bool:
        raise TypeError(f"coords must hold integers, not {dtype}")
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
