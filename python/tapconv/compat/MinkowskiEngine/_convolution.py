"""Convolutions. Their `kernel` is `[taps, C_in, C_out]` and their bias `[1, C_out]`."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch

from tapconv import functional
from tapconv._tap_order import as_weight, kernel_shape
from tapconv.compat.MinkowskiEngine.MinkowskiCommon import MinkowskiModuleBase
from tapconv.compat.MinkowskiEngine.MinkowskiKernelGenerator import Coordinates, KernelGenerator
from tapconv.compat.MinkowskiEngine.MinkowskiSparseTensor import SparseTensor
from tapconv.compat.MinkowskiEngine.MinkowskiTensor import require_input
from tapconv.functional._conv import convolve_listed, multiply_pointwise


class MinkowskiConvolutionBase(MinkowskiModuleBase):
    is_transpose: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int] = -1,
        stride: int | Sequence[int] = 1,
        dilation: int | Sequence[int] = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        convolution_mode: object = None,
        dimension: int | None = None,
    ) -> None:
        super().__init__()
        generator = kernel_generator or KernelGenerator(kernel_size, stride, dilation, dimension=dimension)
        generator.expand_coordinates = expand_coordinates
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_generator = generator
        self.dimension = generator.dimension
        shape = kernel_shape([generator.kernel_volume], generator.kernel_stride, in_channels, out_channels, "minkowski")
        self.use_mm = len(shape) == 2
        self.kernel = torch.nn.Parameter(torch.empty(shape))
        self.bias = torch.nn.Parameter(torch.empty(1, out_channels)) if bias else None
        self.reset_parameters(self.is_transpose)

    def reset_parameters(self, is_transpose: bool = False) -> None:
        fan = (self.out_channels if is_transpose else self.in_channels) * self.kernel_generator.kernel_volume
        for parameter in self.parameters(recurse=False):
            torch.nn.init.uniform_(parameter, -1 / math.sqrt(fan), 1 / math.sqrt(fan))

    def forward(self, input: SparseTensor, coordinates: Coordinates = None) -> SparseTensor:
        require_input(input, SparseTensor)
        if self.use_mm:
            return input._under(input._key, multiply_pointwise(input._features, self.kernel, self.bias))
        generator, bias = self.kernel_generator, None if self.bias is None else self.bias.view(-1)
        key, geometry = generator._route(input, coordinates, self.is_transpose)
        x, sites = input._native(), input._manager._sites_of(key)
        if generator._cross is None:
            return input._under(key, convolve_listed(x, self.kernel, bias, geometry, sites, "minkowski"))
        weight = self.kernel.permute(2, 0, 1)
        y = functional.offset_conv(x, weight, generator._cross, bias, geometry.stride, sites, geometry.transposed)
        return input._under(key, y._features)

    def extra_repr(self) -> str:
        return f"in={self.in_channels}, out={self.out_channels}, {self.kernel_generator}"


class MinkowskiConvolution(MinkowskiConvolutionBase):
    """It writes to its input's sites, floored to the new stride."""


class MinkowskiConvolutionTranspose(MinkowskiConvolutionBase):
    """It writes to the sites that the manager has for the finer stride, or else to all that it reaches."""

    is_transpose = True


class MinkowskiGenerativeConvolutionTranspose(MinkowskiConvolutionBase):
    """It writes to all the sites that it reaches."""

    is_transpose = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int] = -1,
        stride: int | Sequence[int] = 1,
        dilation: int | Sequence[int] = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        convolution_mode: object = None,
        dimension: int | None = None,
    ) -> None:
        options = kernel_size, stride, dilation, bias, kernel_generator
        super().__init__(in_channels, out_channels, *options, expand_coordinates=True, dimension=dimension)


class MinkowskiChannelwiseConvolution(MinkowskiModuleBase):
    """A depthwise layer, whose `kernel` is `[taps, C]`."""

    def __init__(
        self,
        in_channels: int,
        kernel_size: int | Sequence[int] = -1,
        stride: int | Sequence[int] = 1,
        dilation: int | Sequence[int] = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        self.kernel_generator = kernel_generator or KernelGenerator(kernel_size, stride, dilation, dimension=dimension)
        if self.kernel_generator._cross is not None:
            raise NotImplementedError("tapconv's adapter has no channelwise convolution with a cross")
        self.in_channels = in_channels
        self.dimension = self.kernel_generator.dimension
        self.kernel = torch.nn.Parameter(torch.empty(self.kernel_generator.kernel_volume, in_channels))
        self.bias = torch.nn.Parameter(torch.empty(1, in_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.kernel.numel())
        for parameter in self.parameters(recurse=False):
            torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: SparseTensor, coords: Coordinates = None) -> SparseTensor:
        require_input(input, SparseTensor)
        key, (kernel, stride, padding, dilation, _) = self.kernel_generator._route(input, coords, False)
        weight, bias = as_weight(self.kernel[:, None], kernel, "minkowski"), None if self.bias is None else self.bias[0]
        sites = input._manager._sites_of(key)
        y = functional.sparse_conv(input._native(), weight, bias, stride, padding, dilation, self.in_channels, sites)
        return input._under(key, y._features)
