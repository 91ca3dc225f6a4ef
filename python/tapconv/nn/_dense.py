"""Dense convolution layers. They inherit PyTorch's arguments, initialisation and state."""

import torch
from torch import Tensor

from tapconv._ops.epilogue import NO_EPILOGUE
from tapconv._unfinished import Unfinished
from tapconv.functional._dense import convolve


class _Conv(torch.nn.modules.conv._ConvNd):
    # `fuse` sets these two. See `Unfinished` for the marks.
    _epilogue = NO_EPILOGUE
    _marks: tuple[str, ...] = ()

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input = torch.nn.functional.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
            padding = "valid"
        options = self.stride, padding, self.dilation, self.groups, False, self._epilogue
        output = convolve(len(self.kernel_size), input, weight, bias, *options)
        return Unfinished(output, self._marks) if self._marks else output  # type: ignore[return-value]


class Conv1d(_Conv, torch.nn.Conv1d):
    """`torch.nn.Conv1d` on tapconv's kernels."""


class Conv2d(_Conv, torch.nn.Conv2d):
    """`torch.nn.Conv2d` on tapconv's kernels."""


class Conv3d(_Conv, torch.nn.Conv3d):
    """`torch.nn.Conv3d` on tapconv's kernels."""
