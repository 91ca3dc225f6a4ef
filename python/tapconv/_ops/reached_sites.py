"""The sites that a strided or transposed layer creates."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tapconv import _core, _grid
from tapconv._backends.choice import choice_for
from tapconv._backends.metal import operations as metal
from tapconv._backends.pytorch.cells import cells_of, coords_of, indices_of, sample_limit
from tapconv._backends.pytorch.reach import most_reads, reads_of
from tapconv._grid import Geometry
from tapconv._ops.cache import cache_of, unchanged
from tapconv._ops.maps import submanifold_map
from tapconv._ops.operation import created_rows, operation
from tapconv._ops.schema import Axes
from tapconv._ops.sites import own_sites
from tapconv._tracing import is_compiling_model, is_watched

_Levels = Sequence[tuple[tuple[int, ...], Geometry]]
_Work = Callable[[], None]


@operation(creates_sites=True)
def reached_sites(coords: Tensor, grid: Axes, geometry: Geometry, batch_size: int | None) -> Tensor:
    def most() -> int:
        reads: int = coords.shape[0] * most_reads(geometry.reversed())
        return reads if batch_size is None else min(reads, batch_size * math.prod(_output_grid(grid, geometry)))

    # Two layers of one geometry share their sites in a compiled model, as they do without it.
    earlier = cache_of(coords).entries if is_compiling_model() else {}
    if (key := repr((grid, geometry))) not in earlier:
        earlier[key] = {0: coords.new_empty(created_rows(coords, most), coords.shape[1])}
    return earlier[key][0]  # type: ignore[no-any-return]


@reached_sites.native
def _(coords: Tensor, grid: Axes, geometry: Geometry, batch_size: int | None) -> Tensor:
    return _core.reached_levels(coords, [(grid, geometry)], batch_size, False)[0]


@reached_sites.pytorch
def _(coords: Tensor, grid: Axes, geometry: Geometry, batch_size: int | None) -> Tensor:
    output_grid = _output_grid(grid, geometry)
    samples = sample_limit(grid, output_grid) if batch_size is None else batch_size
    rows = indices_of(cells_of(coords, grid, samples) >= 0)
    reached = [_distinct(reads.cells) for reads in reads_of(coords, rows, output_grid, geometry.reversed())]
    return coords_of(_distinct(torch.cat(reached)), output_grid)


@reached_sites.metal
def _(coords: Tensor, grid: Axes, geometry: Geometry, batch_size: int | None) -> Tensor | None:
    return metal.reached_sites(coords, grid, _output_grid(grid, geometry), geometry, batch_size)


def reached_levels(
    coords: Tensor, levels: _Levels, batch_size: int | None, check: bool = False, meanwhile: _Work | None = None
) -> list[Tensor]:
    """The sites of a chain of layers, each given as its input's grid and its geometry, with one wait for the GPU.

    With `check`, that wait also serves to refuse `coords` outside their grid. Each level is kept with the one before.
    If there is a wait, `meanwhile` is called before it.
    """
    found: list[Tensor] = []
    for level in levels:
        cache = cache_of(unchanged(coords))
        kept = cache.find(cache.entries, level)
        # A change to an earlier result's coordinates is that result's affair alone.
        if kept is None or cache_of(kept).is_changed():
            break
        found.append(coords := kept)
    else:
        return found
    if cache.is_capturing():
        raise RuntimeError(
            "a layer that creates sites must read back their count, which a CUDA graph cannot capture: "
            "run it once on the same sites before the capture, or give it its output sites"
        )
    levels = levels[len(found) :]
    created = _created(coords, levels, batch_size, check and not found, meanwhile)
    for level, sites in zip(levels, created, strict=True):
        cache = cache_of(coords)
        found.append(coords := cache.keep(cache.entries, level, sites))
    return found


def levels_and_maps(
    coords: Tensor, levels: _Levels, batch_size: int | None, check: bool, requests: Sequence[Any]
) -> list[Any]:
    """`reached_levels`, and then a `submanifold_map` of `coords` for each request, which has its other arguments.

    A GPU builds the maps while the host reads the levels' sizes and makes their tensors, and would otherwise be idle.
    """
    maps: list[Any] = []

    def build() -> None:
        maps.extend([submanifold_map(coords, *request) for request in requests[len(maps) :]])

    found = reached_levels(coords, levels, batch_size, check, build)
    build()  # If there was no wait, they are still missing.
    return found + maps


def _created(
    coords: Tensor, levels: _Levels, batch_size: int | None, check: bool, meanwhile: _Work | None
) -> Sequence[Tensor]:
    if not is_watched() and not coords.is_meta and choice_for(coords.device)["reached_sites"]:
        return _core.reached_levels(coords, levels, batch_size, check, meanwhile)
    if check:
        own_sites(coords, levels[0][0], batch_size, True)
    return [coords := reached_sites(coords, grid, geometry, batch_size) for grid, geometry in levels]


def _output_grid(grid: Axes, geometry: Geometry) -> Axes:
    return _grid.reached(_grid.from_zero(grid), geometry).shape


def _distinct(cells: Tensor) -> Tensor:
    """In rising order."""
    cells = cells.sort().values
    return torch.cat([cells[:1], cells[1:][cells[1:] != cells[:-1]]])
