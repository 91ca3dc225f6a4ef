"""From a point cloud to a sparse tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from tapconv._arguments import require_size
from tapconv._tensor import SparseTensor
from tapconv.backends.choice import for_values


def voxelize(
    points: Tensor | npt.NDArray[Any],
    voxel_size: float | Sequence[float],
    bounds: Sequence[Sequence[float]] | Sequence[float] | None = None,
) -> tuple[SparseTensor, Tensor]:
    """Bins points into voxels, with the same bits on every run and device. Not differentiable; waits for the GPU.

    Args:
        points: `[N, 3 + attributes]`, x y z first. They are converted to float32.
        voxel_size: A voxel's edge, for all axes or for each.
        bounds: The grid's lower and upper corner, as `((x, y, z), (x, y, z))` or as six numbers. The upper is excluded.
            By default the grid starts at the least finite position and ends with the voxel that holds the greatest.

    Returns:
        One sample with the mean of each voxel's points as features, its sites in lexicographic order; and each point's
        row as int32 `[N]`, which is -1 if its position is not finite or out of bounds.
    """
    if not isinstance(points, Tensor):
        points = torch.from_numpy(np.array(points, dtype=np.float32))
    require_size("points", *points.shape[:2])
    size = np.asarray(voxel_size, dtype=np.float64)
    if size.shape not in ((), (3,)):
        raise ValueError(f"voxel_size must be one number or three, not {voxel_size!r}")
    coords, features, point_rows, grid = for_values(points.device).voxelize(
        points.detach().float(), np.broadcast_to(size, 3).tolist(), None if bounds is None else _corners(bounds)
    )
    return SparseTensor(features, coords, grid, batch_size=1, check=False), point_rows


def _corners(bounds: npt.ArrayLike) -> tuple[list[float], list[float]]:
    corners = np.asarray(bounds, dtype=np.float64)
    if corners.shape not in ((2, 3), (6,)):
        raise ValueError(f"bounds must be a lower and an upper corner of three numbers each, not {bounds!r}")
    lower, upper = corners.reshape(2, 3).tolist()
    return lower, upper
