"""Layers without weights. Those without a number of axes in their name take it from their first argument."""

from typing import ClassVar

import torch
from torch import Tensor

from tapconv._arguments import per_axis
from tapconv.compat.flex_gemm.ops import _resample
from tapconv.compat.flex_gemm.ops._layout import Shape
from tapconv.compat.flex_gemm.ops._resample import Size, sizes
from tapconv.compat.flex_gemm.ops._strided import Result
from tapconv.compat.flex_gemm.ops._window import PerAxis
from tapconv.compat.flex_gemm.ops.neighbor_cache import NeighborCache

__all__ = [
    "SparsePixelShuffle",
    "SparsePixelShuffle2d",
    "SparsePixelShuffle3d",
    "SparsePixelShuffle4d",
    "SparsePixelUnshuffle",
    "SparsePixelUnshuffle2d",
    "SparsePixelUnshuffle3d",
    "SparsePixelUnshuffle4d",
    "SparsePool",
    "SparsePool2d",
    "SparsePool3d",
    "SparsePool4d",
    "SparseUpsample",
    "SparseUpsample2d",
    "SparseUpsample3d",
    "SparseUpsample4d",
    "SubmanifoldPool",
    "SubmanifoldPool2d",
    "SubmanifoldPool3d",
    "SubmanifoldPool4d",
]


class _Layer(torch.nn.Module):
    _axes: ClassVar[int | None] = None


class SubmanifoldPool(_Layer):
    def __init__(self, kernel_size: Size, reduce: str = "mean") -> None:
        super().__init__()
        self.kernel_size = sizes(kernel_size, self._axes, "kernel_size")
        self.reduce = reduce

    def forward(
        self, feats: Tensor, coords: Tensor, neighbor_cache: NeighborCache | None = None
    ) -> tuple[Tensor, NeighborCache]:
        return _resample.submanifold_pool(feats, coords, self.kernel_size, self.reduce, neighbor_cache)


class SparsePool(_Layer):
    def __init__(
        self, kernel_size: Size, stride: PerAxis = None, padding: PerAxis = None, reduce: str = "mean"
    ) -> None:
        super().__init__()
        self.kernel_size = kernel = sizes(kernel_size, self._axes, "kernel_size")
        self.stride = kernel if stride is None else per_axis(stride, len(kernel), "stride")
        self.padding = per_axis(padding or 0, len(kernel), "padding", allow_zero=True)
        self.reduce = reduce

    def forward(
        self,
        feats: Tensor,
        coords: Tensor,
        shape: Shape | None,
        output_coords: Tensor | None = None,
        output_shape: Shape | None = None,
        neighbor_cache: NeighborCache | None = None,
    ) -> Result:
        window = self.kernel_size, self.stride, self.padding, self.reduce
        return _resample.sparse_pool(feats, coords, shape, *window, output_coords, output_shape, neighbor_cache)


class SparseUpsample(_Layer):
    def __init__(self, scale_factor: Size, mode: str = "nearest", padding_mode: str = "normalize") -> None:
        super().__init__()
        self.scale_factor = sizes(scale_factor, self._axes, "scale_factor")
        self.mode = mode
        self.padding_mode = padding_mode

    def forward(
        self,
        feats: Tensor,
        coords: Tensor,
        shape: Shape | None,
        output_coords: Tensor | None = None,
        output_shape: Shape | None = None,
        neighbor_cache: NeighborCache | None = None,
    ) -> Result:
        return _resample.sparse_upsample(
            *(feats, coords, shape, self.scale_factor),
            mode=self.mode,
            output_coords=output_coords,
            output_shape=output_shape,
            neighbor_cache=neighbor_cache,
        )


class SparsePixelShuffle(_Layer):
    def __init__(self, upscale_factor: Size) -> None:
        super().__init__()
        self.upscale_factor = sizes(upscale_factor, self._axes, "upscale_factor")

    def forward(
        self,
        feats: Tensor,
        coords: Tensor,
        shape: Shape | None,
        output_coords: Tensor | None = None,
        output_shape: Shape | None = None,
        neighbor_cache: NeighborCache | None = None,
    ) -> Result:
        target = output_coords, output_shape, neighbor_cache
        return _resample.sparse_pixel_shuffle(feats, coords, shape, self.upscale_factor, *target)


class SparsePixelUnshuffle(_Layer):
    def __init__(self, downscale_factor: Size) -> None:
        super().__init__()
        self.downscale_factor = sizes(downscale_factor, self._axes, "downscale_factor")

    def forward(
        self,
        feats: Tensor,
        coords: Tensor,
        shape: Shape | None,
        output_coords: Tensor | None = None,
        output_shape: Shape | None = None,
        neighbor_cache: NeighborCache | None = None,
    ) -> Result:
        target = output_coords, output_shape, neighbor_cache
        return _resample.sparse_pixel_unshuffle(feats, coords, shape, self.downscale_factor, *target)


class SubmanifoldPool2d(SubmanifoldPool):
    _axes = 2


class SubmanifoldPool3d(SubmanifoldPool):
    _axes = 3


class SubmanifoldPool4d(SubmanifoldPool):
    _axes = 4


class SparsePool2d(SparsePool):
    _axes = 2


class SparsePool3d(SparsePool):
    _axes = 3


class SparsePool4d(SparsePool):
    _axes = 4


class SparseUpsample2d(SparseUpsample):
    _axes = 2


class SparseUpsample3d(SparseUpsample):
    _axes = 3


class SparseUpsample4d(SparseUpsample):
    _axes = 4


class SparsePixelShuffle2d(SparsePixelShuffle):
    _axes = 2


class SparsePixelShuffle3d(SparsePixelShuffle):
    _axes = 3


class SparsePixelShuffle4d(SparsePixelShuffle):
    _axes = 4


class SparsePixelUnshuffle2d(SparsePixelUnshuffle):
    _axes = 2


class SparsePixelUnshuffle3d(SparsePixelUnshuffle):
    _axes = 3


class SparsePixelUnshuffle4d(SparsePixelUnshuffle):
    _axes = 4
