"""The arithmetic of grids, on the host and without tensors.

Kernels know only given grids, whose cells count from zero. An open grid is therefore a box that holds its sites, and
the kernels read coordinates that count from the box's origin. A layer between two boxes is an ordinary layer whose
padding takes up the distance between their origins.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tapconv._tracing import is_tracing, memoized

_INT32_END = 2**31
_MAX_DISTANCE = 2**30  # A coordinate within a box, moved this far, still fits int32.


class Geometry(NamedTuple):
    """How a kernel joins two grids: `input = output * stride - padding + tap * dilation` on each axis.

    When `transposed`, input and output trade places in that rule.
    """

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool = False

    def reversed(self) -> "Geometry":
        """The same pairs of cells, seen from the inputs."""
        return Geometry(self.kernel, self.stride, self.padding, self.dilation, not self.transposed)


class Grid(NamedTuple):
    """A box of cells. An open one has no far edge, and a near edge only on the axes that are `anchored` at zero."""

    shape: tuple[int, ...]
    origin: tuple[int, ...]
    anchored: tuple[bool, ...]
    is_open: bool


class Pairing(NamedTuple):
    """A layer between two grids, as the kernels take it."""

    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    geometry: Geometry
    # Anything to add to the coordinates of the coarse side: the input of a transposed layer, and else the output.
    coarse_shift: tuple[int, ...] = ()


def from_zero(shape: Sequence[int], is_open: bool = False) -> Grid:
    return Grid(tuple(shape), (0,) * len(shape), (True,) * len(shape), is_open)


def around(least: Sequence[int], greatest: Sequence[int], anchored: Sequence[bool] | None = None) -> Grid:
    """The open grid whose box has these two corner cells."""
    if not is_tracing() and (min(least) < -_INT32_END or max(greatest) >= _INT32_END):
        raise ValueError(f"positions from {tuple(least)} to {tuple(greatest)} are beyond the limit of 32 bits")
    shape = tuple(last - first + 1 for first, last in zip(least, greatest, strict=True))
    return Grid(shape, tuple(least), tuple(anchored or (False,) * len(shape)), True)


def hull(grids: Sequence[Grid]) -> Grid:
    """The least open grid that holds all of these."""
    axes = range(len(grids[0].shape))
    return around(
        [min([grid.origin[axis] for grid in grids]) for axis in axes],
        [max([grid.origin[axis] + grid.shape[axis] for grid in grids]) - 1 for axis in axes],
        [all(grid.anchored[axis] for grid in grids) for axis in axes],
    )


@memoized
def reached(grid: Grid, geometry: Geometry) -> Grid:
    """The grid of the sites that a layer creates. A given one follows PyTorch's rule."""
    if not grid.is_open:
        return from_zero(
            [_output_extent(*axis, geometry.transposed) for axis in zip(grid.shape, *geometry[:4], strict=True)]
        )
    least, greatest, anchored = [], [], []
    for axis, (kernel, stride, padding, dilation) in enumerate(zip(*geometry[:4], strict=True)):
        first, last = grid.origin[axis], grid.origin[axis] + grid.shape[axis] - 1
        reach = (kernel - 1) * dilation
        if geometry.transposed:
            low, high = first * stride - padding, last * stride - padding + reach
            edge_loses_input = padding > reach
        else:
            # A kernel narrower than the stride counts as wide as it, so that the box has a cell and no shift is needed.
            low, high = (first + padding + stride - max(reach + 1, stride)) // stride, (last + padding) // stride
            # Each of these taps is the first to read its class of inputs modulo the stride. An input is lost if its
            # first tap reads it for an output below zero, as the later ones then do too.
            first_taps = min(kernel, stride // math.gcd(stride, dilation))
            edge_loses_input = (first_taps - 1) * dilation - stride >= padding
        anchored.append(grid.anchored[axis] and not edge_loses_input)
        least.append(0 if anchored[axis] else low)
        greatest.append(high)
    return around(least, greatest, anchored)


def _output_extent(extent: int, kernel: int, stride: int, padding: int, dilation: int, transposed: bool) -> int:
    overhang = (kernel - 1) * dilation + 1 - 2 * padding
    return (extent - 1) * stride + overhang if transposed else (extent - overhang) // stride + 1


@memoized
def pair(input: Grid, output: Grid, geometry: Geometry) -> Pairing:
    """Where either grid is open, both are extended until they obey the kernels' rule for given grids."""
    if not (input.is_open or output.is_open):
        return Pairing(input.shape, output.shape, geometry)
    require_same_axes(input, output)
    fine, coarse = (output, input) if geometry.transposed else (input, output)
    fine_shape, coarse_shape, paddings, shifts = [], [], [], []
    for axis, (kernel, stride, padding, dilation) in enumerate(zip(*geometry[:4], strict=True)):
        padding += fine.origin[axis] - coarse.origin[axis] * stride
        shift = -(padding // stride) if padding < 0 else 0  # The kernels take no negative padding.
        padding += shift * stride
        overhang = (kernel - 1) * dilation + 1 - 2 * padding
        extent = max(coarse.shape[axis] + shift, (fine.shape[axis] - overhang + stride - 1) // stride + 1)
        fine_shape.append((extent - 1) * stride + overhang)
        coarse_shape.append(extent)
        paddings.append(padding)
        shifts.append(shift)
    shapes = (coarse_shape, fine_shape) if geometry.transposed else (fine_shape, coarse_shape)
    padded = Geometry(geometry.kernel, geometry.stride, tuple(paddings), geometry.dilation, geometry.transposed)
    return Pairing(tuple(shapes[0]), tuple(shapes[1]), padded, _checked_shift(shifts) or ())


def shift_onto(grid: Grid, other: Grid, scale: Sequence[int] | None = None) -> tuple[int, ...] | None:
    """What makes coordinates in `grid` count from the first cell of `other`, whose cells are `scale` times as large."""
    if not (grid.is_open or other.is_open):
        return None
    scale = scale or (1,) * len(grid.shape)
    return _checked_shift([own - its * n for own, its, n in zip(grid.origin, other.origin, scale, strict=True)])


def require_same_axes(first: Grid, second: Grid) -> None:
    if len(first.shape) != len(second.shape):
        raise ValueError(f"the grids {first.shape} and {second.shape} must have the same number of axes")


def _checked_shift(shift: Sequence[int]) -> tuple[int, ...] | None:
    if all(cells == 0 for cells in shift):
        return None
    if not is_tracing() and max(map(abs, shift)) > _MAX_DISTANCE:
        raise ValueError(f"the two sets of sites are {tuple(shift)} cells apart, but the limit is {_MAX_DISTANCE}")
    return tuple(shift)
