"""As in xformers, `tiled_matmul` here is the function, although a module has the same name."""

from tapconv.compat.xformers.ops.tiled_matmul import tiled_matmul

__all__ = ["tiled_matmul"]
