"""The back end while `torch.compile` or `torch.export` traces: each function is one operator of `_operators`.

The operators have derivatives of their own, so there are only forward passes here. They take nothing but tensors and
integers, and choose the real back end when they run.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from tapconv._backends.dense import Tiles
from tapconv._backends.interface import Curve, Geometry, Layer, Links, Reduction, RowTable
from tapconv._ops import dense_layer as _dense_layer

_OPERATORS: Any = torch.ops.tapconv


class Map(NamedTuple):
    """What to build a map from, or what a `RowTable` holds."""

    # A map: the coordinates, and then any output coordinates. A table: the rows, and then any weights.
    tensors: list[Tensor]
    # A map: transposed, reversible, channelwise, both grids and the geometry's four parts. A table: scatters.
    recipe: list[int]


def own_sites(coords: Tensor, grid: Sequence[int], batch_size: int | None, check: bool) -> Tensor:
    return cast(Tensor, _OPERATORS.own_sites(coords, grid, batch_size, check))


def shifted_coords(coords: Tensor, shift: Sequence[int]) -> Tensor:
    return cast(Tensor, _OPERATORS.shifted_coords(coords, shift))


def reached_sites(
    coords: Tensor, grid: Sequence[int], geometry: Geometry, batch_size: int | None
) -> tuple[Tensor, list[int]]:
    output_grid = []
    for extent, kernel, stride, padding, dilation in zip(grid, *geometry[:4], strict=True):
        overhang = (kernel - 1) * dilation + 1 - 2 * padding
        output_grid.append(
            (extent - 1) * stride + overhang if geometry.transposed else (extent - overhang) // stride + 1
        )
    return _OPERATORS.reached_sites(coords, grid, *geometry, batch_size), output_grid


def submanifold_map(
    coords: Tensor, grid: Sequence[int], kernel: tuple[int, ...], dilation: tuple[int, ...], channelwise: bool
) -> Map:
    unused = [0] * (2 * len(grid))
    return Map([coords], [0, 1, int(channelwise), *grid, *grid, *kernel, *unused, *dilation])


def conv_map(
    input_coords: Tensor,
    input_grid: Sequence[int],
    output_coords: Tensor,
    output_grid: Sequence[int],
    geometry: Geometry,
    reversible: bool,
    channelwise: bool,
) -> Map:
    if len(output_grid) != len(input_grid):
        raise ValueError(f"the output grid {output_grid} must have as many axes as the input grid {input_grid}")
    flags = int(geometry.transposed), int(reversible), int(channelwise)
    return Map([input_coords, output_coords], [*flags, *input_grid, *output_grid, *chain(*geometry[:4])])


def conv(layer: Layer | _dense_layer.Layer, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Sparse or dense, by the kind of `layer`."""
    if isinstance(layer, _dense_layer.Layer):
        return cast(Tensor, _OPERATORS.dense_conv(features, weight, bias, _dense_layer.flattened(layer)))
    return cast(Tensor, _OPERATORS.sparse_conv(features, weight, bias, *layer.map, layer.groups, layer.algorithm.name))


def reduce(links: Links, reduction: Reduction, features: Tensor, rows: int) -> Tensor:
    if isinstance(links, RowTable):
        links = Map([links.rows] if links.weights is None else [links.rows, links.weights], [int(links.scatters)])
    return cast(Tensor, _OPERATORS.reduce(features, *links, reduction.name, rows)[0])


def find_rows(
    coords: Tensor, grid: Sequence[int], batch_size: int | None, points: Tensor, scale: Sequence[int]
) -> RowTable:
    return RowTable(_OPERATORS.find_rows(coords, grid, batch_size, points, scale))


def find_corners(
    coords: Tensor, grid: Sequence[int], batch_size: int | None, points: Tensor, dtype: torch.dtype
) -> RowTable:
    return RowTable(*_OPERATORS.find_corners(coords, grid, batch_size, points, dtype))


def prune_sites(coords: Tensor, grid: Sequence[int], keep: Tensor) -> tuple[Tensor, RowTable]:
    kept, rows = _OPERATORS.prune_sites(coords, grid, keep)
    return kept, RowTable(rows)


def to_dense(coords: Tensor, features: Tensor, shape: Sequence[int]) -> Tensor:
    return cast(Tensor, _OPERATORS.to_dense(coords, features, shape))


def from_dense(coords: Tensor, dense: Tensor) -> Tensor:
    return cast(Tensor, _OPERATORS.from_dense(coords, dense))


def nonzero_sites(dense: Tensor) -> Tensor:
    return cast(Tensor, _OPERATORS.nonzero_sites(dense.detach()))


def encode_sites(curve: Curve, coords: Tensor, grid: Sequence[int], batch_size: int) -> Tensor:
    return cast(Tensor, _OPERATORS.encode_sites(curve.name, coords, grid, batch_size))


def decode_sites(curve: Curve, codes: Tensor, grid: Sequence[int]) -> Tensor:
    return cast(Tensor, _OPERATORS.decode_sites(curve.name, codes, grid))


def tiled_matmul(a: Tiles, b: Tiles) -> list[list[Tensor]]:
    tiles = _OPERATORS.tiled_matmul([*chain(*a)], [*chain(*b)], [len(row) for row in a], [len(row) for row in b])
    width = len(b[0])
    return [tiles[row * width : (row + 1) * width] for row in range(len(a))]


def tiled_matmul_out(a: Tiles, b: Tiles, out: Tiles) -> None:
    for tile, result in zip(chain(*out), chain(*tiled_matmul(a, b)), strict=True):
        tile.copy_(result)
