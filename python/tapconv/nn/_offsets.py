"""A convolution whose kernel is a list of offsets."""

from collections.abc import Sequence

import torch

from tapconv._arguments import per_axis
from tapconv._sites import Sites
from tapconv._tensor import SparseTensor
from tapconv.functional._offsets import checked_offsets, offset_conv
from tapconv.nn._conv import _Conv


class OffsetConv(_Conv):
    """See `functional.offset_conv`. The offsets are not in the state dict, which holds `weight` and `bias`."""

    _dimensions = 1  # To its weight and to checkpoints, the taps are a kernel with one axis.

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        offsets: Sequence[Sequence[int]] | torch.Tensor,
        stride: int | Sequence[int] = 1,
        *,
        bias: bool = True,
        transposed: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        offsets = checked_offsets(offsets)
        super().__init__(in_channels, out_channels, len(offsets), bias=bias, device=device, dtype=dtype)
        self.offsets = offsets
        self.stride = per_axis(stride, len(offsets[0]), "stride")
        self.transposed = transposed

    def forward(self, x: SparseTensor, sites: Sites | SparseTensor | None = None) -> SparseTensor:
        weight, bias = self._operands()
        return offset_conv(x, weight, self.offsets, bias, self.stride, sites, self.transposed)

    def extra_repr(self) -> str:
        options = f"stride={self.stride}, bias={self.bias is not None}, transposed={self.transposed}"
        return f"{self.in_channels}, {self.out_channels}, taps={len(self.offsets)}, {options}"
