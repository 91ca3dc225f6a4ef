"""From a point cloud to a sparse tensor."""

import warnings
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
        points: `[N, 3 + attributes]`, x y z first. They are rounded to float32, with a warning if that is coarse.
        voxel_size: A voxel's edge, for all axes or for each.
        bounds: The grid's lower and upper corner, as `((x, y, z), (x, y, z))` or as six numbers. The upper is excluded.
            By default the grid starts at the least finite position and ends with the voxel that holds the greatest.

    Returns:
        One sample with the mean of each voxel's points as features, its sites in lexicographic order; and each point's
        row as int32 `[N]`, which is -1 if its position is not finite or out of bounds.
    """
    if not isinstance(points, Tensor):
        points = torch.from_numpy(
            np.array(points, np.float32 if getattr(points, "dtype", None) == np.float32 else float)
        )
    require_size("points", *points.shape[:2])
    size = np.asarray(voxel_size, dtype=np.float64)
    if size.shape not in ((), (3,)):
        raise ValueError(f"voxel_size must be one number or three, not {voxel_size!r}")
    coords, features, point_rows, grid = for_values(points.device).voxelize(
        points.detach().float(), np.broadcast_to(size, 3).tolist(), None if bounds is None else _corners(bounds)
    )
    if points.dtype is torch.float64:
        _warn_of_rounding(points.detach()[point_rows >= 0, :3], size.min())
    return SparseTensor(features, coords, grid, batch_size=1, check=False), point_rows


def _corners(bounds: npt.ArrayLike) -> tuple[list[float], list[float]]:
    corners = np.asarray(bounds, dtype=np.float64)
    if corners.shape not in ((2, 3), (6,)):
        raise ValueError(f"bounds must be a lower and an upper corner of three numbers each, not {bounds!r}")
    lower, upper = corners.reshape(2, 3).tolist()
    return lower, upper


def _warn_of_rounding(positions: Tensor, voxel_size: float) -> None:
    blur = (positions - positions.float()).abs().max().item() if len(positions) else 0
    if blur > voxel_size / 100:
        warnings.warn(f"float32 moves points by up to {blur:.2g} this far from zero; subtract an origin", stacklevel=3)
