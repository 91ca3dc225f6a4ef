"""Sparse convolution over a map, and its gradients.

The weight and the bias are cast to the features' dtype here, out of autograd's sight. Their gradients, which are sums
over all rows and can overflow float16, are so never held in 16 bits.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tapconv import _core
from tapconv._backends.metal import operations as metal
from tapconv._backends.native import matmul_options
from tapconv._backends.pytorch.sums import add_rows, sum_dtype, widened, without_autocast
from tapconv._ops.conv_derivatives import Gradients, GradSpecs, differentiate
from tapconv._ops.epilogue import Epilogue, activate
from tapconv._ops.maps import count_pairs
from tapconv._ops.operation import operation
from tapconv._ops.schema import Map, MapNode

ALGORITHMS = dict(_core.Algorithm.__members__)


class Layer(NamedTuple):
    """What the three passes of a convolution have in common."""

    map: Map
    groups: int = 1
    algorithm: str = "auto"


@operation()
def conv(
    input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, layer: Layer, epilogue: Epilogue
) -> Tensor:
    return input.new_empty(layer.map.output_rows, weight.shape[0])


@conv.native
def native_conv(input: Tensor, weight: Tensor, bias: Any, residual: Any, layer: Any, epilogue: Epilogue) -> Tensor:
    map, groups, algorithm = layer
    tf32, kernel, splits = matmul_options(input.dtype)
    options = groups, ALGORITHMS[algorithm], tf32, kernel, splits
    return _core.conv(map, input, weight, bias, residual, epilogue, options)


@conv.pytorch
def _(input: Tensor, weight: Tensor, bias: Any, residual: Any, layer: Any, epilogue: Epilogue) -> Tensor:
    """For each tap: a gather, a matrix product and a scatter."""
    sums = input.new_zeros(layer.map.output_rows, weight.shape[0], dtype=sum_dtype(input.dtype))
    with without_autocast(input):
        for matrices, (rows, sources) in zip(_by_tap(weight, layer.groups, input.dtype), layer.map.taps, strict=True):
            if rows.shape[0]:  # No row comes twice, so the order of the additions is fixed.
                sums.index_add_(0, rows, _multiply(_gather(input, sources), matrices.transpose(1, 2)))
    for addend in bias, residual:
        sums = sums if addend is None else sums.add_(widened(addend, input.dtype))
    return activate(epilogue, sums).to(input.dtype)


@conv.flops
def _(input: Tensor, weight: Tensor, bias: Any, residual: Any, layer: Layer, epilogue: Epilogue) -> int:
    return _flops(layer.map, weight.shape, input)


@operation()
def conv_grads(
    output_grad: Tensor, input: Tensor | None, weight: Tensor | None, layer: Layer, specs: GradSpecs
) -> Gradients:
    new = output_grad.new_empty
    return (
        None if weight is None else new(layer.map.input_rows, weight.shape[-1] * layer.groups),
        None if input is None else new(specs.weight_grad_shape, dtype=specs.weight_grad_dtype),
        None if specs.bias_grad_dtype is None else new(output_grad.shape[1], dtype=specs.bias_grad_dtype),
    )


@conv_grads.native
def native_conv_grads(output_grad: Tensor, input: Any, weight: Any, layer: Any, specs: GradSpecs) -> Gradients:
    map, groups, algorithm = layer
    tf32, kernel, splits = matmul_options(output_grad.dtype)
    options = groups, ALGORITHMS[algorithm], tf32, kernel, splits
    return _core.conv_grads(map, input, weight, output_grad, specs[:2], specs[2], options)


@conv_grads.pytorch
def _(output_grad: Tensor, input: Any, weight: Any, layer: Layer, specs: GradSpecs) -> Gradients:
    with without_autocast(output_grad):
        return (
            None if weight is None else _input_grad(layer, output_grad, weight),
            None if input is None else _weight_grad(layer, input, output_grad, specs),
            None if specs.bias_grad_dtype is None else widened(output_grad).sum(0).to(specs.bias_grad_dtype),
        )


@conv_grads.flops
def _(output_grad: Tensor, input: Any, weight: Any, layer: Layer, specs: GradSpecs) -> int:
    return _flops(layer.map, specs.weight_grad_shape, output_grad) * ((input is not None) + (weight is not None))


conv.metal(metal.conv)
conv_grads.metal(metal.conv_grads)
differentiate(conv, conv_grads)


def _flops(map: Map, weight: Any, features: Tensor) -> int:
    """Two for each multiply-add of a tap that finds a row. Where the map has no values, every tap does."""
    known = not isinstance(map, MapNode) and not features.is_meta
    pairs = count_pairs(map) if known else map.output_rows * math.prod(weight[1:-1])
    return 2 * pairs * weight[0] * weight[-1]  # type: ignore[no-any-return]


def _input_grad(layer: Any, output_grad: Tensor, weight: Tensor) -> Tensor:
    dtype = output_grad.dtype
    sums = output_grad.new_zeros(layer.map.input_rows, weight.shape[-1] * layer.groups, dtype=sum_dtype(dtype))
    for matrices, (rows, sources) in zip(_by_tap(weight, layer.groups, dtype), layer.map.taps, strict=True):
        if rows.shape[0]:
            add_rows(sums, sources, _multiply(_gather(output_grad, rows), matrices))
    return sums.to(dtype)


def _weight_grad(layer: Any, input: Tensor, output_grad: Tensor, specs: GradSpecs) -> Tensor:
    groups, shape = layer.groups, tuple(specs.weight_grad_shape)
    result = input.new_zeros(shape, dtype=specs.weight_grad_dtype)
    by_tap = result.view(groups, shape[0] // groups, -1, shape[-1]).unbind(2)
    for matrices, (rows, sources) in zip(by_tap, layer.map.taps, strict=True):
        if not rows.shape[0]:
            continue
        grads, inputs = _gather(output_grad, rows), _gather(input, sources)
        if matrices.shape[1:] == (1, 1):
            matrices.copy_((grads * inputs).sum(0).view(-1, 1, 1))
        else:
            matrices.copy_(torch.bmm(_by_group(grads, groups).transpose(1, 2), _by_group(inputs, groups)))
    return result


def _by_tap(weight: Tensor, groups: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """`[group, output, input]` for each tap."""
    return widened(weight, dtype).reshape(groups, weight.shape[0] // groups, -1, weight.shape[-1]).unbind(2)


def _by_group(rows: Tensor, groups: int) -> Tensor:
    return rows.view(rows.shape[0], groups, -1).transpose(0, 1)


def _gather(features: Tensor, rows: Tensor) -> Tensor:
    return widened(features.index_select(0, rows))


def _multiply(rows: Tensor, matrices: Tensor) -> Tensor:
    """Each group of the channels by its own matrix."""
    if matrices.shape[1:] == (1, 1):
        return rows * matrices.flatten()
    return torch.bmm(_by_group(rows, matrices.shape[0]), matrices).transpose(0, 1).flatten(1)
