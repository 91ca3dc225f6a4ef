"""spconv's voxeliser, which keeps each voxel's points where `tapconv.voxelize` averages them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


class PointToVoxel:
    """Follows spconv's CPU voxeliser on every device.

    Voxels come in the order of their first points, with their axes reversed: zyx. Each keeps its earliest points. Once
    there are `max_num_voxels`, those still fill and no others are made.
    """

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: torch.device | str = "cpu",
    ) -> None:
        self.ndim = len(vsize_xyz)
        if len(coors_range_xyz) != 2 * self.ndim:
            raise ValueError(f"coors_range_xyz must hold {2 * self.ndim} numbers, not {len(coors_range_xyz)}")
        # float32 throughout, so that a point on a boundary falls where spconv puts it.
        size = torch.tensor([float(edge) for edge in vsize_xyz], dtype=torch.float32).flip(0)
        corners = torch.tensor([float(bound) for bound in coors_range_xyz], dtype=torch.float32).view(2, -1).flip(1)
        cells = ((corners[1] - corners[0]) / size).tolist()
        if not all(0.5 <= extent < 2**31 for extent in cells):
            raise ValueError(f"voxels of {list(vsize_xyz)} make no grid in {list(coors_range_xyz)}")
        self.vsize: list[float] = size.tolist()
        self.coors_range: list[float] = corners.flatten().tolist()
        self.grid_size = [math.floor(extent + 0.5) for extent in cells]
        self.grid_stride = [math.prod(self.grid_size[axis + 1 :]) for axis in range(self.ndim)]
        self.num_point_features = num_point_features
        self.max_num_voxels = max_num_voxels
        self.max_num_points_per_voxel = max_num_points_per_voxel
        self.device = torch.device(device)

    def __call__(self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False) -> tuple[Tensor, ...]:
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns the voxels' points, their indices, their numbers of points, and each point's voxel or -1.

        A voxel's unused places hold zeros, or with `empty_mean` the mean of its points.
        """
        if pc.ndim != 2 or pc.shape[1] != self.num_point_features:
            raise ValueError(f"the points must be [N, {self.num_point_features}], not {list(pc.shape)}")
        if pc.device.type != self.device.type:
            raise ValueError(f"the points are on {pc.device}, but the voxeliser was made for {self.device}")
        pc = pc.detach().to(torch.promote_types(pc.dtype, torch.float32))
        points, cells = self._bin(pc)

        # A stable sort makes each voxel's points a run, in their own order.
        keys, order = (cells * cells.new_tensor(self.grid_stride)).sum(dim=1).sort(stable=True)
        _, runs, lengths = keys.unique_consecutive(return_inverse=True, return_counts=True)
        starts = lengths.cumsum(0) - lengths
        by_appearance = order[starts].argsort()
        voxel_of = by_appearance.argsort()[runs]
        place_of = torch.arange(len(runs), device=pc.device) - starts[runs]
        points, kept_runs = points[order], by_appearance[: self.max_num_voxels]

        room = self.max_num_points_per_voxel
        has_voxel = voxel_of < self.max_num_voxels
        stored = (has_voxel & (place_of < room)).nonzero()[:, 0]
        voxels = pc.new_zeros(len(kept_runs), room, pc.shape[1], dtype=torch.float32)
        voxels[voxel_of[stored], place_of[stored]] = pc[points[stored]].float()
        counts = lengths[kept_runs].clamp(max=room).int()
        if empty_mean:
            is_used = torch.arange(room, device=pc.device) < counts[:, None]
            voxels = voxels.where(is_used[..., None], voxels.sum(dim=1, keepdim=True) / counts[:, None, None])
        ids = points.new_full((len(pc),), -1)
        ids[points] = voxel_of.where(has_voxel, -1)
        return voxels, cells[order[starts[kept_runs]]].int(), counts, ids

    def _bin(self, pc: Tensor) -> tuple[Tensor, Tensor]:
        """The points that lie in the grid, and their cells."""
        lower, size, grid = pc.new_tensor([self.coors_range[: self.ndim], self.vsize, self.grid_size])
        cells = ((pc[:, : self.ndim].flip(1) - lower) / size).floor()
        points = ((cells >= 0) & (cells < grid)).all(dim=1).nonzero()[:, 0]
        return points, cells[points].long()


def gather_features_by_pc_voxel_id(seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0) -> Tensor:
    """Each point's row of the voxels' features, or `invalid_value` for a point without a voxel."""
    invalid = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat([seg_res_features, invalid])[pc_voxel_id.to(seg_res_features.device)]
