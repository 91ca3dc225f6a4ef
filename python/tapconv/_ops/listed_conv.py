"""Sparse convolution with a kernel that lists its taps, `[taps, C_in, C_out]`, in a plain eager call.

The library reads `[C_out, *kernel, C_in]`. As a view, that takes two more autograd nodes, and a copy and a cast in each
pass. Here one copy casts too, and serves both passes. Tracers and transforms are shown the view and `conv` instead.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from tapconv._ops.conv import Layer, conv, conv_grads
from tapconv._ops.conv_derivatives import GradSpecs
from tapconv._ops.epilogue import NO_EPILOGUE
from tapconv._ops.norms import quick_apply
from tapconv._ops.operation import is_recorded


class Listing(NamedTuple):
    """How a kernel lists its taps."""

    box: tuple[int, ...]  # Its shape with the taps spread over their axes, from the slowest to the fastest.
    to_weight: tuple[int, ...]  # The permutation that makes a weight of that.
    to_box: tuple[int, ...]  # Its inverse.
    weight_shape: tuple[int, ...]
    weight_strides: tuple[int, ...]  # Those of that view, if the kernel is contiguous.

    def weight(self, kernel: Tensor) -> Tensor:
        return kernel.reshape(*self.box).permute(*self.to_weight)


def listed_conv(input: Tensor, kernel: Tensor, bias: Tensor | None, layer: Layer, listing: Listing) -> Tensor:
    if is_recorded((input, kernel, bias)):
        return _apply(input, kernel, bias, layer, listing)
    return _convolved(input, kernel, bias, layer, listing)[0]


def _convolved(input: Tensor, kernel: Tensor, bias: Any, layer: Layer, listing: Listing) -> tuple[Tensor, Tensor]:
    """The output, and the weight that the library has read."""
    view = kernel.contiguous().as_strided(listing.weight_shape, listing.weight_strides)
    weight = view.to(input.dtype, copy=True, memory_format=torch.contiguous_format)
    return conv.run((input, weight, bias, None, layer, NO_EPILOGUE)), weight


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
        layer, listing, specs, kernel_shape = ctx.call
        input, kernel, weight = ctx.saved_tensors
        if kernel is not None and torch.is_grad_enabled():  # Higher derivatives cannot reach it through the copy.
            weight = listing.weight(kernel)
        input_grad, weight_grad, bias_grad = conv_grads(grad, input, weight, layer, specs)
        kernel_grad = None if weight_grad is None else weight_grad.permute(*listing.to_box).reshape(*kernel_shape)
        return input_grad, kernel_grad, bias_grad, None, None


_apply = quick_apply(_ListedConv)
