"""Sites: coordinates, and the maps that have been built on them."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from tapconv._arguments import positive_ints, require_tensor
from tapconv.backends import native

_MAX_DIMENSIONS = 4
_INT32_MAX = torch.iinfo(torch.int32).max


class Sites:
    """The occupied cells of a batch of grids, one per row. The arguments are those of `SparseTensor`.

    Layers on the same sites share their maps, which are built on first use and freed with this object.
    """

    __slots__ = ("__weakref__", "_batch_size", "_captured", "_coords", "_gpu", "_maps", "_rows", "_spatial_shape")

    def __init__(
        self, coords: Tensor, spatial_shape: Sequence[int], batch_size: int | None = None, check: bool = True
    ) -> None:
        spatial_shape = positive_ints(spatial_shape, "spatial_shape")
        _check_layout(coords, spatial_shape)
        if batch_size is not None and (batch_size := operator.index(batch_size)) < 0:
            raise ValueError(f"batch_size must not be negative, but is {batch_size}")

        if coords.dtype is not torch.int32:
            coords = coords.long()
        if check:
            samples = native.check_sites(coords, spatial_shape, batch_size)
            batch_size = samples if batch_size is None else batch_size
        elif coords.dtype is torch.int64:
            coords = coords.clamp(-1, _INT32_MAX)  # Or narrowing could wrap a bad value into the grid.

        # Always a copy: the maps must stay true whatever the caller does to its tensor.
        self._coords = coords.to(torch.int32, memory_format=torch.contiguous_format, copy=True)
        self._spatial_shape = spatial_shape
        self._batch_size = batch_size
        self._rows = coords.shape[0]
        self._gpu = coords.get_device()  # -1 on the CPU.
        self._captured = self._is_capturing()
        # By geometry, then by stream. Callers cannot order their streams around memory that they never see, so each
        # stream builds its own map.
        self._maps: dict[tuple[tuple[int, ...], tuple[int, ...]], dict[int, native.Map]] = {}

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

    def _submanifold_map(self, kernel: tuple[int, ...], dilation: tuple[int, ...]) -> native.Map:
        stream = torch._C._cuda_getCurrentRawStream(self._gpu) if self._gpu >= 0 else 0
        by_stream = self._maps.setdefault((kernel, dilation), {})
        if stream in by_stream:
            return by_stream[stream]

        outlives_capture = not self._captured and self._is_capturing()
        if outlives_capture and by_stream:
            return next(iter(by_stream.values()))  # Any stream's map is complete: a capture begins by synchronising.
        map = native.submanifold_map(self._coords, self._spatial_shape, kernel, dilation)
        if not outlives_capture:  # A captured map holds nothing until its graph is replayed, so no one else may see it.
            by_stream[stream] = map
        return map

    def _is_capturing(self) -> bool:
        return self._gpu >= 0 and torch.cuda.is_current_stream_capturing()


def _check_layout(coords: Tensor, spatial_shape: tuple[int, ...]) -> None:
    require_tensor(coords, "coords")
    if coords.dtype.is_floating_point or coords.dtype.is_complex or coords.dtype is torch.bool:
        raise TypeError(f"coords must hold integers, not {coords.dtype}")
    if not (coords.is_cuda or coords.is_cpu):
        raise ValueError(f"coords must be on the CPU or a CUDA device, not {coords.device}")
    if not 1 <= len(spatial_shape) <= _MAX_DIMENSIONS:
        raise ValueError(f"spatial_shape must have 1 to {_MAX_DIMENSIONS} dimensions, not {len(spatial_shape)}")
    if coords.ndim != 2 or coords.shape[1] != 1 + len(spatial_shape):
        raise ValueError(
            f"coords must be [N, {1 + len(spatial_shape)}], the sample's index and then a position in "
            f"{spatial_shape}, not {list(coords.shape)}"
        )
