"""The convolution layer."""

from tapconv.compat._torchsparse.conv import Conv3dBase
from tapconv.compat._torchsparse.tensor import Axes
from tapconv.compat.torchsparse1.nn.functional.conv import conv3d
from tapconv.compat.torchsparse1.tensor import SparseTensor


class Conv3d(Conv3dBase):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Axes = 3,
        stride: Axes = 1,
        dilation: int = 1,
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, bias, transposed, "torchsparse1")

    def forward(self, input: SparseTensor) -> SparseTensor:
        return conv3d(input, self.kernel, self.kernel_size, self.bias, self.stride, self.dilation, self.transposed)
