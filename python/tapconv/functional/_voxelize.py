"""From a point cloud to a sparse tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from tapconv import _grid
from tapconv._arguments import require_size
from tapconv._ops import voxelize as binning
from tapconv._sites import Sites
from tapconv._tensor import SparseTensor
from tapconv._tracing import is_tracing, untraced

_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64


@untraced
def voxelize(
    points: Tensor | npt.NDArray[Any],
    voxel_size: float | Sequence[float],
    bounds: Sequence[Sequence[float]] | Sequence[float] | None = None,
    *,
    dtype: torch.dtype = torch.float32,
) -> tuple[SparseTensor, Tensor]:
    """Bins points into voxels, with the same bits on every run and device. Waits for the GPU.

    Args:
        points: `[N, 3 + attributes]`, x y z first, floating or integer. They are binned without being rounded.
        voxel_size: A voxel's edge, for all axes or for each.
        bounds: The grid's lower and upper corner, as `((x, y, z), (x, y, z))` or as six numbers. The upper is excluded.
            By default the grid starts at the least finite position and is open: it has no far edge.
        dtype: That of the features.

    Returns:
        One sample, its sites in lexicographic order, whose features are differentiable: the mean of each voxel's finite
        values in each column, or zero. Then each point's row as int32 `[N]`, which is -1 if its position is not finite
        or out of bounds.
    """
    if not isinstance(points, Tensor):
        array = np.ma.asarray(points)
        floating = array.astype(array.dtype.char if array.dtype.char in "efFD" else float)
        points = torch.from_numpy(np.ma.filled(floating, np.nan))
    if points.is_complex():
        raise TypeError(f"points must be real, not {points.dtype}")
    if dtype not in _DTYPES:
        raise ValueError(f"dtype must be torch.float16, bfloat16, float32 or float64, not {dtype!r}")
    require_size("points", *points.shape[:2])
    size = np.asarray(voxel_size, dtype=np.float64)
    if size.shape not in ((), (3,)):
        raise ValueError(f"voxel_size must be one number or three, not {voxel_size!r}")

    sizes, corners = np.broadcast_to(size, 3).tolist(), None if bounds is None else _corners(bounds)
    if corners is None and (is_tracing() or points.is_meta):
        raise RuntimeError(
            "voxelize must read back the grid's extent, which a tracer and the meta device cannot: give bounds"
        )

    values = (
        points.to(torch.float64 if torch.float64 in (points.dtype, dtype) else torch.float32)
        if points.is_floating_point()
        else points
    )
    if corners is None or values.dtype is points.dtype or points.ndim != 2 or points.shape[1] < 3:
        coords, means, point_rows = binning.voxelize(values, sizes, corners)
    else:
        # The back end would compare the bounds in the wider dtype. So it bins by three extra columns in front, which
        # hold the verdict of the points' own precision.
        least, beyond = points.new_tensor(corners).to(values.dtype).view(2, 3)
        positions = values[:, :3].detach()
        inside = (positions >= least) & (positions < beyond) & positions.isfinite()
        positions = positions.maximum(values.new_tensor(corners[:3])).where(inside, torch.nan)
        coords, means, point_rows = binning.voxelize(torch.cat([positions, values], dim=1), sizes, corners)
        means = means[:, 3:].contiguous()

    if corners is not None:
        grid = _grid.from_zero(binning.grid_within(sizes, corners))
    else:
        grid = _grid.from_zero((coords[:, 1:].amax(0) + 1).tolist() if len(coords) else (1, 1, 1), is_open=True)
    return SparseTensor._on(Sites._on(grid, coords, 1), means.to(dtype)), point_rows


def _corners(bounds: npt.ArrayLike) -> list[float]:
    corners = np.asarray(bounds, dtype=np.float64)
    if corners.shape not in ((2, 3), (6,)):
        raise ValueError(f"bounds must be a lower and an upper corner of three numbers each, not {bounds!r}")
    return corners.ravel().tolist()
