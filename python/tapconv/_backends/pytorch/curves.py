"""Z-order and Hilbert codes, a bit at a time for all rows at once. src/core/generic/curves.h explains the method."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tapconv import _core
from tapconv._backends.interface import Curve
from tapconv._backends.pytorch.cells import cells_of
from tapconv._backends.pytorch.checks import require_vector, without_rows


def encode_sites(curve: Curve, coords: Tensor, grid: Sequence[int], batch_size: int) -> Tensor:
    stand_in = without_rows(coords)
    _core.encode_sites(curve, stand_in, grid, batch_size, stand_in.new_empty(0, dtype=torch.int64))
    codes, *positions = coords.long().unbind(1)
    digit = torch.zeros_like(codes)
    for bit in reversed(range(_bits(grid))):
        for axis in range(len(grid)):
            own = positions[axis] >> bit & 1
            digit = digit ^ own if curve is Curve.hilbert else own
            codes = codes * 2 + digit
            if curve is Curve.hilbert:
                _turn(positions, axis, bit)
    return codes.masked_fill(cells_of(coords, grid, batch_size) < 0, -1)


def decode_sites(curve: Curve, codes: Tensor, grid: Sequence[int]) -> Tensor:
    stand_in = without_rows(codes.flatten())
    _core.decode_sites(curve, stand_in, stand_in.new_empty((0, 1 + len(grid)), dtype=torch.int32), grid)
    require_vector(codes, "codes", codes.numel())
    width = len(grid) * _bits(grid)
    samples, digits = codes >> width, codes & (2**width - 1)
    if curve is Curve.hilbert:
        digits = digits ^ digits >> 1
    positions = [torch.zeros_like(codes)] * len(grid)
    for bit in range(_bits(grid)):
        for axis in reversed(range(len(grid))):
            positions[axis] = positions[axis] | (digits & 1) << bit
            digits = digits >> 1
            if curve is Curve.hilbert:
                _turn(positions, axis, bit)
    invalid = (samples < 0) | (samples >= 2**31)
    return torch.stack([samples, *positions], dim=1).masked_fill(invalid[:, None], -1).int()


def _bits(grid: Sequence[int]) -> int:
    return (max(grid) - 1).bit_length()


def _turn(positions: list[Tensor], axis: int, bit: int) -> None:
    """By one bit of an axis, either reflects the first axis below that bit, or exchanges the two."""
    below = 2**bit - 1
    reflects = positions[axis] >> bit & 1
    differing = ((positions[0] ^ positions[axis]) & below) * (1 - reflects)
    positions[0] = positions[0] ^ (differing + reflects * below)
    positions[axis] = positions[axis] ^ differing
