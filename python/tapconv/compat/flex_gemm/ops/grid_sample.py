"""Sampling a sparse tensor at points."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tapconv import functional
from tapconv.compat.flex_gemm._shapes import blank_in


def set_hashmap_ratio(ratio: float) -> None:
    """Has no effect: tapconv sizes its own tables."""


def grid_sample_3d(
    feats: Tensor, coords: Tensor, shape: Sequence[int], grid: Tensor, mode: str = "trilinear"
) -> Tensor:
    """`[B, L, C]`: the features at `grid` `[B, L, 3]`, which is in voxels. See `tapconv.functional.sample`."""
    if mode not in ("trilinear", "nearest"):
        raise ValueError(f"mode must be trilinear or nearest, not {mode!r}")
    if grid.ndim != 3 or grid.shape[2] != 3:
        raise ValueError(f"grid must be [B, L, 3], not {list(grid.shape)}")
    positions = grid.detach().to(torch.promote_types(grid.dtype, torch.float32))
    if mode == "nearest":
        positions = positions.trunc()  # So that, as in FlexGEMM, a point just below zero reads the first cell.
    samples = torch.arange(len(grid), dtype=positions.dtype, device=grid.device).view(-1, 1, 1)
    points = torch.cat([samples.expand(-1, grid.shape[1], 1), positions], dim=2)
    x = blank_in(coords, shape[-3:], None).with_features(feats)
    return functional.sample(x, points, "linear" if mode == "trilinear" else mode)
