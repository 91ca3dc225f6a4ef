"""Operators on sparse features. Each is followed by the shapes that it gives a tracer, and by its first derivatives."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from tapconv._backends.choice import for_map, for_values
from tapconv._backends.interface import Algorithm, Layer, Reduction
from tapconv._coords import require_unchanged_fakes, watched
from tapconv._direct_autograd import backend_of, empty_trace
from tapconv._ops.define import operator
from tapconv._ops.maps import links_from


@operator()
def sparse_conv(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    coords: Sequence[Tensor],
    recipe: Sequence[int],
    groups: int,
    algorithm: str,
) -> Tensor:
    layer = Layer(links_from(coords, recipe), groups, Algorithm[algorithm])
    return for_map(layer.map).conv(layer, features, weight, bias)


@sparse_conv.register_fake
def _(features: Tensor, weight: Tensor, bias: Tensor | None, coords: Sequence[Tensor], *_: Any) -> Tensor:
    require_unchanged_fakes(coords)
    return features.new_empty(coords[-1].shape[0], weight.shape[0])


@operator()
def sparse_conv_input_grad(
    output_grad: Tensor, weight: Tensor, coords: Sequence[Tensor], recipe: Sequence[int], groups: int, algorithm: str
) -> Tensor:
    layer = Layer(links_from(coords, _reversible(recipe)), groups, Algorithm[algorithm])
    return cast(Tensor, for_map(layer.map).conv_grads(layer, None, weight, output_grad)[0])


@sparse_conv_input_grad.register_fake
def _(output_grad: Tensor, weight: Tensor, coords: Sequence[Tensor], recipe: Any, groups: int, *_: Any) -> Tensor:
    return output_grad.new_empty(coords[0].shape[0], weight.shape[-1] * groups)


@operator()
def sparse_conv_weight_grad(
    features: Tensor,
    output_grad: Tensor,
    shape: Sequence[int],
    dtype: torch.dtype,
    coords: Sequence[Tensor],
    recipe: Sequence[int],
    groups: int,
    algorithm: str,
) -> Tensor:
    layer = Layer(links_from(coords, recipe), groups, Algorithm[algorithm])
    return cast(Tensor, for_map(layer.map).conv_grads(layer, features, None, output_grad, (shape, dtype))[1])


@sparse_conv_weight_grad.register_fake
def _(features: Tensor, output_grad: Tensor, shape: Sequence[int], dtype: torch.dtype, *_: Any) -> Tensor:
    return features.new_empty(shape, dtype=dtype)


@operator(capturable=True)
def sparse_conv_bias_grad(output_grad: Tensor, dtype: torch.dtype) -> Tensor:
    return for_values(output_grad.device).bias_grad(output_grad, dtype)


@sparse_conv_bias_grad.register_fake
def _(output_grad: Tensor, dtype: torch.dtype) -> Tensor:
    return output_grad.new_empty(output_grad.shape[1], dtype=dtype)


def _save_conv(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, weight, bias, coords, *ctx.options = inputs
    ctx.save_for_backward(features, weight, *coords)
    ctx.bias_dtype = None if bias is None else bias.dtype


def _differentiate_conv(ctx: Any, grad: Tensor) -> tuple[object, ...]:
    features, weight, *coords = ctx.saved_tensors
    needs, layer = ctx.needs_input_grad, (coords, *ctx.options)
    return (
        sparse_conv_input_grad(grad, weight, *layer) if needs[0] else None,
        sparse_conv_weight_grad(features, grad, weight.shape, weight.dtype, *layer) if needs[1] else None,
        sparse_conv_bias_grad(grad, ctx.bias_dtype) if needs[2] else None,
        [None] * len(coords),
        *[None] * len(ctx.options),
    )


sparse_conv.register_autograd(_differentiate_conv, setup_context=_save_conv)


@operator()
def reduce(
    features: Tensor, tensors: Sequence[Tensor], recipe: Sequence[int], reduction: str, rows: int
) -> tuple[Tensor, Tensor]:
    """Also returns the trace, which is empty for a sum."""
    links, trace = links_from(tensors, recipe), empty_trace(Reduction[reduction], features, rows)
    return backend_of(links).reduce(links, Reduction[reduction], features, rows, trace), _or_empty(trace, features)


@reduce.register_fake
def _(features: Tensor, tensors: Any, recipe: Any, reduction: str, rows: int) -> tuple[Tensor, Tensor]:
    require_unchanged_fakes(tensors)
    trace = empty_trace(Reduction[reduction], features, rows)
    return features.new_empty(rows, features.shape[1]), _or_empty(trace, features)


@operator()
def reduce_grad(
    output_grad: Tensor, trace: Tensor, tensors: Sequence[Tensor], recipe: Sequence[int], reduction: str, rows: int
) -> Tensor:
    links = links_from(tensors, _reversible(recipe))
    kept = None if reduction == "sum" else trace.contiguous()
    return backend_of(links).reduce_grad(links, Reduction[reduction], output_grad, rows, kept)


@reduce_grad.register_fake
def _(output_grad: Tensor, trace: Tensor, tensors: Any, recipe: Any, reduction: str, rows: int) -> Tensor:
    return output_grad.new_empty(rows, output_grad.shape[1])


def _save_reduce(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    features, tensors, recipe, reduction, _ = inputs
    ctx.save_for_backward(output[1], *tensors)
    ctx.options = recipe, reduction, features.shape[0]


def _differentiate_reduce(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[object, ...]:
    trace, *tensors = ctx.saved_tensors
    return reduce_grad(grad, trace, tensors, *ctx.options), [None] * len(tensors), None, None, None


reduce.register_autograd(_differentiate_reduce, setup_context=_save_reduce)


@operator()
def to_dense(coords: Tensor, features: Tensor, shape: Sequence[int]) -> Tensor:
    return for_values(coords.device).to_dense(watched(coords), features, shape)


@to_dense.register_fake
def _(coords: Tensor, features: Tensor, shape: Sequence[int]) -> Tensor:
    require_unchanged_fakes([coords])
    return features.new_empty(shape)


@operator()
def from_dense(coords: Tensor, dense: Tensor) -> Tensor:
    return for_values(coords.device).from_dense(coords, dense)


@from_dense.register_fake
def _(coords: Tensor, dense: Tensor) -> Tensor:
    return dense.new_empty(coords.shape[0], dense.shape[1])


def _save_copy(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.shape = inputs[1].shape


to_dense.register_autograd(
    lambda ctx, grad: (None, from_dense(ctx.saved_tensors[0], grad), None), setup_context=_save_copy
)
from_dense.register_autograd(
    lambda ctx, grad: (None, to_dense(ctx.saved_tensors[0], grad, ctx.shape)), setup_context=_save_copy
)


def _reversible(recipe: Sequence[int]) -> Sequence[int]:
    """An exported program may be differentiated although it was traced without gradients."""
    return recipe if len(recipe) == 1 else [recipe[0], 1, *recipe[2:]]


def _or_empty(trace: Tensor | None, features: Tensor) -> Tensor:
    return features.new_empty(0, dtype=torch.int32) if trace is None else trace
