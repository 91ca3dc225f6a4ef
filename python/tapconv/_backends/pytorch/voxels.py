"""Voxelising. It is defined in float64, which a device may lack, so NumPy does it on the host, to the native bits."""

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from tapconv import _core
from tapconv._backends.interface import Bounds
from tapconv._backends.pytorch.checks import without_rows


def voxelize(
    points: Tensor, voxel_size: Sequence[float], bounds: Bounds | None
) -> tuple[Tensor, Tensor, Tensor, list[int]]:
    host = points.cpu() if points.is_floating_point() else points.cpu().double()
    *_, grid = _core.voxelize(without_rows(host) if host.ndim == 2 else host, voxel_size, bounds)
    values = host.numpy().astype(np.float64)
    lower, upper = bounds or ((-math.inf,) * 3, (math.inf,) * 3)
    least, beyond = host.new_tensor([lower, upper]).tolist()  # The bounds in the points' precision.
    kept = (np.isfinite(values[:, :3]) & (values[:, :3] >= least) & (values[:, :3] < beyond)).all(axis=1)
    values = values[kept]
    positions = values[:, :3]
    if bounds is None and len(positions):
        lower = positions.min(axis=0).tolist()
        corners = np.array([lower, positions.max(axis=0)], dtype=host.numpy().dtype)
        *_, grid = _core.voxelize(torch.from_numpy(corners), voxel_size, None)  # The grid, held to the limits.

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
    return results[0], results[1], results[2], grid


def _finite_means(rows: npt.NDArray[np.intp], column: npt.NDArray[np.float64]) -> npt.NDArray[np.float64]:
    finite = np.isfinite(column)
    means: npt.NDArray[np.float64] = np.bincount(rows, np.where(finite, column, 0)) / np.bincount(rows, finite).clip(1)
    return means
