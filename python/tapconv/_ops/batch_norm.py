"""Batch norm with a residual and an activation, in one pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from tapconv import _core
from tapconv._backends.pytorch.sums import widened
from tapconv._ops.eager import differentiable_grads, is_native, needs_formula, quick_apply
from tapconv._ops.epilogue import Epilogue, activate
from tapconv._ops.operation import is_recorded


class BatchNorm(NamedTuple):
    """A batch norm, but for its weight and bias. Training updates the three buffers, unless there are no rows."""

    running_mean: Tensor | None
    running_var: Tensor | None
    batches: Tensor | None
    training: bool  # Whether the rows' own statistics are used.
    momentum: float | None  # None for a cumulative average.
    eps: float


def batch_norm(
    input: Tensor, weight: Any, bias: Any, residual: Tensor | None, norm: BatchNorm, epilogue: Epilogue
) -> Tensor:
    """`activation(norm(input) + residual)` of `[N, C]`, in the dtype of `input`, which `residual` has too."""
    if not is_native("batch_norm", input, weight):
        return _composed(input, weight, bias, residual, norm, epilogue)
    if is_recorded((input, weight, bias, residual)):
        return _apply(input, weight, bias, residual, norm, epilogue)
    return _core.batch_norm(input, weight, bias, residual, norm, epilogue, False)[0]


def _composed(input: Tensor, weight: Any, bias: Any, residual: Any, norm: BatchNorm, epilogue: Epilogue) -> Tensor:
    mean, variance, batches, training, momentum, eps = norm
    if training and batches is not None and input.shape[0]:
        batches.add_(1)
        momentum = 1 / int(batches) if momentum is None else momentum
    output = torch.nn.functional.batch_norm(input, mean, variance, weight, bias, training, momentum or 0.0, eps)
    return activate(epilogue, output if residual is None else output + residual)


def _differentiable_grads(saved: Any, norm: BatchNorm, epilogue: Epilogue, grad: Tensor, needs: Any) -> Any:
    training, eps = norm.training, norm.eps
    input, weight, bias, residual, output, statistics = saved
    if output is not None:
        grad, epilogue = grad.masked_fill(output <= 0, 0), Epilogue()

    def formula(input: Tensor, weight: Any, bias: Any, residual: Any) -> Tensor:
        values, (mean, scale) = widened(input), statistics
        if training and input.shape[0]:
            variance, mean = torch.var_mean(values, 0, correction=0)
            scale = torch.rsqrt(variance + eps)
        values = (values - mean) * (scale if weight is None else scale * weight)
        return activate(epilogue, sum((x for x in (bias, residual) if x is not None), values)).to(input.dtype)

    grads = differentiable_grads(formula, (input, weight, bias, residual), grad, needs)
    return *grads[:3], grad if residual is None and needs[3] else grads[3]


class _BatchNorm(Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Any, bias: Any, residual: Any, norm: BatchNorm, epilogue: Any
    ) -> Tensor:
        output, statistics = _core.batch_norm(input, weight, bias, residual, norm, epilogue, True)
        ctx.call = norm, epilogue
        if residual is None or epilogue.activation == "none":
            ctx.save_for_backward(input, weight, bias, None, None, statistics)
        elif epilogue.activation == "relu":  # The next layer keeps the output anyway.
            ctx.save_for_backward(input, weight, bias, None, output, statistics)
        else:
            ctx.save_for_backward(input, weight, bias, residual, None, statistics)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (norm, epilogue), needs = ctx.call, ctx.needs_input_grad[:4]
        if needs_formula(grad):
            return *_differentiable_grads(ctx.saved_tensors, norm, epilogue, grad, needs), None, None
        arguments: Any = *ctx.saved_tensors, grad, norm.training, epilogue, needs
        return *_core.batch_norm_grads(*arguments), None, None


_apply = quick_apply(_BatchNorm)
