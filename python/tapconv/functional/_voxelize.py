"""From a point cloud to a sparse tensor."""

from collections.abc import Sequence
from typing import Any, Literal, overload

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
from tapconv.functional._batch import collate
from tapconv.functional._loader import mark_rows, moved_rows
from tapconv.functional._points import reduce_points, require_reduction

Cloud = Tensor | npt.NDArray[Any]
Bounds = Sequence[Sequence[float]] | Sequence[float]

_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64


@overload
def voxelize(
    points: Cloud | Sequence[Cloud],
    voxel_size: float | Sequence[float],
    bounds: Bounds | None = ...,
    *,
    dtype: torch.dtype = ...,
    reduce: str | Sequence[str] = ...,
    return_origin: Literal[False] = ...,
) -> tuple[SparseTensor, Tensor]: ...


@overload
def voxelize(
    points: Cloud | Sequence[Cloud],
    voxel_size: float | Sequence[float],
    bounds: Bounds | None = ...,
    *,
    dtype: torch.dtype = ...,
    reduce: str | Sequence[str] = ...,
    return_origin: Literal[True],
) -> tuple[SparseTensor, Tensor, Tensor]: ...


@untraced
def voxelize(
    points: Cloud | Sequence[Cloud],
    voxel_size: float | Sequence[float],
    bounds: Bounds | None = None,
    *,
    dtype: torch.dtype = torch.float32,
    reduce: str | Sequence[str] = "mean",
    return_origin: bool = False,
) -> tuple[SparseTensor, Tensor] | tuple[SparseTensor, Tensor, Tensor]:
    """Bins points into voxels, with the same bits on every run and device. Waits for the GPU.

    Args:
        points: `[N, 3 + attributes]`, x y z first, floating or integer. They are binned without being rounded. A list
            of such clouds is a batch, in which each is binned as it would be alone.
        voxel_size: A voxel's edge, for all axes or for each.
        bounds: The grid's lower and upper corner, as `((x, y, z), (x, y, z))` or as six numbers. The upper is excluded.
            By default the grid starts at the least finite position and is open: it has no far edge.
        dtype: That of the features.
        reduce: How a voxel's finite values are combined, for all columns or for each: by one of the reductions of
            `functional.pool_points`. `mode` suits labels, and refuses one that `dtype` would round.
        return_origin: Whether to return the lower corner of voxel zero too.

    Returns:
        A sample for each cloud, its sites in lexicographic order, whose features are differentiable, and zero where a
        voxel has no finite value. Then each point's row as int32 `[N]`, for the clouds end to end, which is -1 if its
        position is not finite or out of bounds. Then any origin, as float64 `[3]`, or `[clouds, 3]` for a list.
    """
    is_batch = isinstance(points, (list, tuple)) and len(points) > 0 and getattr(points[0], "ndim", None) == 2
    clouds = [_as_tensor(cloud) for cloud in (points if is_batch else [points])]
    samples, rows = zip(*(_voxelize_cloud(cloud, voxel_size, bounds, dtype, reduce) for cloud in clouds), strict=True)
    results = samples[0], rows[0]
    if is_batch:
        results = collate(samples), torch.cat(moved_rows(rows, [x.shape[0] for x in samples]))
    mark_rows(results[1], results[0].shape[0])
    if not return_origin:
        return results
    origins = torch.stack([_origin(cloud, bounds) for cloud in clouds])
    return *results, origins if is_batch else origins[0]


def _as_tensor(points: Any) -> Tensor:
    if isinstance(points, Tensor):
        return points
    array = np.ma.asarray(points)
    floating = array.astype(array.dtype.char if array.dtype.char in "efFD" else float)
    return torch.from_numpy(np.ma.filled(floating, np.nan))


def _voxelize_cloud(
    points: Tensor,
    voxel_size: float | Sequence[float],
    bounds: Bounds | None,
    dtype: torch.dtype,
    reduce: str | Sequence[str],
) -> tuple[SparseTensor, Tensor]:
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
    features = means if reduce == "mean" else _reduced(values, point_rows, means, reduce, dtype)
    return SparseTensor._on(Sites._on(grid, coords, 1), features.to(dtype)), point_rows


def _reduced(values: Tensor, rows: Tensor, means: Tensor, reduce: str | Sequence[str], dtype: torch.dtype) -> Tensor:
    """Column by column, because each has its own points whose values are finite."""
    names: list[Any] = list(reduce) if isinstance(reduce, (list, tuple)) else [reduce] * values.shape[1]
    if len(names) != values.shape[1]:
        raise ValueError(f"reduce has {len(names)} entries, but the points have {values.shape[1]} columns")
    columns = []
    for index, (name, column) in enumerate(zip(names, values.split(1, dim=1), strict=True)):
        require_reduction(name)
        if name == "mean":
            columns.append(means[:, index : index + 1])
            continue
        column = column.long() if name == "mode" and not column.is_floating_point() else column.to(means.dtype)
        reduced = reduce_points(column, rows.where(column[:, 0].isfinite(), -1), means.shape[0], name)
        if name == "mode" and index >= 3 and not (is_tracing() or reduced.is_meta):
            _require_exact_labels(reduced.detach(), index, dtype)
        columns.append(reduced.to(means.dtype))
    return torch.cat(columns, dim=1)


def _require_exact_labels(values: Tensor, column: int, dtype: torch.dtype) -> None:
    """Rounding would turn a label into another. A column with fractions holds no labels."""
    if values.dtype is dtype:
        return
    rounded = values[values.to(dtype).to(values.dtype) != values]
    if len(rounded) and (not values.is_floating_point() or torch.equal(values, values.round())):
        raise ValueError(
            f"column {column} has the label {int(rounded[0])}, which features of {dtype} would round: give a wider "
            "dtype, or keep the labels as integers and reduce them with functional.pool_points"
        )


def _origin(points: Tensor, bounds: Bounds | None) -> Tensor:
    """On the host for MPS, which has no float64."""
    positions = (points.cpu() if points.is_mps else points).detach()[:, :3].double()
    if bounds is not None:
        return positions.new_tensor(_corners(bounds)[:3])
    positions = positions[positions.isfinite().all(1)]
    return positions.amin(0) if len(positions) else positions.new_zeros(3)


def _corners(bounds: npt.ArrayLike) -> list[float]:
    corners = np.asarray(bounds, dtype=np.float64)
    if corners.shape not in ((2, 3), (6,)):
        raise ValueError(f"bounds must be a lower and an upper corner of three numbers each, not {bounds!r}")
    return corners.ravel().tolist()
