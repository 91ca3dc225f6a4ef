"""Dense convolution and tiled products as differentiable functions, to any order.

As in `_autograd`, each function bypasses autograd unless something will be recorded.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, cast

from torch import Tensor
from torch.autograd import Function

from tapconv._autograd import _save_factors, is_recorded
from tapconv._backends.choice import TRACED, dense_of, for_device, for_values
from tapconv._backends.dense import Tiles
from tapconv._backends.interface import Gradients
from tapconv._ops.dense_layer import Layer


def conv(layer: Layer, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    backend = dense_of(for_device(input.device))
    if is_recorded(input, weight, bias) and backend is not TRACED:
        return cast(Tensor, _Conv.apply(input, weight, bias, layer))
    return backend.conv(layer, input, weight, bias)


def conv_grads(
    layer: Layer, input: Tensor | None, weight: Tensor | None, output_grad: Tensor, wanted: Sequence[bool]
) -> Gradients:
    if is_recorded(input, weight, output_grad):
        return cast(Gradients, _ConvGrads.apply(input, weight, output_grad, layer, wanted))
    return dense_of(for_values(output_grad.device)).conv_grads(layer, input, weight, output_grad, wanted)


def tiled_matmul(a: Tiles, b: Tiles) -> list[list[Tensor]]:
    backend = dense_of(for_device(a[0][0].device))
    if is_recorded(*chain(*a, *b)) and backend is not TRACED:
        lengths = [len(row) for row in a], [len(row) for row in b]
        return _in_rows(iter(_TiledMatmul.apply(lengths, *chain(*a, *b))), [len(b[0])] * len(a))
    return backend.tiled_matmul(a, b)


class _Conv(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, layer: Layer) -> Tensor:
        _save_factors(ctx, input, weight)
        ctx.layer = layer
        return dense_of(for_values(input.device)).conv(layer, input, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        return *conv_grads(ctx.layer, input, weight, grad, ctx.needs_input_grad), None


class _ConvGrads(Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor | None, weight: Tensor | None, output_grad: Tensor, layer: Layer, wanted: Sequence[bool]
    ) -> Gradients:
        ctx.save_for_backward(input, weight, output_grad)
        ctx.set_materialize_grads(False)
        ctx.layer = layer
        return dense_of(for_values(output_grad.device)).conv_grads(layer, input, weight, output_grad, wanted)

    @staticmethod
    def backward(
        ctx: Any, like_input: Tensor | None, like_weight: Tensor | None, like_bias: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        """The gradient of each gradient takes the place of the operand that it resembles."""
        input, weight, output_grad = ctx.saved_tensors
        layer, needs = ctx.layer, ctx.needs_input_grad
        wanted = needs[0] and like_weight is not None, needs[1] and like_input is not None, False
        input_grad, weight_grad, _ = conv_grads(layer, like_input, like_weight, output_grad, wanted)
        terms = []
        if needs[2] and like_input is not None:
            terms.append(conv(layer, like_input, weight, None))
        if needs[2] and like_weight is not None:
            terms.append(conv(layer, input, like_weight, None))
        if needs[2] and like_bias is not None:
            terms.append(like_bias.reshape(-1, *[1] * (output_grad.dim() - 2)).expand_as(output_grad))
        return input_grad, weight_grad, sum(terms[1:], terms[0]) if terms else None, None, None


class _TiledMatmul(Function):
    """Autograd sees only tensors that are arguments themselves, so the grids cross it as their rows' lengths."""

    @staticmethod
    def forward(ctx: Any, lengths: tuple[list[int], list[int]], *tiles: Tensor) -> tuple[Tensor, ...]:
        count = sum(lengths[0])
        needs = ctx.needs_input_grad[1:]
        ctx.lengths = lengths
        ctx.needs = needs_a, needs_b = any(needs[:count]), any(needs[count:])
        ctx.save_for_backward(*tiles[:count] if needs_b else (), *tiles[count:] if needs_a else ())
        remaining = iter(tiles)
        a, b = _in_rows(remaining, lengths[0]), _in_rows(remaining, lengths[1])
        return tuple(chain(*dense_of(for_values(tiles[0].device)).tiled_matmul(a, b)))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        a_lengths, b_lengths = ctx.lengths
        needs_a, needs_b = ctx.needs
        grad = _in_rows(iter(grads), [b_lengths[0]] * len(a_lengths))
        saved = iter(ctx.saved_tensors)
        a_grad: Sequence[Tensor | None] = [None] * sum(a_lengths)
        b_grad: Sequence[Tensor | None] = [None] * sum(b_lengths)
        if needs_b:
            b_grad = list(chain(*tiled_matmul(_transposed(_in_rows(saved, a_lengths)), grad)))
        if needs_a:
            a_grad = list(chain(*tiled_matmul(grad, _transposed(_in_rows(saved, b_lengths)))))
        return None, *a_grad, *b_grad


def _in_rows(tiles: Iterator[Tensor], lengths: Sequence[int]) -> list[list[Tensor]]:
    return [list(islice(tiles, length)) for length in lengths]


def _transposed(grid: Tiles) -> Tiles:
    return [[tile.t() for tile in column] for column in zip(*grid, strict=True)]
