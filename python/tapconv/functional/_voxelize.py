"""From a point cloud to a sparse tensor."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.autograd import Function

from tapconv import _grid
from tapconv._arguments import require_size
from tapconv._autograd import is_recorded
from tapconv._backends.choice import for_values
from tapconv._backends.interface import Bounds, RowTable
from tapconv._direct_autograd import gather
from tapconv._sites import Sites
from tapconv._tensor import SparseTensor
from tapconv._tracing import untraced

_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
_Voxels = tuple[Tensor, Tensor, Tensor, list[int]]  # The coordinates, the features, each point's row and the grid.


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
    return untraced(_voxelize)(points, voxel_size, bounds, dtype)


def _voxelize(
    points: Tensor | npt.NDArray[Any], voxel_size: npt.ArrayLike, bounds: npt.ArrayLike | None, dtype: torch.dtype
) -> tuple[SparseTensor, Tensor]:
    if not isinstance(points, Tensor):
        array = np.asarray(points)
        points = torch.from_numpy(array.astype(array.dtype.char if array.dtype.char in "efFD" else float))
    if points.is_complex():
        raise TypeError(f"points must be real, not {points.dtype}")
    if dtype not in _DTYPES:
        raise ValueError(f"dtype must be torch.float16, bfloat16, float32 or float64, not {dtype!r}")
    require_size("points", *points.shape[:2])
    size = np.asarray(voxel_size, dtype=np.float64)
    if size.shape not in ((), (3,)):
        raise ValueError(f"voxel_size must be one number or three, not {voxel_size!r}")

    options = np.broadcast_to(size, 3).tolist(), None if bounds is None else _corners(bounds), dtype
    coords, features, point_rows, shape = (_Voxelize.apply if is_recorded(points) else _bin)(points, *options)
    return SparseTensor._on(Sites._on(_grid.from_zero(shape, is_open=bounds is None), coords, 1), features), point_rows


def _corners(bounds: npt.ArrayLike) -> Bounds:
    corners = np.asarray(bounds, dtype=np.float64)
    if corners.shape not in ((2, 3), (6,)):
        raise ValueError(f"bounds must be a lower and an upper corner of three numbers each, not {bounds!r}")
    lower, upper = corners.reshape(2, 3).tolist()
    return lower, upper


def _bin(points: Tensor, voxel_size: Sequence[float], bounds: Bounds | None, dtype: torch.dtype) -> _Voxels:
    values = points = points.detach()
    if points.is_floating_point():
        values = points.to(torch.float64 if torch.float64 in (points.dtype, dtype) else torch.float32)
    extra = 0
    if bounds is not None and values.dtype is not points.dtype and points.ndim == 2 and points.shape[1] >= 3:
        # The back end would compare the bounds in the wider dtype. So it bins by three extra columns in front, which
        # hold the verdict of the points' own precision.
        least, beyond = points.new_tensor(bounds).to(values.dtype)
        positions = values[:, :3]
        inside = (positions >= least) & (positions < beyond) & positions.isfinite()
        positions = positions.maximum(values.new_tensor(bounds[0])).where(inside, torch.nan)
        values, extra = torch.cat([positions, values], dim=1), 3
    coords, means, point_rows, shape = for_values(points.device).voxelize(values, voxel_size, bounds)
    return coords, means[:, extra:].to(dtype, copy=True) if extra else means.to(dtype), point_rows, shape


class _Voxelize(Function):
    @staticmethod
    def forward(ctx: Any, points: Tensor, *options: Any) -> _Voxels:
        coords, features, point_rows, shape = _bin(points, *options)
        ctx.save_for_backward(points.isfinite(), point_rows.clone())  # The caller may write to its rows.
        ctx.dtype = points.dtype
        return coords, features, point_rows, shape

    @staticmethod
    def backward(ctx: Any, _: object, grad: Tensor, *__: object) -> tuple[Tensor | None, ...]:
        """Linear in `grad` through differentiable functions, which gives every further order."""
        finite, point_rows = cast(tuple[Tensor, Tensor], ctx.saved_tensors)
        counts = point_rows.new_zeros(1 + grad.shape[0], grad.shape[1])  # The first row counts the points of no voxel.
        counts = counts.index_add_(0, point_rows + 1, finite.int())[1:].clamp(min=1)
        wide = torch.float64 if torch.float64 in (grad.dtype, ctx.dtype) else torch.float32
        shares = gather(RowTable(point_rows[:, None]), grad.to(wide) / counts)
        return shares.where(finite, 0).to(ctx.dtype), None, None, None
