"""Submanifold convolution. Each function returns a cache, which stands for the coordinates and geometry thereafter."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tapconv import functional
from tapconv._arguments import per_axis
from tapconv._sites import Sites
from tapconv._tensor import SparseTensor
from tapconv._tracing import untraced
from tapconv.compat._tables import Pairs, neighbor_rows, tap_offsets
from tapconv.compat.flex_gemm._shapes import Watched, blank_3d, blank_around, blank_in
from tapconv.compat.flex_gemm.ops.spconv._options import native_algorithm, uncast


class SubMConv3dNeighborCache:
    """Holds the sites, and with them their map. It serves every algorithm, with or without gradients."""

    _watched = Watched()

    def __init__(self, blank: SparseTensor, kernel_size: Sequence[int], dilation: int | Sequence[int]) -> None:
        self._blank = blank
        self._kernel = per_axis(kernel_size, len(blank.spatial_shape), "kernel_size")
        self._dilation = per_axis(dilation, len(self._kernel), "dilation")
        if any(extent % 2 == 0 for extent in self._kernel):
            raise ValueError(f"a submanifold kernel's extents must be odd, not {self._kernel}")

    @functools.cached_property
    def neighbor_map(self) -> Tensor:
        """uint32 `[N, V]`: the row that each tap reads, or 0xffffffff. Built only if it is asked for."""
        padding = [k // 2 * d for k, d in zip(self._kernel, self._dilation, strict=True)]
        rows = neighbor_rows(
            self._blank, self._blank.sites._grid_coords, tap_offsets(self._kernel, self._dilation, padding)
        )
        rows[:, rows.shape[1] // 2] = torch.arange(len(rows), device=rows.device)
        return rows.view(torch.uint32)

    def __getitem__(self, key: str) -> Any:
        return getattr(self, key)

    def _convolve(self, feats: Tensor, weight: Tensor, bias: Tensor | None, algorithm: str | None) -> Tensor:
        if weight.shape[1:-1] != self._kernel:
            raise ValueError(f"the cache was made for a kernel of {self._kernel}, but weight is {list(weight.shape)}")
        x = self._blank.with_features(feats)
        with uncast(feats, weight):
            return functional.submanifold_conv(x, weight, bias, self._dilation, 1, native_algorithm(algorithm)).features


class _OffsetCache:
    """For a kernel of arbitrary offsets: every neighbour's site, and the row and tap that read it."""

    def __init__(self, coords: Tensor, offsets: Tensor) -> None:
        if offsets.ndim != 2 or not len(offsets):
            raise ValueError(f"offsets must be [V, D], not {list(offsets.shape)}")
        self._watched = Watched(coords, offsets)
        self._blank = blank = blank_around(coords, offsets.shape[1])
        table = neighbor_rows(blank, blank.sites._grid_coords, offsets)
        rows, taps = (table >= 0).nonzero().unbind(1)
        self._neighbors = Sites(
            blank.sites._grid_coords[table[rows, taps]], blank.spatial_shape, blank.batch_size, check=False
        )
        self._pairs = Pairs(rows, taps, *table.shape)

    def _convolve(self, feats: Tensor, weight: Tensor, bias: Tensor | None, algorithm: str | None) -> Tensor:
        gathered = functional.upsample(self._blank.with_features(feats), 1, self._neighbors).features
        with uncast(feats, weight):
            return self._pairs.convolve(gathered, weight, bias, native_algorithm(algorithm))


def sparse_submanifold_conv3d(
    feats: Tensor,
    coords: Tensor,
    shape: Sequence[int],
    weight: Tensor,
    bias: Tensor | None = None,
    neighbor_cache: SubMConv3dNeighborCache | None = None,
    dilation: int | Sequence[int] = (1, 1, 1),
    algorithm: str | None = None,
) -> tuple[Tensor, SubMConv3dNeighborCache]:
    """`weight` is `[C_out, K0, K1, K2, C_in]`. The output has the input's rows."""
    if weight.ndim != 5:
        raise ValueError(f"weight must be [C_out, K0, K1, K2, C_in], not {list(weight.shape)}")
    return sparse_submanifold_conv(feats, coords, shape, weight, bias, neighbor_cache, dilation, algorithm)


@untraced
def sparse_submanifold_conv(
    feats: Tensor,
    coords: Tensor,
    shape: Sequence[int] | None,
    weight: Tensor,
    bias: Tensor | None = None,
    neighbor_cache: SubMConv3dNeighborCache | None = None,
    dilation: int | Sequence[int] = 1,
    algorithm: str | None = None,
) -> tuple[Tensor, SubMConv3dNeighborCache]:
    """In as many dimensions as `weight` has. Without `shape` and one batch column, a new cache waits for the GPU."""
    if neighbor_cache is None or neighbor_cache._watched.changed(coords):
        kernel = weight.shape[1:-1]
        if shape is not None and len(shape) - 2 == len(kernel) == coords.shape[-1] - 1:
            blank = blank_in(coords, shape[2:], shape[0])
        else:
            blank = blank_around(coords, len(kernel))
        neighbor_cache = SubMConv3dNeighborCache(blank, kernel, dilation)
        neighbor_cache._watched = Watched(coords)
    return neighbor_cache._convolve(feats, weight, bias, algorithm), neighbor_cache


@untraced
def sparse_submanifold_conv_any_offset(
    feats: Tensor,
    coords: Tensor,
    offsets: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    neighbor_cache: _OffsetCache | None = None,
    algorithm: str | None = None,
) -> tuple[Tensor, _OffsetCache]:
    """Tap `v` of `weight` `[C_out, V, C_in]` reads `offsets[v]` away from each site. A new cache waits for the GPU."""
    if weight.ndim != 3 or weight.shape[1] != len(offsets):
        raise ValueError(f"weight must be [C_out, {len(offsets)}, C_in], not {list(weight.shape)}")
    if neighbor_cache is None or neighbor_cache._watched.changed(coords, offsets):
        neighbor_cache = _OffsetCache(coords, offsets)
    return neighbor_cache._convolve(feats, weight, bias, algorithm), neighbor_cache


class SubMConv3dFunction:
    """The parts of FlexGEMM's autograd function that forks of TRELLIS.2 call to save memory."""

    @staticmethod
    def apply(
        feats: Tensor,
        coords: Tensor,
        shape: Sequence[int],
        neighbor_cache: SubMConv3dNeighborCache | None,
        weight: Tensor,
        bias: Tensor | None = None,
        dilation: Sequence[int] = (1, 1, 1),
    ) -> tuple[Tensor, SubMConv3dNeighborCache]:
        return sparse_submanifold_conv3d(feats, coords, shape, weight, bias, neighbor_cache, dilation)

    @staticmethod
    def _compute_neighbor_cache(
        coords: Tensor,
        shape: Sequence[int],
        kernel_size: Sequence[int],
        dilation: Sequence[int],
        needs_grad: bool = False,
    ) -> SubMConv3dNeighborCache:
        cache = SubMConv3dNeighborCache(blank_3d(coords, shape), kernel_size, dilation)
        cache._watched = Watched(coords)
        return cache

    @staticmethod
    def _sparse_submanifold_conv_forward(
        feats: Tensor, neighbor_cache: SubMConv3dNeighborCache, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        return neighbor_cache._convolve(feats, weight, bias, None)
