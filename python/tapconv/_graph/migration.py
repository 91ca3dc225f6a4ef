"""The operators that programs exported by the first release name, where today's differ. Each calls today's."""

from collections.abc import Callable
from itertools import chain, islice
from typing import Any

from torch import Tensor

from tapconv._grid import Geometry, Pairing
from tapconv._ops import dense_layer
from tapconv._ops.conv import Layer, conv
from tapconv._ops.dense_conv import conv_dense
from tapconv._ops.epilogue import NO_EPILOGUE
from tapconv._ops.maps import strided_map, submanifold_map
from tapconv._ops.operation import LIBRARY
from tapconv._ops.reduce import Links, reduce
from tapconv._ops.schema import Map
from tapconv._ops.tiled_matmul import Layout, matmul_tiles
from tapconv._tracing import may_need_gradient


def _operator(schema: str) -> Callable[[Callable[..., Any]], None]:
    return lambda function: LIBRARY.impl(LIBRARY.define(schema), function, "CompositeImplicitAutograd")


def _map(features: Tensor, coords: list[Tensor], recipe: list[int]) -> Map:
    """The integers are: transposed, reversible, channelwise, both grids, and the geometry's four parts."""
    axes = len(recipe) // 6
    grid, output_grid, *parts = (tuple(recipe[start : start + axes]) for start in range(3, len(recipe), axes))
    if len(coords) == 1:
        return submanifold_map(coords[0], grid, parts[0], parts[3], bool(recipe[2]))
    pairing = Pairing(grid, output_grid, Geometry(parts[0], parts[1], parts[2], parts[3], bool(recipe[0])))
    return strided_map(coords[0], coords[1], pairing, may_need_gradient(features), bool(recipe[2]))


@_operator(
    "sparse_conv(Tensor features, Tensor weight, Tensor? bias, Tensor[] coords, SymInt[] recipe, "
    "SymInt groups, str algorithm) -> Tensor"
)
def _(features: Tensor, weight: Tensor, bias: Any, coords: Any, recipe: Any, groups: int, algorithm: str) -> Tensor:
    return conv(features, weight, bias, None, Layer(_map(features, coords, recipe), groups, algorithm), NO_EPILOGUE)


@_operator("reduce(Tensor features, Tensor[] tensors, SymInt[] recipe, str reduction, SymInt rows) -> (Tensor, Tensor)")
def _(features: Tensor, tensors: Any, recipe: Any, reduction: str, rows: int) -> tuple[Tensor, Tensor]:
    """One integer stands for a table, and says whether it scatters. No program reads the second result."""
    if len(recipe) == 1:
        links = Links(tensors[0], tensors[1] if len(tensors) == 2 else None, bool(recipe[0]))
    else:
        links = Links(None, map=_map(features, tensors, recipe))
    return reduce(features, links, reduction, rows), tensors[0].new_empty(0)


@_operator("dense_conv(Tensor input, Tensor weight, Tensor? bias, SymInt[] layer) -> Tensor")
def _(input: Tensor, weight: Tensor, bias: Any, layer: list[int]) -> Tensor:
    """The integers are the groups, the geometry's four parts, and the shape and strides of each of three tensors."""
    rest = iter(layer[1:])
    stride, padding, far_padding, dilation = (tuple(islice(rest, input.dim() - 2)) for _ in range(4))
    a, b, c = (dense_layer.TensorSpec(*(tuple(islice(rest, input.dim())) for _ in range(2))) for _ in range(3))
    geometry = dense_layer.Geometry(stride, padding, far_padding, dilation, layer[0])
    return conv_dense(input, weight, bias, None, dense_layer.Layer(geometry, a, b, c), NO_EPILOGUE)


@_operator("tiled_matmul(Tensor[] a, Tensor[] b, SymInt[] a_lengths, SymInt[] b_lengths) -> Tensor[]")
def _(a: list[Tensor], b: list[Tensor], a_lengths: list[int], b_lengths: list[int]) -> list[Tensor]:
    return list(matmul_tiles(Layout(a_lengths, b_lengths), *chain(a, b)))
