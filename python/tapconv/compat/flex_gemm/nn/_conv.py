"""Convolutions. Those without a number of axes in their name take it from `kernel_size`."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from tapconv._arguments import per_axis
from tapconv.compat._checkpoints import refuse_native_weight
from tapconv.compat.flex_gemm.ops import _conv
from tapconv.compat.flex_gemm.ops._layout import Shape
from tapconv.compat.flex_gemm.ops._resample import Size, sizes
from tapconv.compat.flex_gemm.ops._strided import Result
from tapconv.compat.flex_gemm.ops._window import PerAxis
from tapconv.compat.flex_gemm.ops.neighbor_cache import NeighborCache

__all__ = [
    "SparseConv",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConv4d",
    "SparseConvTranspose",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvTranspose4d",
    "SubmanifoldConv",
    "SubmanifoldConv2d",
    "SubmanifoldConv3d",
    "SubmanifoldConv4d",
]


class _Conv(torch.nn.Module):
    _axes: ClassVar[int | None] = None
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        dilation: PerAxis = None,
        bias: bool = True,
        algorithm: str | None = None,
    ) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = sizes(kernel_size, self._axes, "kernel_size")
        self.dilation = per_axis(1 if dilation is None else dilation, len(self.kernel_size), "dilation")
        self.algorithm = algorithm
        self.weight = torch.nn.Parameter(torch.empty(out_channels, *self.kernel_size, in_channels))
        self.register_parameter("bias", torch.nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.reset_parameters()
        self._register_load_state_dict_pre_hook(refuse_native_weight, with_module=True)

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.in_channels * math.prod(self.kernel_size))
        for parameter in self.parameters(recurse=False):
            torch.nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, bias={self.bias is not None}"


class SubmanifoldConv(_Conv):
    def forward(
        self, feats: Tensor, coords: Tensor, shape: Shape | None = None, neighbor_cache: NeighborCache | None = None
    ) -> tuple[Tensor, NeighborCache]:
        operands = feats, coords, shape, self.weight, self.bias
        return _conv.submanifold_conv(
            *operands, dilation=self.dilation, neighbor_cache=neighbor_cache, algorithm=self.algorithm
        )


class _StridedConv(_Conv):
    _transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: PerAxis = None,
        dilation: PerAxis = None,
        padding: PerAxis = None,
        bias: bool = True,
        algorithm: str | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, dilation, bias, algorithm)
        self.stride = per_axis(1 if stride is None else stride, len(self.kernel_size), "stride")
        self.padding = per_axis(padding or 0, len(self.kernel_size), "padding", allow_zero=True)

    def forward(
        self,
        feats: Tensor,
        coords: Tensor,
        shape: Shape | None,
        output_coords: Tensor | None = None,
        output_shape: Shape | None = None,
        neighbor_cache: NeighborCache | None = None,
    ) -> Result:
        return (_conv.sparse_conv_transpose if self._transposed else _conv.sparse_conv)(
            *(feats, coords, shape, self.weight, self.bias),
            stride=self.stride,
            dilation=self.dilation,
            padding=self.padding,
            output_coords=output_coords,
            output_shape=output_shape,
            neighbor_cache=neighbor_cache,
            algorithm=self.algorithm,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, stride={self.stride}, padding={self.padding}"


class SparseConv(_StridedConv):
    pass


class SparseConvTranspose(_StridedConv):
    _transposed = True


class SubmanifoldConv2d(SubmanifoldConv):
    _axes = 2


class SubmanifoldConv3d(SubmanifoldConv):
    _axes = 3


class SubmanifoldConv4d(SubmanifoldConv):
    _axes = 4


class SparseConv2d(SparseConv):
    _axes = 2


class SparseConv3d(SparseConv):
    _axes = 3


class SparseConv4d(SparseConv):
    _axes = 4


class SparseConvTranspose2d(SparseConvTranspose):
    _axes = 2


class SparseConvTranspose3d(SparseConvTranspose):
    _axes = 3


class SparseConvTranspose4d(SparseConvTranspose):
    _axes = 4
