"""As in xformers, `tiled_matmul` here is the function, although a module has the same name."""

from tapconv.compat.xformers.ops import fmha
from tapconv.compat.xformers.ops.fmha import memory_efficient_attention
from tapconv.compat.xformers.ops.tiled_matmul import tiled_matmul

__all__ = ["fmha", "memory_efficient_attention", "tiled_matmul"]
