"""The cells that sites read under a geometry, without visiting the taps that a stride rules out."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tapconv._backends.pytorch.cells import cells_at, divide, indices_of
from tapconv._grid import Geometry

# How many reads are worked on at once. That bounds the memory, whatever the kernel.
_READS = 2**22


class Reads(NamedTuple):
    """One entry for each tap of a row that lands in the input's grid. The rows of any one tap rise."""

    rows: Tensor
    taps: Tensor
    cells: Tensor


def most_reads(geometry: Geometry) -> int:
    """How many cells one output site can read."""
    return math.prod(len(_tap_steps(geometry, axis)) for axis in range(len(geometry.kernel)))


def reads_of(coords: Tensor, rows: Tensor, grid: Sequence[int], geometry: Geometry) -> Iterator[Reads]:
    """What these `rows` of the output sites read in the input's `grid`, for some of them at a time."""
    for some in rows.split(max(1, _READS // most_reads(geometry))):
        samples, *positions = coords[some].long().unbind(1)
        columns, taps = [samples], samples.new_zeros(())
        for axis, position in enumerate(positions):
            # Each axis of the kernel gets a dimension of its own, and the rows come last.
            own_taps, sources = (
                values[(slice(None), *[None] * (len(grid) - 1 - axis))] for values in _along(geometry, axis, position)
            )
            taps = taps * geometry.kernel[axis] + own_taps
            columns.append(sources)
        cells = cells_at(columns, grid)
        inside = indices_of(cells.flatten() >= 0)
        yield Reads(*(values.expand_as(cells).flatten()[inside] for values in (some, taps, cells)))


def _tap_steps(geometry: Geometry, axis: int) -> range:
    """How far the taps that one site can use lie from its first. A transposed stride leaves only every n-th tap."""
    stride = geometry.stride[axis]
    period = stride // math.gcd(stride, geometry.dilation[axis]) if geometry.transposed else 1
    return range(0, geometry.kernel[axis], period)


def _along(geometry: Geometry, axis: int, positions: Tensor) -> tuple[Tensor, Tensor]:
    """On one axis, both broadcasting to `[steps, rows]`: the taps, and the positions that they read or -1."""
    stride, padding, dilation = geometry.stride[axis], geometry.padding[axis], geometry.dilation[axis]
    steps = _tap_steps(geometry, axis)
    counter = torch.arange(len(steps), device=positions.device)[:, None]
    if not geometry.transposed:
        return counter, positions * stride - padding + counter * dilation

    # The first tap solves `tap * dilation = position + padding` modulo the stride, if any tap does.
    padded, unit = positions + padding, stride // steps.step
    _, first_tap = divide(divide(padded, unit)[0] * pow(dilation // unit, -1, steps.step), steps.step)
    first_source, misfit = divide(padded - first_tap * dilation, stride)
    taps = first_tap + counter * steps.step
    sources = first_source - counter * (dilation // unit)
    return taps, sources.masked_fill((taps >= geometry.kernel[axis]) | (misfit != 0), -1)
