"""Dense convolution layers. They inherit PyTorch's arguments, initialisation and state."""

from collections.abc import Callable

import torch
from torch import Tensor

from tapconv import functional


def _convolve(
    conv: Callable[..., Tensor],
    layer: torch.nn.modules.conv._ConvNd,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> Tensor:
    if layer.padding_mode == "zeros":
        return conv(input, weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups)
    padded = torch.nn.functional.pad(input, layer._reversed_padding_repeated_twice, mode=layer.padding_mode)
    return conv(padded, weight, bias, layer.stride, 0, layer.dilation, layer.groups)


class Conv1d(torch.nn.Conv1d):
    """`torch.nn.Conv1d` on tapconv's kernels."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _convolve(functional.conv1d, self, input, weight, bias)


class Conv2d(torch.nn.Conv2d):
    """`torch.nn.Conv2d` on tapconv's kernels."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _convolve(functional.conv2d, self, input, weight, bias)


class Conv3d(torch.nn.Conv3d):
    """`torch.nn.Conv3d` on tapconv's kernels."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _convolve(functional.conv3d, self, input, weight, bias)
