"""Layer norm with its casts and an activation, in one pass."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from tapconv import _core
from tapconv._backends.pytorch.sums import widened
from tapconv._ops.eager import differentiable_grads, is_native, needs_formula, quick_apply
from tapconv._ops.epilogue import Epilogue, activate
from tapconv._ops.operation import is_recorded


def layer_norm(input: Tensor, weight: Any, bias: Any, eps: float, epilogue: Epilogue, dtype: torch.dtype) -> Tensor:
    """`activation(norm(input))` over the channels of `[N, C]`, worked out in at least float32 and rounded to `dtype`.

    The input, the result, the weight and the bias may each have any floating dtype; float64 goes only with float64.
    """
    if not is_native("layer_norm", input, weight):
        return _composed(input, weight, bias, eps, epilogue, dtype)
    if is_recorded((input, weight, bias)):
        return _apply(input, weight, bias, eps, epilogue, dtype)
    return _core.layer_norm(input, weight, bias, eps, epilogue, dtype, False)[0]


def _composed(input: Tensor, weight: Any, bias: Any, eps: float, epilogue: Epilogue, dtype: torch.dtype) -> Tensor:
    weight, bias = (None if values is None else widened(values) for values in (weight, bias))
    normalized = torch.nn.functional.layer_norm(widened(input), input.shape[1:], weight, bias, eps)
    return activate(epilogue, normalized).to(dtype)


class _LayerNorm(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Any, bias: Any, *options: Any) -> Tensor:
        eps, epilogue, dtype = ctx.options = options
        output, statistics = _core.layer_norm(input, weight, bias, eps, epilogue, dtype, True)
        ctx.save_for_backward(input, weight, bias, statistics)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        input, weight, bias, statistics = ctx.saved_tensors
        needs = *ctx.needs_input_grad[:3], False
        if needs_formula(grad):
            grads = differentiable_grads(lambda *x: _composed(*x, *ctx.options), (input, weight, bias), grad, needs)
        else:
            grads = _core.layer_norm_grads(input, weight, bias, statistics, grad, ctx.options[1], needs)
        return *grads[:3], None, None, None


_apply = quick_apply(_LayerNorm)
