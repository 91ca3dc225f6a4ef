"""Maps as lists of pairs of rows."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tapconv import _core
from tapconv._backends.pytorch.cells import Directory, cells_of, indices_of, sample_limit
from tapconv._backends.pytorch.reach import most_reads, reads_of
from tapconv._grid import Geometry


@dataclasses.dataclass(eq=False, repr=False)
class PairMap:
    """It can be read in both directions, by every operation."""

    input_rows: int
    output_rows: int
    taps: list[tuple[Tensor, Tensor]]  # In row-major order: the output rows that have the tap, and the rows they read.
    meta: _core.Map  # The same map on the meta device, with which the library checks calls.


def pair_map(
    meta: _core.Map,
    input_coords: Tensor,
    input_grid: Sequence[int],
    output_coords: Tensor,
    output_grid: Sequence[int],
    geometry: Geometry,
) -> PairMap:
    parts = _search(input_coords, input_grid, output_coords, output_grid, geometry)
    tap_of_pair, rows, sources = map(torch.cat, zip(*parts, strict=True))
    tap_of_pair, order = tap_of_pair.sort(stable=True)
    every_tap = torch.arange(math.prod(geometry.kernel) + 1, device=order.device)
    counts = torch.searchsorted(tap_of_pair, every_tap).diff().tolist()
    taps = list(zip(rows[order].split(counts), sources[order].split(counts), strict=True))
    return PairMap(meta.input_rows, meta.output_rows, taps, meta)


def _search(
    input_coords: Tensor,
    input_grid: Sequence[int],
    output_coords: Tensor,
    output_grid: Sequence[int],
    geometry: Geometry,
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Taps, output rows and input rows, in parts. The search starts from the side that has fewer cells to try."""
    samples = sample_limit(input_grid, output_grid)
    input_cells, output_cells = (
        cells_of(input_coords, input_grid, samples),
        cells_of(output_coords, output_grid, samples),
    )
    inputs = Directory(input_cells)
    if output_coords.shape[0] * most_reads(geometry) <= input_coords.shape[0] * most_reads(geometry.reversed()):
        for rows, taps, cells in reads_of(output_coords, indices_of(output_cells >= 0), input_grid, geometry):
            found, sources = inputs.find_lowest(cells)
            yield taps[found], rows[found], sources
    else:
        outputs = Directory(output_cells)
        for sources, taps, cells in reads_of(input_coords, inputs.lowest_rows(), output_grid, geometry.reversed()):
            found, rows = outputs.find_all(cells)
            yield taps[found], rows, sources[found]
