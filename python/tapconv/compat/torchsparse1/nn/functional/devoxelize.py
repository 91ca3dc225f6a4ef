"""From voxels to points."""

from torch import Tensor

from tapconv.compat._torchsparse.points import spdevoxelize, trilinear_weights

__all__ = ["calc_ti_weights", "spdevoxelize"]


def calc_ti_weights(coords: Tensor, idx_query: Tensor, scale: float = 1) -> Tensor:
    """`idx_query` and the result are `[8, N]`."""
    return trilinear_weights(coords, idx_query.T, scale).T.contiguous()
