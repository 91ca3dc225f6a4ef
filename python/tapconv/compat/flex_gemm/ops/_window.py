"""The cells that a kernel joins, whether it was given as a box or as offsets."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tapconv._arguments import per_axis
from tapconv._grid import Geometry
from tapconv._sites import Sites
from tapconv.compat._strided import cropped
from tapconv.functional._offsets import Offsets, checked_offsets

PerAxis = int | Sequence[int] | None


class Window(NamedTuple):
    """A tap reads `fine = coarse * stride + offset`."""

    stride: tuple[int, ...]
    geometry: Geometry | None = None  # That of a box, with which the kernels need no table.
    listed: Offsets = ()

    @staticmethod
    def of_box(
        kernel_size: Sequence[int], stride: PerAxis, dilation: PerAxis, padding: PerAxis, offset: PerAxis
    ) -> "Window":
        """`offset` moves the kernel from its centre, which on an even axis is the lower one."""
        axes = len(kernel_size)
        kernel = per_axis(kernel_size, axes, "kernel_size")
        stride = per_axis(1 if stride is None else stride, axes, "stride")
        dilation = per_axis(1 if dilation is None else dilation, axes, "dilation")
        pads = tuple((k - 1) // 2 * d - o for k, d, o in zip(kernel, dilation, _signed(offset, axes), strict=True))
        if padding is not None:
            implied, pads = pads, per_axis(padding, axes, "padding", allow_zero=True)
            if offset is not None and pads != implied:
                raise ValueError(f"the offset {offset} means the padding {implied}, not {pads}")
        return Window(stride, Geometry(kernel, stride, pads, dilation))

    @staticmethod
    def of_offsets(kernel_delta: Tensor, stride: PerAxis, offset: PerAxis) -> "Window":
        deltas = checked_offsets(kernel_delta)
        axes = len(deltas[0])
        moved = tuple(tuple(a + b for a, b in zip(delta, _signed(offset, axes), strict=True)) for delta in deltas)
        return Window(per_axis(1 if stride is None else stride, axes, "stride"), None, moved)

    @property
    def offsets(self) -> Offsets:
        if self.geometry is None:
            return self.listed
        kernel, _, padding, dilation, _ = self.geometry
        return tuple(
            itertools.product(*(range(-p, k * d - p, d) for k, p, d in zip(kernel, padding, dilation, strict=True)))
        )

    def output_grid(self, grid: Sequence[int], transposed: bool) -> list[int]:
        if self.geometry is None:
            return [n * step if transposed else n // step for n, step in zip(grid, self.stride, strict=True)]
        kernel, stride, padding, dilation, _ = self.geometry
        overhangs = [(k - 1) * d + 1 - 2 * p for k, p, d in zip(kernel, padding, dilation, strict=True)]
        axes = zip(grid, stride, overhangs, strict=True)
        return [(n - 1) * step + over if transposed else (n - over) // step + 1 for n, step, over in axes]

    def reached(self, sites: Sites, grid: Sequence[int], transposed: bool) -> Sites:
        """Those of the grid's cells that open sites reach, in lexicographic order."""
        if self.geometry is not None and min(self.geometry.padding) >= 0:
            found = sites._reached(self.geometry._replace(transposed=transposed))
        else:
            coords = sites._shifted_coords(sites.origin).long()[:, None]
            offsets, steps = coords.new_tensor([(0, *o) for o in self.offsets]), coords.new_tensor([1, *self.stride])
            cells = coords * steps + offsets if transposed else coords - offsets
            cells = cells.flatten(0, 1) if transposed else cells[(cells % steps == 0).all(2)] // steps
            found = Sites(cells.unique(dim=0))
        return cropped(found, [0] * len(grid), [extent - 1 for extent in grid])


def _signed(offset: PerAxis, axes: int) -> tuple[int, ...]:
    values = (offset or 0,) * axes if offset is None or isinstance(offset, int) else tuple(map(int, offset))
    if len(values) != axes:
        raise ValueError(f"offset must be one integer or {axes}, not {offset}")
    return values
