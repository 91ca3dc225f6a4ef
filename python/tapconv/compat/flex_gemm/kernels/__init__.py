"""The entry points of FlexGEMM's compiled extension that clients call."""

from tapconv.compat.flex_gemm.kernels import cuda

__all__ = ["cuda"]
