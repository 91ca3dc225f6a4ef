"""The adapter for FlexGEMM, with the additions of its Triton-only branch and of its Apple port."""

from tapconv.compat.flex_gemm import config, kernels, nn, ops
from tapconv.compat.flex_gemm.ops import *  # noqa: F403
from tapconv.compat.flex_gemm.ops.grid_sample import grid_sample_3d
from tapconv.compat.flex_gemm.ops.spconv import (
    sparse_submanifold_conv,
    sparse_submanifold_conv3d,
    sparse_submanifold_conv_any_offset,
)

__all__ = [
    "config",
    "grid_sample_3d",
    "kernels",
    "nn",
    "ops",
    "sparse_submanifold_conv",
    "sparse_submanifold_conv3d",
    "sparse_submanifold_conv_any_offset",
]
__all__ += ops.__all__
