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
        cells, position = divide(cells, extent)
        columns.append(position)
    return torch.stack([cells, *reversed(columns)], dim=1).int()


def divide(values: Tensor, divisor: int) -> tuple[Tensor, Tensor]:
    """The exact `divmod` of int64 values of up to 62 bits. Use it in place of `//` and `%` on every integer tensor.

    Before PyTorch 2.8, MPS computes both of those in float32. Each round here gains over 20 bits of the quotient, which
    leaves it off by at most one.
    """
    if divisor == 1:
        return values, torch.zeros_like(values)
    quotients = values // divisor
    for _ in range(2):
        quotients += (values - quotients * divisor) // divisor
    remainders = values - quotients * divisor
    errors = (remainders >= divisor).long() - (remainders < 0).long()
    return quotients + errors, remainders - errors * divisor


def whole(values: Tensor) -> Tensor:
    """Rounds down to int64. What no grid can hold, NaN included, becomes negative."""
    if values.is_floating_point():
        values = values.masked_fill(~((values >= 0) & (values < 2.0**31)), -1)
    return values.long()


def indices_of(mask: Tensor) -> Tensor:
    return mask.nonzero().squeeze(1)


class Directory:
    """Finds the rows in a cell, by a binary search among cells that were sorted stably."""

    def __init__(self, cells: Tensor) -> None:
        # The cell that is added ends every search, and is never asked for.
        self._cells, self._rows = torch.cat([cells, cells.new_full((1,), _MAX_CELLS)]).sort(stable=True)

    def find(self, cells: Tensor) -> Tensor:
        """The lowest row in each cell as int64, or -1."""
        places = torch.searchsorted(self._cells, cells.contiguous())
        return self._rows[places].masked_fill((self._cells[places] != cells) | (cells < 0), -1)

    def find_lowest(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """The indices of the `cells` that have a row, in rising order, and the lowest row of each."""
        rows = self.find(cells)
        found = indices_of(rows >= 0)
        return found, rows[found]

    def find_all(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """As `find_lowest`, but with a cell's index once for each of its rows."""
        starts, ends = (torch.searchsorted(self._cells, cells, right=right) for right in (False, True))
        counts = (ends - starts).masked_fill(cells < 0, 0)
        found = torch.repeat_interleave(counts.int()).long()
        places = (ends - counts.cumsum(0))[found] + torch.arange(found.shape[0], device=cells.device)
        return found, self._rows[places]

    def lowest_rows(self) -> Tensor:
        """The lowest row of every cell that has any, in the order of the cells."""
        cells = self._cells[:-1]
        earlier = torch.cat([cells.new_full((1,), -1), cells])[:-1]
        return self._rows[indices_of(cells != earlier)]
