"""The adapter for the convolutions of TileOPs."""

from tapconv.compat.tileops import kernels, ops

__all__ = ["kernels", "ops"]
