"""Products of matrices that are given as grids of tiles. As in xformers, bad operands raise `AssertionError`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tapconv import functional

_Tiles = Sequence[Sequence[Tensor]]


def tiled_matmul(a: _Tiles, b: _Tiles) -> list[list[Tensor]]:
    return _multiply(a, b, None)


def tiled_matmul_out(a: _Tiles, b: _Tiles, out: _Tiles) -> None:
    with torch.no_grad():
        _multiply(a, b, out)


def _multiply(a: _Tiles, b: _Tiles, out: _Tiles | None) -> list[list[Tensor]]:
    try:
        return functional.tiled_matmul(a, b, out)
    except ValueError as error:
        raise AssertionError(str(error)) from None
