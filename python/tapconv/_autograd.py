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

from tapconv.backends.choice import TRACED, for_map, for_values
from tapconv.backends.interface import Layer


def conv(layer: Layer, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    backend = for_map(layer.map)
    if _is_recorded(features, weight, bias) and backend is not TRACED:
        apply: Any = _Conv.apply if torch._C._are_functorch_transforms_active() else _apply_conv
        return cast(Tensor, apply(features, weight, bias, layer))
    return backend.conv(layer, features, weight, bias)


def input_grad(layer: Layer, output_grad: Tensor, weight: Tensor) -> Tensor:
    if _is_recorded(output_grad, weight):
        return cast(Tensor, _InputGrad.apply(output_grad, weight, layer))
    return for_map(layer.map).input_grad(layer, output_grad, weight)


def weight_grad(layer: Layer, features: Tensor, output_grad: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    if _is_recorded(features, output_grad):
        return cast(Tensor, _WeightGrad.apply(features, output_grad, layer, shape, dtype))
    return for_map(layer.map).weight_grad(layer, features, output_grad, shape, dtype)


def bias_grad(output_grad: Tensor, dtype: torch.dtype) -> Tensor:
    if _is_recorded(output_grad):
        return cast(Tensor, _BiasGrad.apply(output_grad, dtype))
    return for_values(output_grad.device).bias_grad(output_grad, dtype)


def _is_recorded(*operands: Tensor | None) -> bool:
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
        ctx.call = layer, weight.shape, weight.dtype, None if bias is None else bias.dtype
        return for_map(layer.map).conv(layer, features, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, weight = ctx.saved_tensors
        layer, shape, dtype, bias_dtype = ctx.call
        needs = ctx.needs_input_grad
        grad = grad.contiguous()  # Once for all three.
        # In this order for the lowest peak of memory.
        return (
            input_grad(layer, grad, weight) if needs[0] else None,
            weight_grad(layer, features, grad, shape, dtype) if needs[1] else None,
            bias_grad(grad, bias_dtype) if needs[2] else None,
            None,
        )


# Without `Function.apply`, which spends 3 microseconds on `torch.func` before it comes to this.
_apply_conv: Any = super(Function, _Conv).apply


class _InputGrad(Function):
    @staticmethod
    def forward(ctx: Any, output_grad: Tensor, weight: Tensor, layer: Layer) -> Tensor:
        _save_factors(ctx, output_grad, weight)
        ctx.call = layer, weight.shape, weight.dtype
        return for_map(layer.map).input_grad(layer, output_grad, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        output_grad, weight = ctx.saved_tensors
        layer, shape, dtype = ctx.call
        needs = ctx.needs_input_grad
        return (
            conv(layer, grad, weight, None) if needs[0] else None,
            weight_grad(layer, grad, output_grad, shape, dtype) if needs[1] else None,
            None,
        )


class _WeightGrad(Function):
    @staticmethod
    def forward(
        ctx: Any, features: Tensor, output_grad: Tensor, layer: Layer, shape: torch.Size, dtype: torch.dtype
    ) -> Tensor:
        _save_factors(ctx, features, output_grad)
        ctx.call = layer
        return for_map(layer.map).weight_grad(layer, features, output_grad, shape, dtype)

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
