"""Checking and creating sites, and maps as lists of pairs of rows."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from tapconv import _core
from tapconv.backends.interface import Geometry
from tapconv.backends.portable.cells import Directory, cells_at, cells_of, coords_of, sample_limit
from tapconv.backends.portable.checks import without_rows

# How many (tap, row) entries are worked on at once. That bounds the memory, whatever the kernel.
_ENTRIES = 2**22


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
    coords = coords[cells_of(coords, grid, batch_size) >= 0]
    reversed_geometry = geometry._replace(transposed=not geometry.transposed)
    reached = [_distinct(cells[cells >= 0]) for cells in _cells_read(coords, output_grid, reversed_geometry)]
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
    directory = Directory(cells_of(input_coords, input_grid, sample_limit(input_grid, output_grid)))
    taps: list[tuple[Tensor, Tensor]] = []
    for cells in _cells_read(output_coords, input_grid, geometry):
        sources = directory.find(cells)
        found = sources >= 0
        tap, rows = found.nonzero().unbind(1)
        counts = found.sum(1).tolist()
        taps += zip(rows.contiguous().split(counts), sources[tap, rows].split(counts), strict=True)

    # Not these pairs turned round: where sites repeat, each direction finds the lowest row on its own input side.
    opposite = geometry._replace(transposed=not geometry.transposed)
    transposed = functools.cache(
        lambda: conv_map(output_coords, output_grid, input_coords, input_grid, opposite, reversible, channelwise)
    )
    return Map(input_coords.shape[0], output_coords.shape[0], taps, stand_in, transposed)


def count_pairs(map: Map, /) -> int:
    return sum(rows.shape[0] for rows, _ in map.taps)


def _cells_read(coords: Tensor, grid: Sequence[int], geometry: Geometry) -> Iterator[Tensor]:
    """`[taps, rows]`, for some taps at a time: the cell in the input's `grid` that each output site reads, or -1."""
    samples, *positions = coords.long().unbind(1)
    taps = torch.tensor(list(itertools.product(*map(range, geometry.kernel))), device=coords.device)
    for some in taps.split(max(1, _ENTRIES // max(1, coords.shape[0]))):
        columns = [samples]
        for axis, position in enumerate(positions):
            stride = geometry.stride[axis]
            shift = some[:, axis, None] * geometry.dilation[axis] - geometry.padding[axis]
            if geometry.transposed:
                scaled = position - shift
                columns.append((scaled // stride).masked_fill(scaled % stride != 0, -1))
            else:
                columns.append(position * stride + shift)
        yield cells_at(columns, grid)


def _distinct(cells: Tensor) -> Tensor:
    """In rising order."""
    cells = cells.sort().values
    return torch.cat([cells[:1], cells[1:][cells[1:] != cells[:-1]]])
