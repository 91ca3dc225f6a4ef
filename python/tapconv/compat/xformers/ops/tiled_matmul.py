"""Products of matrices that are given as grids of tiles. As in xformers, bad operands raise `AssertionError`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tapconv import functional

_Tiles = Sequence[Sequence[Tensor]]


def tiled_matmul(a: _Tiles, b: _Tiles) -> list[list[Tensor]]:
    return _traced(a, b) if torch.compiler.is_compiling() else _multiply(a, b)


def tiled_matmul_out(a: _Tiles, b: _Tiles, out: _Tiles) -> None:
    with torch.no_grad():
        _multiply(a, b, out)


def _multiply(a: _Tiles, b: _Tiles, out: _Tiles | None = None) -> list[list[Tensor]]:
    try:
        return functional.tiled_matmul(a, b, out)
    except ValueError as error:
        raise AssertionError(str(error)) from None


# xformers's function compiles without a graph break, so under `torch.compile` this one is an operator.


def _traced(a: _Tiles, b: _Tiles) -> list[list[Tensor]]:
    if any(len(row) != len(b) for row in a) or any(len(row) != len(b[0]) for row in b):
        raise AssertionError("each row of a must have a tile for each row of b, and those must have equal lengths")
    return _in_rows(_operator(_flat(a), _flat(b), len(b)), len(b[0]))


@torch.library.custom_op("tapconv_compat::tiled_matmul", mutates_args=())
def _operator(a: Sequence[Tensor], b: Sequence[Tensor], depth: int) -> list[Tensor]:
    """The tiles come row by row. `a` has `depth` columns, and `b` as many rows."""
    return _flat(_multiply(*_grids(a, b, depth)))


@_operator.register_fake
def _empty_product(a: Sequence[Tensor], b: Sequence[Tensor], depth: int) -> list[Tensor]:
    left, right = _grids(a, b, depth)
    return [row[0].new_empty(row[0].shape[0], tile.shape[1]) for row in left for tile in right[0]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    a, b, ctx.depth = inputs
    ctx.count = len(a)
    ctx.save_for_backward(*a, *b)


def _backward(ctx: Any, grads: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], None]:
    tiles = ctx.saved_tensors
    a, b = _grids(tiles[: ctx.count], tiles[ctx.count :], ctx.depth)
    grad = _in_rows(grads, len(b[0]))
    return _flat(_traced(grad, _transposed(b))), _flat(_traced(_transposed(a), grad)), None


_operator.register_autograd(_backward, setup_context=_save)


def _grids(a: Sequence[Tensor], b: Sequence[Tensor], depth: int) -> tuple[_Tiles, _Tiles]:
    return _in_rows(a, depth), _in_rows(b, len(b) // depth)


def _flat(grid: _Tiles) -> list[Tensor]:
    return [tile for row in grid for tile in row]


def _in_rows(tiles: Sequence[Tensor], length: int) -> list[list[Tensor]]:
    return [list(tiles[start : start + length]) for start in range(0, len(tiles), length)]


def _transposed(grid: _Tiles) -> _Tiles:
    return [[tile.t() for tile in column] for column in zip(*grid, strict=True)]
