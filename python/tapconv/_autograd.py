"""Convolution over a map as a differentiable function.

`conv`, `input_grad` and `weight_grad` are the three partial derivatives of one trilinear form in the features, the
weight and the output's gradient. The derivatives of each are therefore the other two, to any order.

Each function bypasses autograd unless something will be recorded, which makes inference and an ordinary backward pass
as cheap as calling the back end.

A weight or bias may be wider than the features, as under autocast. The back end casts it, out of autograd's sight, so
that its gradient, a sum over all rows that can overflow float16, is never held in 16 bits.
"""

from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad

from tapconv._backends.choice import TRACED, for_map, for_values
from tapconv._backends.interface import Form, Layer


def conv(layer: Layer, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    backend = for_map(layer.map)
    if is_recorded(features, weight, bias) and backend is not TRACED:
        apply: Any = _Conv.apply if torch._C._are_functorch_transforms_active() else _apply_conv
        return cast(Tensor, apply(features, weight, bias, layer))
    return backend.conv(layer, features, weight, bias)


def input_grad(layer: Layer, output_grad: Tensor, weight: Tensor) -> Tensor:
    if is_recorded(output_grad, weight):
        return cast(Tensor, _InputGrad.apply(output_grad, weight, layer))
    return cast(Tensor, for_map(layer.map).conv_grads(layer, None, weight, output_grad)[0])


def weight_grad(layer: Layer, features: Tensor, output_grad: Tensor, form: Form) -> Tensor:
    if is_recorded(features, output_grad):
        return cast(Tensor, _WeightGrad.apply(features, output_grad, layer, form))
    return cast(Tensor, for_map(layer.map).conv_grads(layer, features, None, output_grad, form)[1])


def bias_grad(output_grad: Tensor, dtype: torch.dtype) -> Tensor:
    if is_recorded(output_grad):
        return cast(Tensor, _BiasGrad.apply(output_grad, dtype))
    return for_values(output_grad.device).bias_grad(output_grad, dtype)


def is_recorded(*operands: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for operand in operands:
            if operand is not None and operand.requires_grad:
                return True
    # Forward mode is not supported. Autograd says so, whereas bypassing it would drop the tangents in silence.
    return forward_ad._current_level >= 0


def _save_factors(ctx: Any, first: Tensor, second: Tensor) -> None:
    """Keeps each of a product's two factors only if the other needs a gradient."""
    needs_first, needs_second = ctx.needs_input_grad[:2]
    ctx.save_for_backward(first if needs_second else None, second if needs_first else None)


class _Conv(Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, layer: Layer) -> Tensor:
        _save_factors(ctx, features, weight)
        backend = for_map(layer.map)
        bias_dtype = bias.dtype if bias is not None and ctx.needs_input_grad[2] else None
        ctx.call = backend, layer, (weight.shape, weight.dtype), bias_dtype
        return backend.conv(layer, features, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, weight = ctx.saved_tensors
        backend, layer, form, bias_dtype = ctx.call
        if not is_recorded(grad, features, weight):
            return *backend.conv_grads(layer, features, weight, grad, form, bias_dtype), None
        grad = grad.contiguous()  # Once for all three.
        return (
            None if weight is None else input_grad(layer, grad, weight),
            None if features is None else weight_grad(layer, features, grad, form),
            None if bias_dtype is None else bias_grad(grad, bias_dtype),
            None,
        )


# Without `Function.apply`, which spends 3 microseconds on `torch.func` before it comes to this.
_apply_conv: Any = super(Function, _Conv).apply


class _InputGrad(Function):
    @staticmethod
    def forward(ctx: Any, output_grad: Tensor, weight: Tensor, layer: Layer) -> Tensor:
        _save_factors(ctx, output_grad, weight)
        ctx.call = layer, (weight.shape, weight.dtype)
        return cast(Tensor, for_map(layer.map).conv_grads(layer, None, weight, output_grad)[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        output_grad, weight = ctx.saved_tensors
        layer, form = ctx.call
        needs = ctx.needs_input_grad
        return (
            conv(layer, grad, weight, None) if needs[0] else None,
            weight_grad(layer, grad, output_grad, form) if needs[1] else None,
            None,
        )


class _WeightGrad(Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, output_grad: Tensor, layer: Layer, form: Form) -> Tensor:
        _save_factors(ctx, features, output_grad)
        ctx.call = layer
        return cast(Tensor, for_map(layer.map).conv_grads(layer, features, None, output_grad, form)[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, output_grad = ctx.saved_tensors
        layer = ctx.call
        needs = ctx.needs_input_grad
        return (
            input_grad(layer, output_grad, grad) if needs[0] else None,
            conv(layer, features, grad, None) if needs[1] else None,
            None,
            None,
        )


class _BiasGrad(Function):
    @staticmethod
    def forward(ctx: Any, output_grad: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.call = output_grad.shape, output_grad.dtype
        return for_values(output_grad.device).bias_grad(output_grad, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        shape, dtype = ctx.call
        return grad.to(dtype).expand(shape), None
