"""Sparse convolution with a kernel that lists its taps, `[taps, C_in, C_out]`, in a plain eager call.

The library reads `[C_out, *kernel, C_in]`. As a view, that takes two more autograd nodes, and a copy and a cast in each
pass. Here one copy casts too, and serves both passes. Tracers and transforms are shown the view and `conv` instead.
"""

from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd import Function

from tapconv import _core
from tapconv._backends.native import matmul_options
from tapconv._ops.conv import Layer, conv, conv_grads
from tapconv._ops.conv_derivatives import GradSpecs
from tapconv._ops.eager import needs_formula, quick_apply
from tapconv._ops.epilogue import NO_EPILOGUE
from tapconv._ops.operation import is_recorded
from tapconv._ops.schema import Map

_PLAIN_LAYER = 1, _core.Algorithm.auto  # Its groups and its algorithm.


class Listing(NamedTuple):
    """How a kernel lists its taps."""

    box: tuple[int, ...]  # Its shape with the taps spread over their axes, from the slowest to the fastest.
    to_weight: tuple[int, ...]  # The permutation that makes a weight of that.
    to_box: tuple[int, ...]  # Its inverse.
    weight_shape: tuple[int, ...]
    weight_strides: tuple[int, ...]  # Those of that view, if the kernel is contiguous.

    def weight(self, kernel: Tensor) -> Tensor:
        return kernel.reshape(*self.box).permute(*self.to_weight)


def listed_conv(input: Tensor, kernel: Tensor, bias: Tensor | None, map: Map, listing: Listing) -> Tensor:
    if type(map) is not _core.Map:
        return conv(input, listing.weight(kernel), bias, None, Layer(map), NO_EPILOGUE)
    if is_recorded((input, kernel, bias)):
        return _apply(input, kernel, bias, (map, listing))
    return _convolved(input, kernel, bias, map, listing)[0]


def _convolved(input: Tensor, kernel: Tensor, bias: Any, map: _core.Map, listing: Listing) -> tuple[Tensor, Tensor]:
    """The output, and the weight that the library has read."""
    dtype = input.dtype
    weight = _core.rearranged(kernel, listing.weight_shape, listing.weight_strides, dtype)
    return _core.conv(map, input, weight, bias, None, NO_EPILOGUE, _PLAIN_LAYER + matmul_options(dtype)), weight


class _ListedConv(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, kernel: Tensor, bias: Any, call: tuple[_core.Map, Listing]) -> Tensor:
        output, weight = _convolved(input, kernel, bias, *call)
        needs = ctx.needs_input_grad
        ctx.call = call, kernel.shape, kernel.dtype, bias.dtype if needs[2] else None
        ctx.save_for_backward(input if needs[1] else None, *((kernel, weight) if needs[0] else (None, None)))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (map, listing), shape, dtype, bias_dtype = ctx.call
        input, kernel, weight = ctx.saved_tensors
        spec = listing.weight_shape, dtype
        if needs_formula(grad):  # Higher derivatives cannot reach the kernel through the copy.
            weight = None if kernel is None else listing.weight(kernel)
        elif grad.is_cuda:  # There the split-K reduction writes the kernel's layout.
            options, stored = _PLAIN_LAYER + matmul_options(grad.dtype), (shape, listing.weight_strides)
            return *_core.conv_grads(map, input, weight, grad, spec, bias_dtype, options, stored), None
        input_grad, sums, bias_grad = conv_grads(grad, input, weight, Layer(map), GradSpecs(*spec, bias_dtype))
        kernel_grad = None if sums is None else sums.permute(*listing.to_box).contiguous().view(*shape)
        return input_grad, kernel_grad, bias_grad, None


_apply = quick_apply(_ListedConv)
