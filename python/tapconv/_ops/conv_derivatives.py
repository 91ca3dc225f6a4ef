"""The derivatives of sparse and of dense convolution, which are the same.

A convolution and the gradients of its input and its weight are the three partial derivatives of one trilinear form. The
derivatives of each are therefore the other two.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from tapconv._ops.epilogue import NO_EPILOGUE, activation_grad
from tapconv._ops.operation import Operation
from tapconv._ops.schema import Axes

Gradients: TypeAlias = tuple[Tensor | None, Tensor | None, Tensor | None]  # Of the input, the weight and the bias.


class GradSpecs(NamedTuple):
    """A weight or bias may be wider than the features, as under autocast, and so may its gradient."""

    weight_grad_shape: Axes
    weight_grad_dtype: torch.dtype
    bias_grad_dtype: torch.dtype | None  # None if that gradient is not wanted.


def differentiate(conv: Operation[..., Tensor], grads: Operation[..., Gradients]) -> None:
    """For `conv(input, weight, bias, residual, layer, epilogue)` and `grads(output_grad, input, weight, layer, specs)`.

    The second gives the input's gradient if it has the weight, and the weight's if it has the input.
    """

    def save_conv(ctx: Any, arguments: Sequence[Any], _: Tensor) -> None:
        input, weight, bias, residual, layer, epilogue = arguments
        needs = ctx.needs_input_grad
        ctx.call = layer, epilogue, (weight.shape, weight.dtype, bias.dtype if needs[2] else None)
        if epilogue.activation == "none":
            ctx.save_for_backward(input if needs[1] else None, weight if needs[0] else None)
        else:
            ctx.save_for_backward(input, weight, bias, residual)

    def differentiate_conv(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
        layer, epilogue, specs = ctx.call
        operands, needs = ctx.saved_tensors, ctx.needs_input_grad
        input, weight = operands[0] if needs[1] else None, operands[1] if needs[0] else None
        if epilogue.activation != "none":  # Epilogues are for inference, so the sums were not kept.
            grad = activation_grad(epilogue, grad, conv(*operands, layer, NO_EPILOGUE))
        return *grads(grad, input, weight, layer, tuple.__new__(GradSpecs, specs)), grad if needs[3] else None

    def save_grads(ctx: Any, arguments: Sequence[Any], _: Gradients) -> None:
        ctx.save_for_backward(*arguments[:3])
        ctx.set_materialize_grads(False)
        ctx.call = arguments[3:]

    def differentiate_grads(ctx: Any, like_input: Any, like_weight: Any, like_bias: Any) -> Sequence[Tensor | None]:
        """The gradient of each gradient takes the place of the operand that it resembles."""
        output_grad, input, weight = ctx.saved_tensors
        (layer, specs), needs = ctx.call, ctx.needs_input_grad
        terms = []
        if needs[0] and like_input is not None:
            terms.append(conv(like_input, weight, None, None, layer, NO_EPILOGUE))
        if needs[0] and like_weight is not None:
            terms.append(conv(input, like_weight, None, None, layer, NO_EPILOGUE))
        if needs[0] and like_bias is not None:
            terms.append(
                like_bias.to(output_grad.dtype).reshape(-1, *[1] * (output_grad.dim() - 2)).expand_as(output_grad)
            )
        factors = like_input if needs[2] else None, like_weight if needs[1] else None
        input_grad, weight_grad, _ = grads(output_grad, *factors, layer, specs._replace(bias_grad_dtype=None))
        return sum(terms[1:], terms[0]) if terms else None, input_grad, weight_grad

    conv.derivative(save_conv, differentiate_conv)
    grads.derivative(save_grads, differentiate_grads)
