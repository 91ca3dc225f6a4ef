"""The sites that a strided or transposed layer creates."""

import math

import torch
from torch import Tensor

from tapconv import _core, _grid
from tapconv._backends.pytorch.cells import cells_of, coords_of, indices_of, sample_limit
from tapconv._backends.pytorch.reach import most_reads, reads_of
from tapconv._grid import Geometry
from tapconv._ops.operation import created_rows, operation
from tapconv._ops.schema import Axes


@operation(creates_sites=True)
def reached_sites(coords: Tensor, grid: Axes, geometry: Geometry, batch_size: int | None) -> Tensor:
    def most() -> int:
        reads: int = coords.shape[0] * most_reads(geometry.reversed())
        return reads if batch_size is None else min(reads, batch_size * math.prod(_output_grid(grid, geometry)))

    return coords.new_empty(created_rows(coords, most), coords.shape[1])


@reached_sites.native
def _(coords: Tensor, grid: Axes, geometry: Geometry, batch_size: int | None) -> Tensor:
    return _core.reached_sites(coords, grid, geometry, batch_size)[0]


@reached_sites.pytorch
def _(coords: Tensor, grid: Axes, geometry: Geometry, batch_size: int | None) -> Tensor:
    output_grid = _output_grid(grid, geometry)
    samples = sample_limit(grid, output_grid) if batch_size is None else batch_size
    rows = indices_of(cells_of(coords, grid, samples) >= 0)
    reached = [_distinct(reads.cells) for reads in reads_of(coords, rows, output_grid, geometry.reversed())]
    return coords_of(_distinct(torch.cat(reached)), output_grid)


def _output_grid(grid: Axes, geometry: Geometry) -> Axes:
    return _grid.reached(_grid.from_zero(grid), geometry).shape


def _distinct(cells: Tensor) -> Tensor:
    """In rising order."""
    cells = cells.sort().values
    return torch.cat([cells[:1], cells[1:][cells[1:] != cells[:-1]]])
