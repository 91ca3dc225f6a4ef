"""The sites that a strided or transposed layer creates."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tapconv._backends.metal.geometry import Sites, stencil_struct
from tapconv._backends.metal.launch import Kernel, empty
from tapconv._backends.pytorch.reach import most_reads
from tapconv._grid import Geometry

_LIST_REACHED_CELLS = Kernel("sites", "list_reached_cells")
_DECODE_CELLS = Kernel("sites", "decode_cells")
_MOST_CELLS = 2**24  # How many are listed at once. That bounds the memory, whatever the kernel.


def reached_sites(inputs: Sites, output_grid: Sequence[int], geometry: Geometry) -> Tensor:
    """In lexicographic order. It waits for their count."""
    stencil, most = stencil_struct(geometry.reversed()), most_reads(geometry.reversed())
    outputs = inputs._replace(grid=output_grid)
    parts = []
    for coords in inputs.coords.split(max(1, _MOST_CELLS // most)):
        some = inputs._replace(coords=coords)
        cells = empty(coords, [some.rows * most], torch.int64)
        arguments = cells, coords, some.struct, outputs.struct, stencil, most
        _LIST_REACHED_CELLS.run_items(some.rows, math.prod(geometry.kernel), *arguments)
        parts.append(_distinct(cells))

    cells = parts[0] if len(parts) == 1 else _distinct(torch.cat(parts))
    outputs = outputs._replace(coords=empty(cells, [len(cells), 1 + len(output_grid)], torch.int32))
    _DECODE_CELLS.run_items(outputs.rows, 1 + len(output_grid), outputs.coords, cells, outputs.struct)
    return outputs.coords


def _distinct(cells: Tensor) -> Tensor:
    """In rising order, and without -1."""
    cells = torch.cat([cells.new_full((1,), -1), cells]).sort().values
    return cells[1:][cells[1:] != cells[:-1]]
