"""Convolution, and the sites that torchsparse 1.4 gives it."""

import math
from typing import NamedTuple

from torch import Tensor

from tapconv._grid import Geometry
from tapconv._sites import Sites
from tapconv.compat._strided import cropped, mirrored
from tapconv.compat._torchsparse import conv
from tapconv.compat._torchsparse.tensor import Axes, Level, require_input
from tapconv.compat.torchsparse1.tensor import SparseTensor
from tapconv.functional._targets import floored


class _Rule(NamedTuple):
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]

    def lookup_padding(self) -> tuple[int, ...]:
        return conv.centred(self.kernel_size)

    def coarse_sites(self, fine: Level) -> Sites:
        """The floored inputs, if each stride is 1 or the kernel's size. Otherwise each input plus an offset."""
        sites = fine.sites
        if not len(sites) or all(step in (1, size) for size, step in zip(*self, strict=True)):
            return floored(sites, self.stride)
        reached = sites._reached(mirrored(Geometry(*self, self.lookup_padding(), conv.ONES)))
        least = [-(-first // step) for first, step in zip(fine.corners()[0], self.stride, strict=True)]
        return cropped(reached, least, [math.inf] * 3)


def conv3d(
    input: SparseTensor,
    weight: Tensor,
    kernel_size: Axes,
    bias: Tensor | None = None,
    stride: Axes = 1,
    dilation: Axes = 1,
    transposed: bool = False,
) -> SparseTensor:
    """As in torchsparse, `dilation` has no effect."""
    require_input(input, SparseTensor)
    rule = _Rule(conv.three_axes(kernel_size, "kernel_size"), conv.three_axes(stride, "stride"))
    output = conv.conv3d(input, weight, bias, rule, transposed)
    output.cmaps.setdefault(output.stride, output.coords)
    return output
