"""spconv's voxelisers for NumPy arrays."""

from collections.abc import Sequence
from typing import ClassVar

import torch

from tapconv.compat.cumm import tensorview
from tapconv.compat.spconv.pytorch.utils import PointToVoxel


class _Point2VoxelCPU:
    _ndim: ClassVar[int]

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:
        if len(vsize_xyz) != self._ndim:
            raise ValueError(f"vsize_xyz must hold {self._ndim} numbers, not {len(vsize_xyz)}")
        self._voxelize = PointToVoxel(
            vsize_xyz, coors_range_xyz, num_point_features, max_num_voxels, max_num_points_per_voxel
        )
        self.grid_size = self._voxelize.grid_size

    def point_to_voxel(self, points: tensorview.Tensor, clear_voxels: bool = True) -> tuple[tensorview.Tensor, ...]:
        return self._run(points, empty_mean=False)

    def point_to_voxel_empty_mean(
        self, points: tensorview.Tensor, clear_voxels: bool = True
    ) -> tuple[tensorview.Tensor, ...]:
        return self._run(points, empty_mean=True)

    def _run(self, points: tensorview.Tensor, empty_mean: bool) -> tuple[tensorview.Tensor, ...]:
        results = self._voxelize(torch.from_numpy(points.numpy()), empty_mean=empty_mean)
        return tuple(tensorview.from_numpy(result.numpy()) for result in results)


class Point2VoxelCPU1d(_Point2VoxelCPU):
    _ndim = 1


class Point2VoxelCPU2d(_Point2VoxelCPU):
    _ndim = 2


class Point2VoxelCPU3d(_Point2VoxelCPU):
    _ndim = 3


class Point2VoxelCPU4d(_Point2VoxelCPU):
    _ndim = 4
