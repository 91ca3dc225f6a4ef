"""Sites and geometry as the structs of geometry.h."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tapconv._grid import Geometry

_AXES = 4


class Sites(NamedTuple):
    coords: Tensor  # Contiguous int32.
    grid: Sequence[int]
    samples: int  # A row with a higher sample index lies outside the grid.

    @property
    def rows(self) -> int:
        return self.coords.shape[0]

    @property
    def struct(self) -> list[int]:
        return [self.rows, len(self.grid), self.samples - 1, *_on_all_axes(self.grid, 1)]


def stencil_struct(geometry: Geometry) -> list[int]:
    kernel, stride, padding, dilation, transposed = geometry
    axes = _on_all_axes(kernel, 1) + _on_all_axes(stride, 1) + _on_all_axes(padding, 0) + _on_all_axes(dilation, 1)
    return [math.prod(kernel), int(transposed), *axes]


def _on_all_axes(values: Sequence[int], missing: int) -> list[int]:
    return [*values, *[missing] * (_AXES - len(values))]
