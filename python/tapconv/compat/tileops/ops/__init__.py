"""TileOPs's operators."""

from tapconv.compat.tileops.ops import convolution
from tapconv.compat.tileops.ops.convolution import *  # noqa: F403

__all__ = ["convolution"]
__all__ += convolution.__all__
