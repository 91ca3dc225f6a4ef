"""Voxelising. It is defined in float64, which a device may lack, so NumPy does it on the host, to the native bits."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tapconv import _core
from tapconv.backends.interface import Bounds
from tapconv.backends.portable.checks import without_rows


def voxelize(
    points: Tensor, voxel_size: Sequence[float], bounds: Bounds | None
) -> tuple[Tensor, Tensor, Tensor, list[int]]:
    *_, grid = _core.voxelize(without_rows(points) if points.ndim == 2 else points.cpu(), voxel_size, bounds)
    values = points.cpu().numpy().astype(np.float64)
    lower, upper = bounds or ((-math.inf,) * 3, (math.inf,) * 3)
    kept = (np.isfinite(values[:, :3]) & (values[:, :3] >= lower) & (values[:, :3] < upper)).all(axis=1)
    values = values[kept]
    positions = values[:, :3]
    if bounds is None and len(positions):
        lower = positions.min(axis=0).tolist()
        corners = np.array([lower, positions.max(axis=0)], dtype=np.float32)
        *_, grid = _core.voxelize(torch.from_numpy(corners), voxel_size, None)  # The grid, held to the limits.

    # The bounds may end a sliver beyond the grid, which belongs to the last voxel.
    x, y, z = np.minimum(((positions - lower) / voxel_size).astype(np.int64), np.subtract(grid, 1)).T
    cells = (x * grid[1] + y) * grid[2] + z
    _, firsts, rows, counts = np.unique(cells, return_index=True, return_inverse=True, return_counts=True)
    coords = np.stack([np.zeros_like(x), x, y, z], axis=1)[firsts].astype(np.int32)
    features = np.stack([np.bincount(rows, column) / counts for column in values.T], axis=1).astype(np.float32)
    point_rows = np.full(len(points), -1, dtype=np.int32)
    point_rows[kept] = rows
    results = [torch.from_numpy(array).to(points.device) for array in (coords, features, point_rows)]
    return results[0], results[1], results[2], grid
