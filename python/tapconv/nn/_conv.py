"""Convolution layers."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from tapconv._arguments import per_axis
from tapconv._layouts import LAYOUTS, is_flat, look_alikes, stored, weight_shape
from tapconv._sites import Sites
from tapconv._tensor import SparseTensor
from tapconv._unfinished import Unfinished
from tapconv.functional._conv import convolve
from tapconv.nn._containers import SparseModule

_DEFAULTS = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "algorithm": "auto"}


class _Conv(SparseModule):
    _dimensions: ClassVar[int]
    # `fuse` sets these two. See `Unfinished` for the marks.
    _relu = False
    _marks: tuple[str, ...] = ()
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
        """`weight` is `[out_channels, *kernel_size, in_channels / groups]`. See `tapconv.functional` for the rest.

        The options are keyword-only, because the fourth argument of other libraries' layers is a stride.
        """
        super().__init__()
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = self._checked_kernel(per_axis(kernel_size, self._dimensions, "kernel_size"))
        self.dilation = per_axis(dilation, self._dimensions, "dilation")
        self.groups = groups
        self.algorithm = algorithm
        if min(in_channels, out_channels) < 1:
            raise ValueError(f"in_channels and out_channels must be positive, not {in_channels} and {out_channels}")
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(f"groups must be positive and divide {in_channels} and {out_channels}, but is {groups}")

        weight = torch.empty((out_channels, *self.kernel_size, in_channels // groups), device=device, dtype=dtype)
        self.weight = torch.nn.Parameter(weight)
        self.register_parameter("bias", torch.nn.Parameter(weight.new_empty(out_channels)) if bias else None)
        self.reset_parameters()

    @staticmethod
    def _checked_kernel(kernel: tuple[int, ...]) -> tuple[int, ...]:
        return kernel

    def reset_parameters(self) -> None:
        """Draws from the distribution of `torch.nn.Conv3d`: uniform within 1 / sqrt(fan-in)."""
        bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
        torch.nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            torch.nn.init.uniform_(self.bias, -bound, bound)

    def _operands(self) -> tuple[Any, Any]:
        """The weight and the bias. `Module.__getattr__` is slow, but only pruning and the like keep them elsewhere."""
        parameters = self._parameters
        if "weight" in parameters and "bias" in parameters:
            return parameters["weight"], parameters["bias"]
        return self.weight, self.bias

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (weight := destination.get(key := prefix + "weight")) is None:  # Pruning and the like rename it.
            return
        if keep_vars:  # The caller wants the parameter itself, so an attribute stands in for the flat shape.
            weight._tapconv_layout = True
        elif list(weight.shape) == weight_shape(self, "tapconv"):  # A shard of it may have any shape.
            destination[key] = stored(weight, self)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        weight, errors = state_dict.get(key := prefix + "weight"), rest[-1]
        if is_flat(weight, self):
            state_dict[key] = state_dict[key].reshape(weight_shape(self, "tapconv"))
        elif isinstance(weight, torch.Tensor) and not hasattr(weight, "_tapconv_layout"):
            sources = [layout for layout in LAYOUTS if weight_shape(self, layout) == list(weight.shape)]
            if sources and ("tapconv" not in sources or look_alikes(self)):
                errors.append(
                    f"{key} is {list(weight.shape)}, which does not show that it is in tapconv's layout. Say where it "
                    "came from: load tapconv.compat.convert_checkpoint(state_dict, model, source), where source is "
                    f"one of {', '.join(map(repr, sources))}"
                )
                return
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        parts = [f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}"]
        for name, default in _DEFAULTS.items():
            if (value := getattr(self, name, default)) not in (default, (default,) * self._dimensions):
                parts.append(f"{name}={value!r}")
        if self.bias is None:
            parts.append("bias=False")
        if self._relu:
            parts.append("then ReLU")
        return ", ".join(parts)


class _SubmanifoldConv(_Conv):
    @staticmethod
    def _checked_kernel(kernel: tuple[int, ...]) -> tuple[int, ...]:
        if any(extent % 2 == 0 for extent in kernel):
            raise ValueError(f"kernel_size must be odd, not {kernel}")
        return kernel

    def forward(self, x: SparseTensor, *, _residual: SparseTensor | None = None) -> SparseTensor:
        weight, bias = self._operands()
        y = convolve(
            x, weight, bias, 1, 0, self.dilation, self.groups, None, self.algorithm, None, _residual, self._relu
        )
        return Unfinished(y, self._marks) if self._marks else y  # type: ignore[return-value]


class _SparseConv(_Conv):
    _transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        *,
        device: torch.device | str | None = None,  # `torch.nn.utils.skip_init` looks for it by name.
        **options: Any,
    ) -> None:
        """The `options` are the keyword-only arguments of a submanifold layer."""
        super().__init__(in_channels, out_channels, kernel_size, device=device, **options)
        self.stride = per_axis(stride, self._dimensions, "stride")
        self.padding = per_axis(padding, self._dimensions, "padding", allow_zero=True)

    def forward(
        self, x: SparseTensor, sites: Sites | SparseTensor | None = None, *, _residual: SparseTensor | None = None
    ) -> SparseTensor:
        """The output lies on `sites` if they are given, and else on every site that `x` reaches."""
        options = self.stride, self.padding, self.dilation, self.groups, sites, self.algorithm, self._transposed
        weight, bias = self._operands()
        y = convolve(x, weight, bias, *options, _residual, self._relu)
        return Unfinished(y, self._marks) if self._marks else y  # type: ignore[return-value]


class _SparseConvTranspose(_SparseConv):
    _transposed = True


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


class SparseConv1d(_SparseConv):
    """Strided convolution on a grid with one axis."""

    _dimensions = 1


class SparseConv2d(_SparseConv):
    """Strided convolution on a grid with two axes."""

    _dimensions = 2


class SparseConv3d(_SparseConv):
    """Strided convolution on a grid with three axes."""

    _dimensions = 3


class SparseConv4d(_SparseConv):
    """Strided convolution on a grid with four axes."""

    _dimensions = 4


class SparseConvTranspose1d(_SparseConvTranspose):
    """Transposed or inverse convolution on a grid with one axis."""

    _dimensions = 1


class SparseConvTranspose2d(_SparseConvTranspose):
    """Transposed or inverse convolution on a grid with two axes."""

    _dimensions = 2


class SparseConvTranspose3d(_SparseConvTranspose):
    """Transposed or inverse convolution on a grid with three axes."""

    _dimensions = 3


class SparseConvTranspose4d(_SparseConvTranspose):
    """Transposed or inverse convolution on a grid with four axes."""

    _dimensions = 4
