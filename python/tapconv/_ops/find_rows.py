"""The row at each point's cell."""

from torch import Tensor

from tapconv import _core
from tapconv._backends.pytorch.cells import Directory, cells_at, cells_of, divide, whole
from tapconv._ops.operation import operation
from tapconv._ops.schema import Axes


@operation()
def find_rows(coords: Tensor, grid: Axes, batch_size: int | None, points: Tensor, scale: Axes) -> Tensor:
    """`[points, 1]`: the lowest row at `position // scale`, or -1."""
    return coords.new_empty(points.shape[0], 1)


@find_rows.native
def _(coords: Tensor, grid: Axes, batch_size: int | None, points: Tensor, scale: Axes) -> Tensor:
    rows = coords.new_empty(points.shape[0], 1)
    _core.find_rows(coords, grid, points.contiguous(), scale, rows, batch_size)
    return rows


@find_rows.pytorch
def _(coords: Tensor, grid: Axes, batch_size: int | None, points: Tensor, scale: Axes) -> Tensor:
    samples, *positions = whole(points).unbind(1)
    positions = [divide(position, factor)[0] for position, factor in zip(positions, scale, strict=True)]
    return Directory(cells_of(coords, grid, batch_size)).find(cells_at([samples, *positions], grid)).int()[:, None]
