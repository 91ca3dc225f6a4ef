"""Z-order and Hilbert codes. The fallbacks go a bit at a time, and src/core/generic/curves.h explains the method."""

import torch
from torch import Tensor

from tapconv import _core
from tapconv._backends.pytorch.cells import cells_of
from tapconv._ops.operation import operation
from tapconv._ops.schema import Axes

CURVES = dict(_core.Curve.__members__)


@operation(capturable=True)
def encode_sites(curve: str, coords: Tensor, grid: Axes, batch_size: int) -> Tensor:
    return coords.new_empty(coords.shape[0], dtype=torch.int64)


@encode_sites.native
def _(curve: str, coords: Tensor, grid: Axes, batch_size: int) -> Tensor:
    codes = encode_sites.shapes(curve, coords, grid, batch_size)
    _core.encode_sites(CURVES[curve], coords, grid, batch_size, codes)
    return codes


@encode_sites.pytorch
def _(curve: str, coords: Tensor, grid: Axes, batch_size: int) -> Tensor:
    codes, *positions = coords.long().unbind(1)
    digit = torch.zeros_like(codes)
    for bit in reversed(range(_bits(grid))):
        for axis in range(len(grid)):
            own = positions[axis] >> bit & 1
            digit = digit ^ own if curve == "hilbert" else own
            codes = codes * 2 + digit
            if curve == "hilbert":
                _turn(positions, axis, bit)
    return codes.masked_fill(cells_of(coords, grid, batch_size) < 0, -1)


@operation(capturable=True)
def decode_sites(curve: str, codes: Tensor, grid: Axes) -> Tensor:
    return codes.new_empty(codes.numel(), 1 + len(grid), dtype=torch.int32)


@decode_sites.native
def _(curve: str, codes: Tensor, grid: Axes) -> Tensor:
    coords = decode_sites.shapes(curve, codes, grid)
    _core.decode_sites(CURVES[curve], codes.contiguous(), coords, grid)
    return coords


@decode_sites.pytorch
def _(curve: str, codes: Tensor, grid: Axes) -> Tensor:
    width = len(grid) * _bits(grid)
    samples, digits = codes >> width, codes & (2**width - 1)
    if curve == "hilbert":
        digits = digits ^ digits >> 1
    positions = [torch.zeros_like(codes)] * len(grid)
    for bit in range(_bits(grid)):
        for axis in reversed(range(len(grid))):
            positions[axis] = positions[axis] | (digits & 1) << bit
            digits = digits >> 1
            if curve == "hilbert":
                _turn(positions, axis, bit)
    invalid = (samples < 0) | (samples >= 2**31)
    return torch.stack([samples, *positions], dim=1).masked_fill(invalid[:, None], -1).int()


def _bits(grid: Axes) -> int:
    return (max(grid) - 1).bit_length()


def _turn(positions: list[Tensor], axis: int, bit: int) -> None:
    """By one bit of an axis, either reflects the first axis below that bit, or exchanges the two."""
    below = 2**bit - 1
    reflects = positions[axis] >> bit & 1
    differing = ((positions[0] ^ positions[axis]) & below) * (1 - reflects)
    positions[0] = positions[0] ^ (differing + reflects * below)
    positions[axis] = positions[axis] ^ differing
