"""TileOPs's convolution operators, both from before and from after it made the bias an optional argument."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import ClassVar

from torch import Tensor

from tapconv import functional
from tapconv._arguments import per_axis, require_tensor
from tapconv.compat.tileops.kernels import convolution as kernels

__all__ = ["Conv1dBiasFwdOp", "Conv1dFwdOp", "Conv2dBiasFwdOp", "Conv2dFwdOp", "Conv3dBiasFwdOp", "Conv3dFwdOp"]

_Axes = int | Sequence[int]


class _ConvOp:
    _dimensions: ClassVar[int]
    _convolve: ClassVar[Callable[..., Tensor]]

    def __init__(
        self,
        stride: _Axes = 1,
        padding: _Axes | str = 0,
        dilation: _Axes = 1,
        groups: int = 1,
        kernel_map: object = None,
        tune: bool = False,
        *,
        target: object = None,
    ) -> None:
        """`target` has no effect: the operands' device decides."""
        if kernel_map:
            raise NotImplementedError("tapconv's adapter for tileops runs its own kernels, and takes no kernel_map")
        if groups < 1:
            raise ValueError(f"groups must be positive, not {groups}")
        self.stride = per_axis(stride, self._dimensions, "stride")
        self.padding = padding if isinstance(padding, str) else per_axis(padding, self._dimensions, "padding", True)
        self.dilation = per_axis(dilation, self._dimensions, "dilation")
        self.groups = groups
        self.tune = tune
        self.target = target
        self.kernel: kernels.Kernel | None = None
        self._kernel_cache: dict[Hashable, kernels.Kernel] = {}
        self._roofline: tuple[int, int] | None = None

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.forward(input, weight, bias)

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """The operands are those of `torch.nn.functional.conv2d`. Afterwards `kernel` describes what ran."""
        require_tensor(input, "input")
        if input.ndim != 2 + self._dimensions:
            raise ValueError(f"input must be [N, C] and {self._dimensions} more axes, not {list(input.shape)}")
        arguments = input, weight, bias, self.stride, self.padding, self.dilation, self.groups
        output = type(self)._convolve(*arguments, tune=self.tune)

        key = input.shape, input.stride(), weight.shape, weight.stride(), bias is None, output.dtype, input.device
        if (kernel := self._kernel_cache.get(key)) is None:
            is_depthwise = 1 < self.groups == weight.shape[0] == input.shape[1]
            plan = functional.conv_plan(*arguments, tune=self.tune)
            kernel = self._kernel_cache[key] = self._kernel_type(weight.shape)(plan, use_direct=is_depthwise)
        self.kernel = kernel
        self._roofline = kernel.plan.flops + (0 if bias is None else output.numel()), kernel.plan.bytes
        return output

    def iter_kernels(self) -> Iterator[kernels.Kernel]:
        return iter(self._kernel_cache.values())

    def eval_roofline(self) -> tuple[int, int]:
        """The floating-point operations and the least memory traffic, in bytes, of the latest call."""
        if self._roofline is None:
            raise RuntimeError(f"{type(self).__name__}.eval_roofline() requires a prior forward() call")
        return self._roofline

    def _kernel_type(self, weight_shape: Sequence[int]) -> type[kernels.Kernel]:
        raise NotImplementedError

    def _is_pointwise(self, weight_shape: Sequence[int]) -> bool:
        is_padded = not isinstance(self.padding, str) and any(self.padding)
        return not is_padded and math.prod([*weight_shape[2:], *self.stride, *self.dilation]) == 1


class _BiasOp(_ConvOp):
    def __init__(
        self,
        stride: _Axes = 1,
        padding: _Axes | str = 0,
        dilation: _Axes = 1,
        groups: int = 1,
        bias: bool = True,
        kernel_map: object = None,
        tune: bool = False,
    ) -> None:
        if not bias:
            raise ValueError(f"{type(self).__name__} requires bias=True")
        super().__init__(stride, padding, dilation, groups, kernel_map, tune)

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        require_tensor(bias, "bias")
        return super().forward(input, weight, bias)


class Conv1dFwdOp(_ConvOp):
    _dimensions = 1
    _convolve = functional.conv1d

    def _kernel_type(self, weight_shape: Sequence[int]) -> type[kernels.Kernel]:
        if self.groups > 1:
            return kernels.GroupConv1dKernel
        return kernels.Conv1dPointwiseKernel if self._is_pointwise(weight_shape) else kernels.Conv1dKernel


class Conv2dFwdOp(_ConvOp):
    _dimensions = 2
    _convolve = functional.conv2d

    def _kernel_type(self, weight_shape: Sequence[int]) -> type[kernels.Kernel]:
        if self.groups > 1:
            return kernels.GroupConv2dKernel
        if self._is_pointwise(weight_shape):
            return kernels.Conv2d1x1Kernel
        pairs = weight_shape[2:], self.stride, self.padding, self.dilation
        is_symmetric = all(isinstance(pair, str) or pair[0] == pair[1] for pair in pairs)
        return kernels.Conv2dSymmetricKernel if is_symmetric and weight_shape[1] % 32 == 0 else kernels.Conv2dKernel


class Conv3dFwdOp(_ConvOp):
    _dimensions = 3
    _convolve = functional.conv3d

    def _kernel_type(self, weight_shape: Sequence[int]) -> type[kernels.Kernel]:
        return kernels.GroupConv3dKernel if self.groups > 1 else kernels.Conv3dKernel


class Conv1dBiasFwdOp(_BiasOp, Conv1dFwdOp):
    pass


class Conv2dBiasFwdOp(_BiasOp, Conv2dFwdOp):
    pass


class Conv3dBiasFwdOp(_BiasOp, Conv3dFwdOp):
    pass
