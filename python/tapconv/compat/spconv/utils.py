"""spconv's voxelisers for cumm's arrays."""

from collections.abc import Sequence
from typing import ClassVar

from tapconv.compat.cumm import tensorview
from tapconv.compat.spconv.pytorch.utils import PointToVoxel


class _Point2Voxel:
    _ndim: ClassVar[int]
    _device: ClassVar[str]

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
            vsize_xyz, coors_range_xyz, num_point_features, max_num_voxels, max_num_points_per_voxel, self._device
        )
        self.grid_size = self._voxelize.grid_size

    def _run(self, points: tensorview.Tensor, empty_mean: bool) -> tuple[tensorview.Tensor, ...]:
        return tuple(map(tensorview.Tensor, self._voxelize(points._torch(), empty_mean=empty_mean)))


class _Point2VoxelCPU(_Point2Voxel):
    _device = "cpu"

    def point_to_voxel(self, points: tensorview.Tensor, clear_voxels: bool = True) -> tuple[tensorview.Tensor, ...]:
        return self._run(points, empty_mean=False)

    def point_to_voxel_empty_mean(
        self, points: tensorview.Tensor, clear_voxels: bool = True
    ) -> tuple[tensorview.Tensor, ...]:
        return self._run(points, empty_mean=True)


class _Point2VoxelGPU(_Point2Voxel):
    _device = "cuda"

    def point_to_voxel_hash(
        self, points: tensorview.Tensor, clear_voxels: bool = True, empty_mean: bool = False, stream_int: int = 0
    ) -> tuple[tensorview.Tensor, ...]:
        """Runs on PyTorch's current stream, whatever `stream_int` is."""
        return self._run(points, empty_mean)


class Point2VoxelCPU1d(_Point2VoxelCPU):
    _ndim = 1


class Point2VoxelCPU2d(_Point2VoxelCPU):
    _ndim = 2


class Point2VoxelCPU3d(_Point2VoxelCPU):
    _ndim = 3


class Point2VoxelCPU4d(_Point2VoxelCPU):
    _ndim = 4


class Point2VoxelGPU1d(_Point2VoxelGPU):
    _ndim = 1


class Point2VoxelGPU2d(_Point2VoxelGPU):
    _ndim = 2


class Point2VoxelGPU3d(_Point2VoxelGPU):
    _ndim = 3


class Point2VoxelGPU4d(_Point2VoxelGPU):
    _ndim = 4
