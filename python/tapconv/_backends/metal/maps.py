"""Maps as tables of neighbours."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from tapconv import _core
from tapconv._backends.metal.geometry import Sites, stencil_struct
from tapconv._backends.metal.launch import Kernel, ceil_div, empty
from tapconv._backends.pytorch.cells import indices_of
from tapconv._backends.pytorch.pairs import PairMap
from tapconv._grid import Geometry

SLAB = 64  # `kSlab` in common.h.
_HASH_SITES = Kernel("maps", "hash_sites")
_FIND_NEIGHBORS = Kernel("maps", "find_neighbors")
_MASK_SLABS = Kernel("maps", "mask_slabs")
_PROBE = 4  # The accesses of one lookup: a bucket or two, and their rows' coordinates.


class Table(NamedTuple):
    neighbors: Tensor  # int32 [rows, taps]: the row to read, or -1.
    order: Tensor  # int32 [rows]: the row in each slot.
    slab_masks: Tensor  # uint8 [slabs, taps]: whether any row of the slab has the tap.


class Repeats(NamedTuple):
    """The rows of a set of sites, ordered by the lowest row at their site."""

    lowest: Tensor
    rows: Tensor


class Adjoint(NamedTuple):
    """For each input row and tap, which row of the output's gradient to read.

    Where output sites repeat, a tap reads the sum of the site's rows, which takes the place of the lowest. A
    submanifold's centre tap still reads the row alone, so the rows themselves follow those sums.
    """

    table: Table
    mirrored: bool = False  # Whether the table has the taps in reverse.
    repeats: Repeats | None = None


class TableMap(PairMap):
    """It lists its pairs only if a fallback asks for them, and builds its adjoint only for an input's gradient."""

    def __init__(self, meta: _core.Map, inputs: Sites, outputs: Sites | None, geometry: Geometry) -> None:
        """A submanifold map has no `outputs` of its own."""
        self.meta, self.input_rows, self.output_rows = meta, meta.input_rows, meta.output_rows
        self.is_submanifold = outputs is None
        self._inputs, self._outputs, self._geometry = inputs, outputs or inputs, geometry
        neighbors, keys = _Index(inputs).find_neighbors(self._outputs, geometry)
        if self.is_submanifold:
            neighbors[:, neighbors.shape[1] // 2] = _every_row(inputs)
        self.table = _sorted_table(neighbors, keys)

    @functools.cached_property
    def taps(self) -> list[tuple[Tensor, Tensor]]:  # type: ignore[override]
        columns = self.table.neighbors.unbind(1)
        return [(rows := indices_of(column >= 0), column[rows].long()) for column in columns]

    @functools.cached_property
    def adjoint(self) -> Adjoint:
        """Waits for the GPU, to learn whether output sites repeat."""
        inputs, outputs = self._inputs, self._outputs
        index = _Index(outputs)
        lowest, repeats = index.lowest_rows(), None
        if ((lowest >= 0) & (lowest != _every_row(outputs))).any():
            sites, rows = lowest.sort(stable=True)
            repeats = Repeats(sites, rows.int())
        elif self.is_submanifold:
            return Adjoint(self.table, mirrored=True)

        neighbors, keys = index.find_neighbors(inputs, self._geometry.reversed())
        is_unread = (lowest if self.is_submanifold else _Index(inputs).lowest_rows()) != _every_row(inputs)
        neighbors.masked_fill_(is_unread[:, None], -1)
        if self.is_submanifold:
            neighbors[:, neighbors.shape[1] // 2] = _every_row(inputs) + outputs.rows
        return Adjoint(_sorted_table(neighbors, keys.masked_fill_(is_unread, 0)), repeats=repeats)


class _Index:
    """A hash table that finds the lowest row at a site."""

    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._bits = (2 * max(sites.rows, 1) - 1).bit_length()
        self._buckets = sites.coords.new_full((2**self._bits,), -1)
        _HASH_SITES.run_items(sites.rows, _PROBE, self._buckets, sites.coords, sites.struct, self._bits)

    def find_neighbors(self, readers: Sites, geometry: Geometry) -> tuple[Tensor, Tensor]:
        """The rows that each of the `readers` finds here, and a key that is alike for those with like taps."""
        taps = math.prod(geometry.kernel)
        neighbors = empty(readers.coords, [readers.rows, taps], torch.int32)
        keys = empty(readers.coords, [readers.rows], torch.int32)
        sides = readers.coords, readers.struct, self._sites.coords, self._sites.struct
        arguments = neighbors, keys, *sides, self._buckets, self._bits, stencil_struct(geometry)
        _FIND_NEIGHBORS.run_items(readers.rows, taps * _PROBE, *arguments)
        return neighbors, keys

    def lowest_rows(self) -> Tensor:
        """For each row, the lowest at its site, or -1 if it lies outside the grid."""
        return self.find_neighbors(self._sites, Geometry((), (), (), ()))[0][:, 0]


def _sorted_table(neighbors: Tensor, keys: Tensor) -> Table:
    rows, taps = neighbors.shape
    order = keys.sort(stable=True).indices.int()
    slab_masks = empty(neighbors, [ceil_div(rows, SLAB), taps], torch.uint8)
    _MASK_SLABS.run_items(slab_masks.numel(), SLAB, slab_masks, neighbors, order, [rows, taps])
    return Table(neighbors, order, slab_masks)


def _every_row(sites: Sites) -> Tensor:
    return torch.arange(sites.rows, dtype=torch.int32, device=sites.coords.device)
