"""Convolution, apart from each version's rule for its output sites."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tapconv._arguments import autocast_dtype, per_axis
from tapconv._grid import Geometry
from tapconv._sites import Sites
from tapconv._tap_order import kernel_shape
from tapconv._tensor import SparseTensor, _checked
from tapconv._tracing import memoized
from tapconv.compat._torchsparse.tensor import AnySparse, Axes, Level, make_ntuple
from tapconv.functional._conv import convolve_listed, multiply_pointwise
from tapconv.nn._hooks import FeatureHooks

ONES = (1, 1, 1)
_per_axis = memoized(per_axis)


class Rule(Protocol):
    """All that decides a forward layer's map. Rules are compared by value."""

    @property
    def kernel_size(self) -> tuple[int, ...]: ...

    @property
    def stride(self) -> tuple[int, ...]: ...

    def lookup_padding(self) -> tuple[int, ...]:
        """In `input = output * stride - padding + tap`. Neither version lets a dilation spread the taps."""

    def coarse_sites(self, fine: Level) -> Sites:
        """The output sites of a strided layer."""


class _Link(NamedTuple):
    """What a forward layer leaves in `kmaps`, for the layers like it and for the transposed one that undoes it."""

    rule: Rule
    fine: Level
    coarse: Level
    geometry: Geometry


def conv3d(x: AnySparse, kernel: Tensor, bias: Tensor | None, rule: Rule, transposed: bool) -> AnySparse:
    features, size, stride = x._features, rule.kernel_size, rule.stride
    if features.dtype is not kernel.dtype and features.is_floating_point() and not autocast_dtype(features):
        features = features.to(kernel.dtype)
    taps = math.prod(size)
    if kernel.shape[:-2] != (taps,) and (taps, kernel.ndim) != (1, 2):
        raise ValueError(f"weight must be [{taps}, C_in, C_out] for a kernel of {size}, not {list(kernel.shape)}")
    if size == stride == ONES:
        return x._with_features(multiply_pointwise(features, kernel if kernel.ndim == 2 else kernel[0], bias))

    if transposed:
        tensor_stride = tuple(a // b for a, b in zip(x.stride, stride, strict=True))
        link = _earlier_link(x, tensor_stride, rule)
        source, target = link.coarse, link.fine
    else:
        tensor_stride = x.stride if stride == ONES else tuple(a * b for a, b in zip(x.stride, stride, strict=True))
        link = _link(x, tensor_stride, rule)
        source, target = link.fine, link.coarse
    native = SparseTensor._on(source.sites, _checked(features, source.sites))
    geometry = link.geometry.reversed() if transposed else link.geometry
    output = x._with_features(convolve_listed(native, kernel, bias, geometry, target.sites, "torchsparse1"))
    output.coords, output.stride = target.coords, tensor_stride
    x._kernel_maps()[tensor_stride] = target
    return output


def _link(x: AnySparse, tensor_stride: tuple[int, ...], rule: Rule) -> _Link:
    maps, key, fine = x._kernel_maps(), (x.stride, rule.kernel_size, rule.stride), x._level()
    link: _Link | None = maps.get(key)
    if link is None or link.fine is not fine or link.rule != rule or not link.coarse.holds(link.coarse.coords):
        coarse = fine
        if rule.stride != ONES:
            sites = rule.coarse_sites(fine)
            coarse = Level.of(x._coords_of(sites, tensor_stride), sites)
        geometry = Geometry(rule.kernel_size, rule.stride, rule.lookup_padding(), ONES)
        link = maps[key] = _Link(rule, fine, coarse, geometry)
    return link


def _earlier_link(x: AnySparse, tensor_stride: tuple[int, ...], rule: Rule) -> _Link:
    link: _Link | None = x._kernel_maps().get((tensor_stride, rule.kernel_size, rule.stride))
    if link is None:
        raise ValueError(
            f"a transposed layer undoes an earlier one with kernel {rule.kernel_size} and stride {rule.stride}, but "
            f"none has led to this tensor of stride {x.stride}"
        )
    return link


def centred(kernel_size: Sequence[int]) -> tuple[int, ...]:
    """The padding of torchsparse's offsets, which on an even axis reach one cell further up than down."""
    return tuple((size - 1) // 2 for size in kernel_size)


class Conv3dBase(FeatureHooks):
    """`kernel` is `[taps, C_in, C_out]`, in transposed layers too."""

    bias: torch.nn.Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Axes,
        stride: Axes,
        dilation: int,
        bias: bool,
        transposed: bool,
        layout: str,
    ) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = three_axes(kernel_size, "kernel_size")
        self.stride = three_axes(stride, "stride")
        self.dilation = dilation
        self.transposed = transposed
        self.kernel_volume = math.prod(self.kernel_size)
        shape = kernel_shape(self.kernel_size, self.stride, in_channels, out_channels, layout)
        self.kernel = torch.nn.Parameter(torch.empty(shape))
        self.register_parameter("bias", torch.nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        fan = (self.out_channels if self.transposed else self.in_channels) * self.kernel_volume
        for parameter in self.parameters(recurse=False):
            torch.nn.init.uniform_(parameter, -1 / math.sqrt(fan), 1 / math.sqrt(fan))

    def extra_repr(self) -> str:
        options = f"stride={self.stride}, bias={self.bias is not None}, transposed={self.transposed}"
        return f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, {options}"


def three_axes(value: Axes, name: str, allow_zero: bool = False) -> tuple[int, ...]:
    return _per_axis(make_ntuple(value, 3) if isinstance(value, Tensor) else value, 3, name, allow_zero)
