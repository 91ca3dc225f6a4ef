"""The sites that a mask keeps."""

from torch import Tensor

from tapconv import _core
from tapconv._backends.pytorch.cells import indices_of
from tapconv._ops.operation import created_rows, operation
from tapconv._ops.schema import Axes


@operation(creates_sites=True)
def prune_sites(coords: Tensor, grid: Axes, keep: Tensor) -> tuple[Tensor, Tensor]:
    """Their coordinates, and the rows that they were as `[kept, 1]`."""
    rows = created_rows(coords, lambda: coords.shape[0])
    return coords.new_empty(rows, coords.shape[1]), coords.new_empty(rows, 1)


@prune_sites.native
def _(coords: Tensor, grid: Axes, keep: Tensor) -> tuple[Tensor, Tensor]:
    return _core.prune_sites(coords, grid, keep.int().contiguous())


@prune_sites.pytorch
def _(coords: Tensor, grid: Axes, keep: Tensor) -> tuple[Tensor, Tensor]:
    rows = indices_of(keep)
    return coords[rows], rows.int()[:, None]
