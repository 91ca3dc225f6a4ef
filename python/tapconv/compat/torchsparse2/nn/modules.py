"""The convolution layer."""

from typing import Any

from tapconv.compat._torchsparse.conv import Conv3dBase, three_axes
from tapconv.compat._torchsparse.tensor import Axes
from tapconv.compat.torchsparse2.nn.functional.conv import conv3d
from tapconv.compat.torchsparse2.tensor import SparseTensor


class Conv3d(Conv3dBase):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Axes = 3,
        stride: Axes = 1,
        padding: Axes = 0,
        dilation: int = 1,
        bias: bool = False,
        transposed: bool = False,
        generative: bool = False,
        config: dict[str, Any] | None = None,
    ) -> None:
        if isinstance(dilation, bool):  # These are the positional arguments of 1.4, whose sixth is the bias.
            raise TypeError(f"dilation is {dilation}: this program seems to be for torchsparse 1.4, not 2.x")
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, bias, transposed, "torchsparse2")
        axes = zip(self.kernel_size, self.stride, three_axes(padding, "padding", allow_zero=True), strict=True)
        self.padding = tuple(size // 2 if size % 2 and step == 1 else given for size, step, given in axes)
        self.generative = generative
        self._config = config

    def forward(self, input: SparseTensor) -> SparseTensor:
        options = self.stride, self.padding, self.dilation, self._config, self.transposed, self.generative
        return conv3d(input, self.kernel, self.kernel_size, self.bias, *options)
