"""Operators for dense convolution and tiled products, each followed by its shapes and its first derivatives."""

from collections.abc import Sequence
from itertools import chain, compress
from typing import Any

from torch import Tensor

from tapconv._backends import traced
from tapconv._backends.choice import dense_of, for_values
from tapconv._dense_autograd import _in_rows, _transposed
from tapconv._ops.define import operator
from tapconv._ops.dense_layer import unflattened


@operator(capturable=True)
def dense_conv(input: Tensor, weight: Tensor, bias: Tensor | None, layer: Sequence[int]) -> Tensor:
    return dense_of(for_values(input.device)).conv(unflattened(layer), input, weight, bias)


@dense_conv.register_fake
def _(input: Tensor, weight: Tensor, bias: Tensor | None, layer: Sequence[int]) -> Tensor:
    return input.new_empty_strided(*unflattened(layer).output)


@operator(capturable=True)
def dense_conv_grads(
    input: Tensor, weight: Tensor, output_grad: Tensor, layer: Sequence[int], wanted: Sequence[bool]
) -> list[Tensor]:
    """Only those that are `wanted`."""
    grads = dense_of(for_values(input.device)).conv_grads(unflattened(layer), input, weight, output_grad, wanted)
    return [grad for grad in grads if grad is not None]


@dense_conv_grads.register_fake
def _(input: Tensor, weight: Tensor, output_grad: Tensor, layer: Sequence[int], wanted: Sequence[bool]) -> list[Tensor]:
    forms = *unflattened(layer)[1:3], (weight.shape[:1], (1,))
    return [output_grad.new_empty_strided(*form) for form in compress(forms, wanted)]


def _save_conv(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.layer = inputs[3]


def _differentiate_conv(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad[:3]
    grads = iter(dense_conv_grads(*ctx.saved_tensors, grad, ctx.layer, wanted))
    return *(next(grads) if needed else None for needed in wanted), None


dense_conv.register_autograd(_differentiate_conv, setup_context=_save_conv)


@operator(capturable=True)
def tiled_matmul(
    a: Sequence[Tensor], b: Sequence[Tensor], a_lengths: Sequence[int], b_lengths: Sequence[int]
) -> list[Tensor]:
    """The tiles of each grid come row after row, with the rows' lengths beside them."""
    backend = dense_of(for_values(a[0].device))
    return [*chain(*backend.tiled_matmul(_in_rows(iter(a), a_lengths), _in_rows(iter(b), b_lengths)))]


@tiled_matmul.register_fake
def _(a: Sequence[Tensor], b: Sequence[Tensor], a_lengths: Sequence[int], b_lengths: Sequence[int]) -> list[Tensor]:
    rows = _in_rows(iter(a), a_lengths)
    return [a[0].new_empty(row[0].shape[0], tile.shape[1]) for row in rows for tile in b[: b_lengths[0]]]


def _save_tiles(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    a, b, *ctx.lengths = inputs
    ctx.save_for_backward(*a, *b)


def _differentiate_tiles(ctx: Any, grads: list[Tensor]) -> tuple[object, ...]:
    a_lengths, b_lengths = ctx.lengths
    saved = iter(ctx.saved_tensors)
    a, b = _in_rows(saved, a_lengths), _in_rows(saved, b_lengths)
    grad = _in_rows(iter(grads), [b_lengths[0]] * len(a))
    products = traced.tiled_matmul(grad, _transposed(b)), traced.tiled_matmul(_transposed(a), grad)
    return *([*chain(*product)] for product in products), None, None


tiled_matmul.register_autograd(_differentiate_tiles, setup_context=_save_tiles)
