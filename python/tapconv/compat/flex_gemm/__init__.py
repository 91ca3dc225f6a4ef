"""The adapter for FlexGEMM, with the additions of its Triton-only branch and of its Apple port."""

from tapconv.compat.flex_gemm import kernels, ops
from tapconv.compat.flex_gemm.ops.grid_sample import grid_sample_3d
from tapconv.compat.flex_gemm.ops.spconv import (
    sparse_submanifold_conv,
    sparse_submanifold_conv3d,
    sparse_submanifold_conv_any_offset,
)

__all__ = [
    "grid_sample_3d",
    "kernels",
    "ops",
    "sparse_submanifold_conv",
    "sparse_submanifold_conv3d",
    "sparse_submanifold_conv_any_offset",
]
