"""The product of matrices that are given as grids of tiles."""

from itertools import chain

import torch
from torch import Tensor

from tapconv._arguments import autocast, may_autocast
from tapconv._ops import tiled_matmul as products
from tapconv._ops.operation import is_recorded
from tapconv._ops.tiled_matmul import Tiles
from tapconv._tracing import is_tracing

_LISTS = list, tuple


def tiled_matmul(a: Tiles, b: Tiles, out: Tiles | None = None) -> list[list[Tensor]]:
    """Computes `c[i][j] = sum(a[i][k] @ b[k][j] for k in ...)` without joining the tiles, in one launch on a GPU.

    Args:
        a: Rows of matrices in float16, bfloat16, float32 or float64. The tiles of a row have one height, and those of
            a column one width. Each may have its own strides and alignment.
        b: Likewise, with a row for each column of `a`.
        out: Tiles to write into, with any strides. They must not overlap each other or the operands. As with
            `torch.matmul`, this form has no gradients and ignores autocast.

    Returns:
        The tiles of `out`, or else new contiguous ones that share no memory.
    """
    _require_grid(a, "a")
    _require_grid(b, "b")
    if out is None:
        if may_autocast(a[0][0]):
            a, b = ([[autocast(tile) for tile in row] for row in grid] for grid in (a, b))
        return products.tiled_matmul(a, b)

    _require_grid(out, "out")
    if is_recorded([*chain(*a, *b, *out)]):
        raise ValueError("tiled_matmul has no gradients with out=, but a tile requires one")
    products.tiled_matmul_out(a, b, out)
    for tile in () if is_tracing() else chain(*out):
        if not tile.is_inference():  # Autograd must notice if it had saved the old values.
            torch.autograd.graph.increment_version(tile)
    return [list(row) for row in out]


def _require_grid(grid: Tiles, name: str) -> None:
    if not isinstance(grid, _LISTS):
        raise TypeError(f"{name} must be a list of lists of tensors, not {type(grid).__name__}")
    for row in grid:
        if not isinstance(row, _LISTS):
            raise TypeError(f"each row of {name} must be a list of tensors, not {type(row).__name__}")
        for tile in row:
            if not isinstance(tile, Tensor):
                raise TypeError(f"each tile of {name} must be a tensor, not {type(tile).__name__}")
    if not grid or not grid[0]:
        raise ValueError(f"{name} must have at least one tile")
