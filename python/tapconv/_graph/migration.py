"""The operators that programs exported by the first release name, where today's differ. Each calls today's."""

from collections.abc import Callable
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from tapconv._backends.pytorch.sums import widened
from tapconv._grid import Geometry, Pairing
from tapconv._ops import dense_layer
from tapconv._ops.conv import Layer, conv, conv_grads
from tapconv._ops.conv_derivatives import GradSpecs
from tapconv._ops.dense_conv import conv_dense, conv_dense_grads
from tapconv._ops.epilogue import NO_EPILOGUE
from tapconv._ops.maps import strided_map, submanifold_map
from tapconv._ops.operation import LIBRARY
from tapconv._ops.reduce import Links, reduce_rows, reduce_rows_grad
from tapconv._ops.schema import Map
from tapconv._ops.tiled_matmul import Layout, matmul_tiles

_LAYER = "Tensor[] coords, SymInt[] recipe, SymInt groups, str algorithm"
_REDUCTION = "Tensor[] tensors, SymInt[] recipe, str reduction, SymInt rows"


def _operator(schema: str) -> Callable[[Callable[..., Any]], None]:
    return lambda function: LIBRARY.impl(LIBRARY.define(schema), function, "CompositeImplicitAutograd")


def _map(coords: list[Tensor], recipe: list[int]) -> Map:
    """The integers are: transposed, reversible, channelwise, both grids, and the geometry's four parts."""
    axes = len(recipe) // 6
    grid, output_grid, *parts = (tuple(recipe[start : start + axes]) for start in range(3, len(recipe), axes))
    if len(coords) == 1:
        return submanifold_map(coords[0], grid, parts[0], parts[3], True, bool(recipe[2]))
    pairing = Pairing(grid, output_grid, Geometry(parts[0], parts[1], parts[2], parts[3], bool(recipe[0])))
    return strided_map(coords[0], coords[1], pairing, bool(recipe[1]) or torch.is_grad_enabled(), 0, bool(recipe[2]))


def _layer(coords: list[Tensor], recipe: list[int], groups: int, algorithm: str) -> Layer:
    return Layer(_map(coords, recipe), groups, algorithm)


@_operator(f"sparse_conv(Tensor features, Tensor weight, Tensor? bias, {_LAYER}) -> Tensor")
def _(features: Tensor, weight: Tensor, bias: Tensor | None, *layer: Any) -> Tensor:
    return conv(features, weight, bias, None, _layer(*layer), NO_EPILOGUE)


@_operator(f"sparse_conv_input_grad(Tensor output_grad, Tensor weight, {_LAYER}) -> Tensor")
def _(grad: Tensor, weight: Tensor, *layer: Any) -> Tensor | None:
    return conv_grads(grad, None, weight, _layer(*layer), GradSpecs(weight.shape, weight.dtype, None))[0]


@_operator(
    "sparse_conv_weight_grad(Tensor features, Tensor output_grad, SymInt[] shape, ScalarType dtype, "
    f"{_LAYER}) -> Tensor"
)
def _(features: Tensor, grad: Tensor, shape: list[int], dtype: torch.dtype, *layer: Any) -> Tensor | None:
    return conv_grads(grad, features, None, _layer(*layer), GradSpecs(shape, dtype, None))[1]


@_operator("sparse_conv_bias_grad(Tensor output_grad, ScalarType dtype) -> Tensor")
def _(grad: Tensor, dtype: torch.dtype) -> Tensor:
    return widened(grad).sum(0).to(dtype)


def _links(tensors: list[Tensor], recipe: list[int]) -> Links:
    """One integer stands for a table, and says whether it scatters."""
    if len(recipe) == 1:
        return Links(tensors[0], tensors[1] if len(tensors) == 2 else None, bool(recipe[0]))
    return Links(None, map=_map(tensors, recipe))


@_operator(f"reduce(Tensor features, {_REDUCTION}) -> (Tensor, Tensor)")
def _(features: Tensor, tensors: Any, recipe: Any, reduction: str, rows: int) -> tuple[Tensor, Tensor]:
    output, tally = reduce_rows(features, _links(tensors, recipe), reduction, rows, reduction != "sum")
    return output, tensors[0].new_empty(0) if tally is None else tally


@_operator(f"reduce_grad(Tensor output_grad, Tensor trace, {_REDUCTION}) -> Tensor")
def _(grad: Tensor, tally: Tensor, tensors: Any, recipe: Any, reduction: str, rows: int) -> Tensor:
    return reduce_rows_grad(grad, None if reduction == "sum" else tally, _links(tensors, recipe), reduction, rows)


def _dense_layer(rank: int, layer: list[int]) -> dense_layer.Layer:
    """The integers are the groups, the geometry's four parts, and the shape and strides of each of three tensors."""
    rest = iter(layer[1:])
    stride, padding, far_padding, dilation = (tuple(islice(rest, rank - 2)) for _ in range(4))
    a, b, c = (dense_layer.TensorSpec(*(tuple(islice(rest, rank)) for _ in range(2))) for _ in range(3))
    return dense_layer.Layer(dense_layer.Geometry(stride, padding, far_padding, dilation, layer[0]), a, b, c)


@_operator("dense_conv(Tensor input, Tensor weight, Tensor? bias, SymInt[] layer) -> Tensor")
def _(input: Tensor, weight: Tensor, bias: Any, layer: list[int]) -> Tensor:
    return conv_dense(input, weight, bias, None, _dense_layer(input.dim(), layer), NO_EPILOGUE)


@_operator(
    "dense_conv_grads(Tensor input, Tensor weight, Tensor output_grad, SymInt[] layer, bool[] wanted) -> Tensor[]"
)
def _(input: Tensor, weight: Tensor, grad: Tensor, layer: list[int], wanted: list[bool]) -> list[Tensor]:
    operands = input if wanted[1] else None, weight if wanted[0] else None
    specs = GradSpecs(weight.shape, weight.dtype, weight.dtype if wanted[2] else None)
    return [x for x in conv_dense_grads(grad, *operands, _dense_layer(input.dim(), layer), specs) if x is not None]


@_operator("tiled_matmul(Tensor[] a, Tensor[] b, SymInt[] a_lengths, SymInt[] b_lengths) -> Tensor[]")
def _(a: list[Tensor], b: list[Tensor], a_lengths: list[int], b_lengths: list[int]) -> list[Tensor]:
    return list(matmul_tiles(Layout(a_lengths, b_lengths), *chain(a, b)))
