"""Checking and creating sites, and maps as lists of pairs of rows."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from tapconv import _core
from tapconv._backends.interface import Geometry
from tapconv._backends.pytorch.cells import Directory, cells_of, coords_of, indices_of, sample_limit
from tapconv._backends.pytorch.checks import without_rows
from tapconv._backends.pytorch.reach import most_reads, reads_of, reverse


@dataclasses.dataclass(frozen=True, eq=False)
class Map:
    input_rows: int
    output_rows: int
    taps: list[tuple[Tensor, Tensor]]  # In row-major order: the output rows that have the tap, and the rows they read.
    stand_in: _core.Map  # For checks: the library's map of the same kernel, without rows.
    transposed: Callable[[], "Map"]


def check_sites(coords: Tensor, grid: Sequence[int], batch_size: int | None) -> int:
    _core.check_sites(without_rows(coords), grid, batch_size)
    if coords.shape[0] == 0:
        return 0
    if (cells_of(coords, grid, batch_size) < 0).any():
        _core.check_sites(coords.cpu().contiguous(), grid, batch_size)  # It names the row and the axis.
    return int(coords[:, 0].max()) + 1


def reached_sites(
    coords: Tensor, grid: Sequence[int], geometry: Geometry, batch_size: int | None
) -> tuple[Tensor, list[int]]:
    _, output_grid = _core.reached_sites(without_rows(coords), grid, geometry, batch_size)
    samples = sample_limit(grid, output_grid) if batch_size is None else batch_size
    most = min(samples * math.prod(output_grid), coords.shape[0] * most_reads(reverse(geometry)))
    if most > _core.MAX_ROWS:
        raise ValueError(f"the layer could create {most} sites, but the limit is {_core.MAX_ROWS}")
    rows = indices_of(cells_of(coords, grid, samples) >= 0)
    reached = [_distinct(reads.cells) for reads in reads_of(coords, rows, output_grid, reverse(geometry))]
    return coords_of(_distinct(torch.cat(reached)), output_grid), output_grid


def submanifold_map(
    coords: Tensor, grid: Sequence[int], kernel: tuple[int, ...], dilation: tuple[int, ...], channelwise: bool, /
) -> Map:
    _core.submanifold_map(without_rows(coords), grid, kernel, dilation, channelwise)
    padding = tuple(size // 2 * step for size, step in zip(kernel, dilation, strict=True))
    map = conv_map(coords, grid, coords, grid, Geometry(kernel, (1,) * len(grid), padding, dilation), True, channelwise)
    every_row = torch.arange(map.output_rows, device=coords.device)
    map.taps[len(map.taps) // 2] = every_row, every_row
    return map


def conv_map(
    input_coords: Tensor,
    input_grid: Sequence[int],
    output_coords: Tensor,
    output_grid: Sequence[int],
    geometry: Geometry,
    reversible: bool,
    channelwise: bool,
    /,
) -> Map:
    """The last two arguments make no difference: pairs can be read in both directions, by every operation."""
    if output_coords.device != input_coords.device:
        raise ValueError(
            f"the output sites are on {output_coords.device}, but the input sites are on {input_coords.device}"
        )
    stand_in = _core.conv_map(
        without_rows(input_coords), input_grid, without_rows(output_coords), output_grid, geometry, True, False
    )
    parts = _list_pairs(input_coords, input_grid, output_coords, output_grid, geometry)
    tap_of_pair, rows, sources = map(torch.cat, zip(*parts, strict=True))
    tap_of_pair, order = tap_of_pair.sort(stable=True)
    every_tap = torch.arange(math.prod(geometry.kernel) + 1, device=order.device)
    counts = torch.searchsorted(tap_of_pair, every_tap).diff().tolist()
    taps = list(zip(rows[order].split(counts), sources[order].split(counts), strict=True))

    # Not these pairs turned round: where sites repeat, each direction finds the lowest row on its own input side.
    opposite = reverse(geometry)
    transposed = functools.cache(
        lambda: conv_map(output_coords, output_grid, input_coords, input_grid, opposite, reversible, channelwise)
    )
    return Map(input_coords.shape[0], output_coords.shape[0], taps, stand_in, transposed)


def count_pairs(map: Map, /) -> int:
    return sum(rows.shape[0] for rows, _ in map.taps)


def _list_pairs(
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
    if output_coords.shape[0] * most_reads(geometry) <= input_coords.shape[0] * most_reads(reverse(geometry)):
        for rows, taps, cells in reads_of(output_coords, indices_of(output_cells >= 0), input_grid, geometry):
            found, sources = inputs.find_lowest(cells)
            yield taps[found], rows[found], sources
    else:
        outputs = Directory(output_cells)
        for sources, taps, cells in reads_of(input_coords, inputs.lowest_rows(), output_grid, reverse(geometry)):
            found, rows = outputs.find_all(cells)
            yield taps[found], rows, sources[found]


def _distinct(cells: Tensor) -> Tensor:
    """In rising order."""
    cells = cells.sort().values
    return torch.cat([cells[:1], cells[1:][cells[1:] != cells[:-1]]])
