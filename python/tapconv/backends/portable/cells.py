"""Cells: the sites of all samples numbered in lexicographic order, as int64. A site outside its grid has -1."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_MAX_CELLS = 2**62
_MAX_SAMPLES = 2**31


def sample_limit(*grids: Sequence[int]) -> int:
    """How many samples have cells in all these grids."""
    return min(_MAX_SAMPLES, *(_MAX_CELLS // math.prod(grid) for grid in grids))


def cells_at(columns: Sequence[Tensor], grid: Sequence[int], samples: int | None = None) -> Tensor:
    """`columns` are int64 and broadcast together: the sample's index, then the position."""
    cells, *positions = columns
    inside = (cells >= 0) & (cells < (sample_limit(grid) if samples is None else samples))
    for position, extent in zip(positions, grid, strict=True):
        inside = inside & (position >= 0) & (position < extent)
        cells = cells * extent + position
    return cells.masked_fill(~inside, -1)


def cells_of(coords: Tensor, grid: Sequence[int], samples: int | None = None) -> Tensor:
    return cells_at(coords.long().unbind(1), grid, samples)


def coords_of(cells: Tensor, grid: Sequence[int]) -> Tensor:
    columns = []
    for extent in reversed(grid):
        columns.append(cells % extent)
        cells = cells // extent
    return torch.stack([cells, *reversed(columns)], dim=1).int()


def indices_of(mask: Tensor) -> Tensor:
    return mask.nonzero().squeeze(1)


class Directory:
    """Finds the lowest row in a cell, by a search from the left among cells that were sorted stably."""

    def __init__(self, cells: Tensor) -> None:
        # The cell that is added ends every search, and is never asked for.
        self._cells, self._rows = torch.cat([cells, cells.new_full((1,), _MAX_CELLS)]).sort(stable=True)

    def find(self, cells: Tensor) -> Tensor:
        """int64 rows, or -1."""
        places = torch.searchsorted(self._cells, cells.contiguous())
        return self._rows[places].masked_fill((self._cells[places] != cells) | (cells < 0), -1)
