"""Sparse convolution with a kernel that lists its taps, `[taps, C_in, C_out]`, in a plain eager call.

The library reads `[C_out, *kernel, C_in]`. As a view, that takes two more autograd nodes, and a copy and a cast in each
pass. Here one copy casts too, and serves both passes. Tracers and transforms are shown the view and `conv` instead.
"""

from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd import Function

from tapconv import _core
from tapconv._ops.conv import Layer, conv, conv_grads, native_conv, native_conv_grads
from tapconv._ops.conv_derivatives import GradSpecs
from tapconv._ops.eager import needs_formula, quick_apply
from tapconv._ops.epilogue import NO_EPILOGUE
from tapconv._ops.operation import is_recorded


class Listing(NamedTuple):
    """How a kernel lists its taps."""

    box: tuple[int, ...]  # Its shape with the taps spread over their axes, from the slowest to the fastest.
    to_weight: tuple[int, ...]  # The permutation that makes a weight of that.
    to_box: tuple[int, ...]  # Its inverse.
    weight_shape: tuple[int, ...]
    weight_strides: tuple[int, ...]  # Those of that view, if the kernel is contiguous.
    box_strides: tuple[int, ...]  # Those of the inverse view, if the weight is.

    def weight(self, kernel: Tensor) -> Tensor:
        return kernel.reshape(*self.box).permute(*self.to_weight)


def listed_conv(input: Tensor, kernel: Tensor, bias: Tensor | None, layer: Layer, listing: Listing) -> Tensor:
    if type(layer.map) is not _core.Map:
        return conv(input, listing.weight(kernel), bias, None, layer, NO_EPILOGUE)
    if is_recorded((input, kernel, bias)):
        return _apply(input, kernel, bias, layer, listing)
    return _convolved(input, kernel, bias, layer, listing)[0]


def _convolved(input: Tensor, kernel: Tensor, bias: Any, layer: Layer, listing: Listing) -> tuple[Tensor, Tensor]:
    """The output, and the weight that the library has read."""
    weight = _core.rearranged(kernel, listing.weight_shape, listing.weight_strides, listing.weight_shape, input.dtype)
    return native_conv(input, weight, bias, None, layer, NO_EPILOGUE), weight


class _ListedConv(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, kernel: Tensor, bias: Any, layer: Layer, listing: Listing) -> Tensor:
        output, weight = _convolved(input, kernel, bias, layer, listing)
        needs = ctx.needs_input_grad
        specs = GradSpecs(listing.weight_shape, kernel.dtype, bias.dtype if needs[2] else None)
        ctx.call = layer, listing, specs, kernel.shape
        ctx.save_for_backward(input if needs[1] else None, *((kernel, weight) if needs[0] else (None, None)))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        layer, listing, specs, shape = ctx.call
        input, kernel, weight = ctx.saved_tensors
        if needs_formula(grad):  # Higher derivatives cannot reach the kernel through the copy.
            weight = None if kernel is None else listing.weight(kernel)
            input_grad, sums, bias_grad = conv_grads(grad, input, weight, layer, specs)
            kernel_grad = None if sums is None else sums.permute(*listing.to_box).reshape(*shape)
        else:
            input_grad, sums, bias_grad = native_conv_grads(grad, input, weight, layer, specs)
            kernel_grad = (
                None if sums is None else _core.rearranged(sums, listing.box, listing.box_strides, shape, specs[1])
            )
        return input_grad, kernel_grad, bias_grad, None, None


_apply = quick_apply(_ListedConv)
