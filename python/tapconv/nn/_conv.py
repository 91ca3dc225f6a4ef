"""Convolution layers."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch

from tapconv import functional
from tapconv._arguments import per_axis
from tapconv._tensor import SparseTensor



class _SubmanifoldConv(torch.nn.Module):
    _dimensions: ClassVar[int]
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        *,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        algorithm: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """`weight` is `[out_channels, *kernel_size, in_channels]`. See `tapconv.functional.submanifold_conv`.

        The options are keyword-only, because the fourth argument of other libraries' layers is a stride.
        """
        super().__init__()
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = per_axis(kernel_size, self._dimensions, "kernel_size")
        self.dilation = per_axis(dilation, self._dimensions, "dilation")
        self.groups = groups
        self.algorithm = algorithm
        if min(in_channels, out_channels) < 1:
            raise ValueError(f"in_channels and out_channels must be positive, not {in_channels} and {out_channels}")
        if any(extent % 2 == 0 for extent in self.kernel_size):
            raise ValueError(f"kernel_size must be odd, not {self.kernel_size}")
        if groups != 1:
            raise NotImplementedError(f"grouped convolution is not implemented: groups must be 1, not {groups}")

        weight = torch.empty((out_channels, *self.kernel_size, in_channels), device=device, dtype=dtype)
        self.weight = torch.nn.Parameter(weight)
        self.register_parameter("bias", torch.nn.Parameter(weight.new_empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws from the distribution of `torch.nn.Conv3d`: uniform within 1 / sqrt(fan-in)."""
        bound = 1 / math.sqrt(self.in_channels * math.prod(self.kernel_size))
        torch.nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            torch.nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, x: SparseTensor) -> SparseTensor:
        return functional.submanifold_conv(x, self.weight, self.bias, self.dilation, self.groups, self.algorithm)

    def extra_repr(self) -> str:
        parts = [f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}"]
        if max(self.dilation) > 1:
            parts.append(f"dilation={self.dilation}")
        if self.bias is None:
            parts.append("bias=False")
        if self.algorithm != "auto":
            parts.append(f"algorithm={self.algorithm!r}")
        return ", ".join(parts)


class SubmanifoldConv1d(_SubmanifoldConv):
    """Submanifold convolution on a grid with one axis."""

    _dimensions = 1


class SubmanifoldConv2d(_SubmanifoldConv):
    """Submanifold convolution on a grid with two axes."""

    _dimensions = 2


class SubmanifoldConv3d(_SubmanifoldConv):
    """Submanifold convolution on a grid with three axes."""

    _dimensions = 3


class SubmanifoldConv4d(_SubmanifoldConv):
    """Submanifold convolution on a grid with four axes."""

    _dimensions = 4
