"""Convolution, and the sites that torchsparse 2.x gives it under each `kmap_mode`."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from tapconv._grid import Geometry
from tapconv._sites import Sites
from tapconv._tracing import memoized
from tapconv.compat._strided import reached_within
from tapconv.compat._torchsparse import conv
from tapconv.compat._torchsparse.tensor import Axes, Level, require_input
from tapconv.compat.torchsparse2.nn.functional.conv_config import site_modes
from tapconv.compat.torchsparse2.tensor import SparseTensor, get_allow_negative_coordinates
from tapconv.functional._targets import floored


class _Rule(NamedTuple):
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    input_range: tuple[int, ...] | None
    allow_negative: bool
    kmap_mode: str
    downsample_mode: str

    def lookup_padding(self) -> tuple[int, ...]:
        if self.kmap_mode == "hashmap":  # There the layer's padding moves its sites, but not its taps.
            return conv.centred(self.kernel_size)
        if self.stride != conv.ONES:
            return self.padding
        return conv.centred(self.kernel_size) if math.prod(self.kernel_size) % 2 else (0, 0, 0)

    def coarse_sites(self, fine: Level) -> Sites:
        """The floored inputs, or else the reached sites within bounds that depend on the whole batch."""
        sites = fine.sites
        fills_cells = all(step in (1, size) for size, step in zip(self.kernel_size, self.stride, strict=True))
        if not len(sites) or (self.kmap_mode == "hashmap" and (fills_cells or self.downsample_mode == "minkowski")):
            return floored(sites, self.stride)
        geometry = Geometry(self.kernel_size, self.stride, self.padding, conv.ONES)
        return reached_within(sites, geometry, *self.bounds(fine))

    def bounds(self, fine: Level) -> tuple[list[int], list[int]]:
        """The least and the greatest position that an output may have."""
        output_range = self.output_range()
        last = None if output_range is None else [extent - 1 for extent in output_range[1:]]
        if last and not self.allow_negative:
            return [0, 0, 0], last
        least, greatest = fine.corners()
        for axis, (size, step, padding) in enumerate(zip(self.kernel_size, self.stride, self.padding, strict=True)):
            overhang = size - 1 - 2 * padding
            least[axis] = math.trunc((least[axis] + overhang) / step) if self.allow_negative else 0
            greatest[axis] = (greatest[axis] - overhang) // step
        return least, last or greatest

    def output_range(self) -> tuple[int, ...] | None:
        if self.input_range is None or self.kernel_size == self.stride == conv.ONES:
            return self.input_range
        axes = zip(self.input_range[1:], self.kernel_size, self.stride, self.padding, strict=True)
        return self.input_range[0], *((extent + 2 * pad - size) // step + 1 for extent, size, step, pad in axes)


def _rule(kernel_size: Axes, stride: Axes, padding: Axes, *rest: Any) -> _Rule:
    axes = conv.three_axes(kernel_size, "kernel_size"), conv.three_axes(stride, "stride")
    return _Rule(*axes, conv.three_axes(padding, "padding", allow_zero=True), *rest)


_remembered_rule = memoized(_rule)


def conv3d(
    input: SparseTensor,
    weight: Tensor,
    kernel_size: Axes,
    bias: Tensor | None = None,
    stride: Axes = 1,
    padding: Axes = 0,
    dilation: Axes = 1,
    config: dict[str, Any] | None = None,
    transposed: bool = False,
    generative: bool = False,
    training: bool = False,
) -> SparseTensor:
    """As in torchsparse, `dilation` has no effect, and a transposed layer has the padding of the one it undoes."""
    require_input(input, SparseTensor)
    if generative:
        raise NotImplementedError("tapconv's adapter has no generative layer: use tapconv.nn.SparseConvTranspose3d")
    are_tuples = type(kernel_size) is type(stride) is type(padding) is tuple  # A tensor may have been written to.
    rule = (_remembered_rule if are_tuples else _rule)(
        kernel_size, stride, padding, input.spatial_range, get_allow_negative_coordinates(), *site_modes(config)
    )
    output, levels = conv.conv3d(input, weight, bias, rule, transposed), input._caches.cmaps
    levels.setdefault(input.stride, (input.coords, input.spatial_range))
    output.spatial_range = levels[output.stride][1] if transposed else rule.output_range()
    levels.setdefault(output.stride, (output.coords, output.spatial_range))
    return output
