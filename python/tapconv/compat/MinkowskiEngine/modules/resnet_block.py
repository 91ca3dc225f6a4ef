"""Residual blocks. Checkpoints name their layers `conv1`, `norm1`, `conv2` and so on."""

from typing import ClassVar

import torch

from tapconv.compat.MinkowskiEngine._convolution import MinkowskiConvolution
from tapconv.compat.MinkowskiEngine.MinkowskiNonlinearity import MinkowskiReLU
from tapconv.compat.MinkowskiEngine.MinkowskiNormalization import MinkowskiBatchNorm
from tapconv.compat.MinkowskiEngine.MinkowskiSparseTensor import SparseTensor


class _Block(torch.nn.Module):
    expansion: ClassVar[int]
    # For each convolution: its kernel's size, and whether it has the block's stride.
    _stages: ClassVar[tuple[tuple[int, bool], ...]]

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        dilation: int = 1,
        downsample: torch.nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        widths = [inplanes, *[planes] * (len(self._stages) - 1), planes * self.expansion]
        for number, (size, is_strided) in enumerate(self._stages, 1):
            geometry = size, stride if is_strided else 1, dilation if size > 1 else 1
            conv = MinkowskiConvolution(widths[number - 1], widths[number], *geometry, dimension=dimension)
            self.add_module(f"conv{number}", conv)
            self.add_module(f"norm{number}", MinkowskiBatchNorm(widths[number], momentum=bn_momentum))
        self.relu = MinkowskiReLU(inplace=True)
        self.downsample = downsample

    def forward(self, x: SparseTensor) -> SparseTensor:
        y = x
        for number in range(1, len(self._stages) + 1):
            y = getattr(self, f"norm{number}")(getattr(self, f"conv{number}")(y))
            if number == len(self._stages):
                y += x if self.downsample is None else self.downsample(x)
            y = self.relu(y)
        return y


class BasicBlock(_Block):
    expansion = 1
    _stages = (3, True), (3, False)


class Bottleneck(_Block):
    expansion = 4
    _stages = (1, False), (3, True), (1, False)
