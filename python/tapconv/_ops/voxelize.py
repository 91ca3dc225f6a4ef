"""Binning points into voxels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from tapconv import _core
from tapconv._ops.operation import created_rows, operation
from tapconv._ops.reduce import gather
from tapconv._ops.schema import Axes

Voxels = tuple[Tensor, Tensor, Tensor]


@operation(creates_sites=True)
def voxelize(points: Tensor, voxel_size: Sequence[float], bounds: Sequence[float] | None) -> Voxels:
    """The coordinates, the mean of each voxel's finite values, and each point's row. `bounds` has both corners."""
    rows = created_rows(points, lambda: points.shape[0])
    dtype = points.dtype if points.is_floating_point() else torch.float64
    indices = points.new_empty(0, dtype=torch.int32)
    return (
        indices.new_empty(rows, 4),
        points.new_empty(rows, points.shape[1], dtype=dtype),
        indices.new_empty(len(points)),
    )


@voxelize.native
def _(points: Tensor, voxel_size: Sequence[float], bounds: Sequence[float] | None) -> Voxels:
    return _bin((points if points.is_floating_point() else points.double()).contiguous(), voxel_size, bounds)[:3]


@voxelize.pytorch
def _(points: Tensor, voxel_size: Sequence[float], bounds: Sequence[float] | None) -> Voxels:
    """It is defined in float64, which a device may lack, so NumPy does it on the host, to the native bits."""
    host = points.cpu() if points.is_floating_point() else points.cpu().double()
    values = host.numpy().astype(np.float64)
    lower, upper = (bounds[:3], bounds[3:]) if bounds else ((-math.inf,) * 3, (math.inf,) * 3)
    least, beyond = host.new_tensor([lower, upper]).tolist()  # The bounds in the points' precision.
    kept = (np.isfinite(values[:, :3]) & (values[:, :3] >= least) & (values[:, :3] < beyond)).all(axis=1)
    values = values[kept]
    positions = values[:, :3]
    corners = host[:0, :3]
    if bounds is None and len(positions):
        lower = positions.min(axis=0).tolist()
        corners = host.new_tensor([lower, positions.max(axis=0).tolist()])
    grid = _bin(corners.contiguous(), voxel_size, bounds)[3]  # Held to the limits.

    # A position that is kept may lie a sliver outside the grid, and then belongs to the nearest voxel.
    x, y, z = ((positions - lower) / voxel_size).clip(0, np.subtract(grid, 1)).astype(np.int64).T
    cells = (x * grid[1] + y) * grid[2] + z
    _, firsts, rows = np.unique(cells, return_index=True, return_inverse=True)
    coords = np.stack([np.zeros_like(x), x, y, z], axis=1)[firsts].astype(np.int32)
    features = np.stack([_finite_means(rows, column) for column in values.T], axis=1).astype(host.numpy().dtype)
    point_rows = np.full(len(points), -1, dtype=np.int32)
    point_rows[kept] = rows
    if not points.is_floating_point() and points.is_mps:  # That device has no float64.
        features = features.astype(np.float32)
    results = [torch.from_numpy(array).to(points.device) for array in (coords, features, point_rows)]
    return results[0], results[1], results[2]


def _save(ctx: Any, arguments: Sequence[Any], results: Voxels) -> None:
    ctx.save_for_backward(arguments[0].isfinite(), results[2].clone())  # The caller may write to its rows.


def _differentiate(ctx: Any, _: object, grad: Tensor, __: object) -> Sequence[Tensor]:
    finite, point_rows = ctx.saved_tensors
    counts = point_rows.new_zeros(1 + grad.shape[0], grad.shape[1])  # The first row counts the points of no voxel.
    counts = counts.index_add(0, point_rows + 1, finite.int())[1:].clamp(min=1)
    return [gather(grad / counts, point_rows[:, None]).where(finite, 0)]


voxelize.derivative(_save, _differentiate)


def grid_within(voxel_size: Sequence[float], bounds: Sequence[float]) -> Axes:
    with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        return _bin(torch.empty(0, 3, dtype=torch.float64, device="meta"), voxel_size, bounds)[3]


def _bin(
    points: Tensor, voxel_size: Sequence[float], bounds: Sequence[float] | None
) -> tuple[Tensor, Tensor, Tensor, list[int]]:
    return _core.voxelize(points, voxel_size, (bounds[:3], bounds[3:]) if bounds else None)


def _finite_means(rows: npt.NDArray[np.intp], column: npt.NDArray[np.float64]) -> npt.NDArray[np.float64]:
    finite = np.isfinite(column)
    means: npt.NDArray[np.float64] = np.bincount(rows, np.where(finite, column, 0)) / np.bincount(rows, finite).clip(1)
    return means
