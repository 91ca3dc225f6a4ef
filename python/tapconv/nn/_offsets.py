"""A convolution whose kernel is a list of offsets."""

import math
from collections.abc import Sequence

import torch

from tapconv._arguments import per_axis
from tapconv._sites import Sites
from tapconv._tensor import SparseTensor
from tapconv.functional._offsets import checked_offsets, offset_conv
from tapconv.nn._containers import SparseModule


class OffsetConv(SparseModule):
    """See `functional.offset_conv`. The offsets are not in the state dict, which holds `weight` and `bias`."""

    bias: torch.nn.Parameter | None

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
        super().__init__()
        if min(in_channels, out_channels) < 1:
            raise ValueError(f"in_channels and out_channels must be positive, not {in_channels} and {out_channels}")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.offsets = checked_offsets(offsets)
        self.kernel_size = (len(self.offsets),)  # To a checkpoint, the taps are a kernel with one axis.
        self.stride = per_axis(stride, len(self.offsets[0]), "stride")
        self.transposed = transposed
        weight = torch.empty(out_channels, len(self.offsets), in_channels, device=device, dtype=dtype)
        self.weight = torch.nn.Parameter(weight)
        self.register_parameter("bias", torch.nn.Parameter(weight.new_empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws from the distribution of `torch.nn.Conv3d`: uniform within 1 / sqrt(fan-in)."""
        bound = 1 / math.sqrt(len(self.offsets) * self.in_channels)
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: SparseTensor, sites: Sites | SparseTensor | None = None) -> SparseTensor:
        return offset_conv(x, self.weight, self.offsets, self.bias, self.stride, sites, self.transposed)

    def extra_repr(self) -> str:
        options = f"stride={self.stride}, bias={self.bias is not None}, transposed={self.transposed}"
        return f"{self.in_channels}, {self.out_channels}, taps={len(self.offsets)}, {options}"
