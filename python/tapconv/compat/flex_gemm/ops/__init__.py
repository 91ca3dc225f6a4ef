"""FlexGEMM's operations. A `shape` is that of the dense tensor: `[batch, channels, *spatial_shape]`."""

from tapconv.compat.flex_gemm.ops import grid_sample, serialize, spconv

__all__ = ["grid_sample", "serialize", "spconv"]
