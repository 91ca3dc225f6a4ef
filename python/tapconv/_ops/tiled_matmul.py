"""The product of two grids of matrices."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor

from tapconv import _core
from tapconv._backends.choice import choice_for
from tapconv._backends.native import matmul_options
from tapconv._backends.pytorch.overlaps import require_apart
from tapconv._backends.pytorch.sums import sum_dtype, widened
from tapconv._ops.eager import is_native
from tapconv._ops.operation import is_recorded, operation
from tapconv._ops.schema import Axes
from tapconv._tracing import is_tracing, is_watched

Tiles = Sequence[Sequence[Tensor]]


class Layout(NamedTuple):
    """Autograd sees only tensors that are arguments themselves, so the grids go row after row, with these lengths."""

    a_lengths: Axes
    b_lengths: Axes


def tiled_matmul(a: Tiles, b: Tiles) -> list[list[Tensor]]:
    first = a[0][0]
    if is_native("tiled_matmul", first, None) and not is_recorded([*chain(*a, *b)]):
        return _core.tiled_matmul(a, b, matmul_options(first.dtype))  # Without flattening the grids, and back.
    tiles = matmul_tiles(Layout([len(row) for row in a], [len(row) for row in b]), *chain(*a, *b))
    return _in_rows(tiles, [len(b[0])] * len(a))


def tiled_matmul_out(a: Tiles, b: Tiles, out: Tiles) -> None:
    if not is_watched() and choice_for(a[0][0].device)["tiled_matmul"]:
        return _core.tiled_matmul_out(a, b, out, matmul_options(a[0][0].dtype))
    if not is_tracing():
        meta = [[[tile.to("meta") for tile in row] for row in grid] for grid in (a, b, out)]
        _core.tiled_matmul_out(meta[0], meta[1], meta[2], (False, "", 0))
        require_apart(_by_name(out=out), _by_name(a=a, b=b))
    for tile, result in zip(chain(*out), chain(*tiled_matmul(a, b)), strict=True):
        if tile.device != result.device:
            raise ValueError(f"a tile of out is on {tile.device}, but a[0][0] is on {result.device}")
        tile.copy_(result)


@operation(native_name="tiled_matmul", capturable=True)
def matmul_tiles(layout: Layout, *tiles: Tensor) -> tuple[Tensor, ...]:
    a, b = _grids(layout, tiles)
    return tuple(tiles[0].new_empty(row[0].shape[0], tile.shape[1]) for row in a for tile in b[0])


@matmul_tiles.native
def _(layout: Layout, *tiles: Tensor) -> tuple[Tensor, ...]:
    return tuple(chain(*_core.tiled_matmul(*_grids(layout, tiles), matmul_options(tiles[0].dtype))))


@matmul_tiles.pytorch
def _(layout: Layout, *tiles: Tensor) -> tuple[Tensor, ...]:
    a, b = _grids(layout, [widened(tile) for tile in tiles])

    def product(row: Sequence[Tensor], column: Sequence[Tensor]) -> Tensor:
        sums = tiles[0].new_zeros(row[0].shape[0], column[0].shape[1], dtype=sum_dtype(tiles[0].dtype))
        for left, right in zip(row, column, strict=True):
            sums.addmm_(left, right)
        return sums.to(tiles[0].dtype)

    return tuple(product(row, column) for row in a for column in zip(*b, strict=True))


@matmul_tiles.flops
def _(layout: Layout, *tiles: Tensor) -> int:
    a, b = _grids(layout, tiles)
    return 2 * sum(tile.numel() for tile in chain(*a)) * sum(tile.shape[1] for tile in b[0])


def _save(ctx: Any, arguments: Sequence[Any], _: object) -> None:
    layout, *tiles = arguments
    count, needs = sum(layout.a_lengths), ctx.needs_input_grad[1:]
    ctx.call = layout, (needs_a := any(needs[:count])), (needs_b := any(needs[count:]))
    ctx.save_for_backward(
        *(tile if (needs_b if index < count else needs_a) else None for index, tile in enumerate(tiles))
    )


def _differentiate(ctx: Any, *grads: Tensor) -> Sequence[Tensor | None]:
    layout, needs_a, needs_b = ctx.call
    a, b = _grids(layout, ctx.saved_tensors)
    grad = _in_rows(grads, [len(b[0])] * len(a))
    a_grad = chain(*tiled_matmul(grad, _transposed(b))) if needs_a else [None] * sum(layout.a_lengths)
    return None, *a_grad, *(chain(*tiled_matmul(_transposed(a), grad)) if needs_b else ())


matmul_tiles.derivative(_save, _differentiate)


def _grids(layout: Layout, tiles: Sequence[Tensor]) -> tuple[Tiles, Tiles]:
    rows = _in_rows(tiles, [*layout.a_lengths, *layout.b_lengths])
    return rows[: len(layout.a_lengths)], rows[len(layout.a_lengths) :]


def _in_rows(tiles: Sequence[Tensor], lengths: Sequence[int]) -> list[list[Tensor]]:
    rows, start = [], 0
    for length in lengths:
        rows.append(list(tiles[start : start + length]))
        start += length
    return rows


def _transposed(grid: Tiles) -> Tiles:
    return [[tile.t() for tile in column] for column in zip(*grid, strict=True)]


def _by_name(**grids: Tiles) -> dict[str, Tensor]:
    return {
        f"{name}[{i}][{j}]": tile
        for name, grid in grids.items()
        for i, row in enumerate(grid)
        for j, tile in enumerate(row)
    }
