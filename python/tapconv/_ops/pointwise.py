"""A convolution of one tap at stride 1, which needs no sites: the product with a kernel of `[C_in, C_out]`.

As in `conv`, the kernel and the bias are cast out of autograd's sight, so their gradients are never held in 16 bits.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tapconv import _core
from tapconv._backends.pytorch.sums import sum_dtype, widened, without_autocast
from tapconv._ops.conv import Layer, native_conv, native_conv_grads
from tapconv._ops.conv_derivatives import GradSpecs
from tapconv._ops.epilogue import NO_EPILOGUE
from tapconv._ops.operation import operation


@operation(native_name="conv")
def pointwise_conv(input: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    return input.new_empty(input.shape[0], kernel.shape[1])


@pointwise_conv.native
def _(input: Tensor, kernel: Tensor, bias: Any) -> Tensor:
    return native_conv(input, kernel.T.unsqueeze(1), bias, None, Layer(_core.identity_map(input)), NO_EPILOGUE)


@pointwise_conv.pytorch
def _(input: Tensor, kernel: Tensor, bias: Any) -> Tensor:
    with without_autocast(input):
        sums = widened(input) @ widened(kernel, input.dtype)
    return (sums if bias is None else sums.add_(widened(bias, input.dtype))).to(input.dtype)


@operation(native_name="conv_grads")
def pointwise_kernel_grad(input: Tensor, output_grad: Tensor) -> Tensor:
    return input.new_empty(input.shape[1], output_grad.shape[1], dtype=sum_dtype(input.dtype))


@pointwise_kernel_grad.native
def _(input: Tensor, output_grad: Tensor) -> Tensor:
    """A weight's gradient is `[C_out, C_in]`, so the two operands change places."""
    shape = input.shape[1], output_grad.shape[1]
    specs = GradSpecs((shape[0], 1, shape[1]), sum_dtype(input.dtype), None)
    sums: Any = native_conv_grads(input, output_grad, None, Layer(_core.identity_map(input)), specs)[1]
    return sums.squeeze_(1)  # type: ignore[no-any-return]


@pointwise_kernel_grad.pytorch
def _(input: Tensor, output_grad: Tensor) -> Tensor:
    with without_autocast(input):
        return widened(input).T @ widened(output_grad)


@pointwise_conv.flops
@pointwise_kernel_grad.flops
def _(input: Tensor, matrix: Tensor, *_: Any) -> int:
    return 2 * input.numel() * matrix.shape[1]


def _save_factors(ctx: Any, arguments: Sequence[Any], _: Tensor) -> None:
    first, second = arguments[:2]
    ctx.save_for_backward(first if ctx.needs_input_grad[1] else None, second if ctx.needs_input_grad[0] else None)


def _differentiate_conv(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
    input, kernel = ctx.saved_tensors
    return (
        None if kernel is None else pointwise_conv(grad, kernel.T, None),
        None if input is None else pointwise_kernel_grad(input, grad),
        grad.sum(0, dtype=sum_dtype(grad.dtype)) if any(ctx.needs_input_grad[2:]) else None,
    )


def _differentiate_kernel_grad(ctx: Any, like_kernel: Tensor) -> Sequence[Tensor | None]:
    input, output_grad = ctx.saved_tensors
    return (
        None if output_grad is None else pointwise_conv(output_grad, like_kernel.T, None),
        None if input is None else pointwise_conv(input, like_kernel, None),
    )


pointwise_conv.derivative(_save_factors, _differentiate_conv)
pointwise_kernel_grad.derivative(_save_factors, _differentiate_kernel_grad)
