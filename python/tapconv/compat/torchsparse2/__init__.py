"""The adapter for torchsparse 2.x, as of 2.1."""

from tapconv.compat.torchsparse2 import backend, backends, nn, utils
from tapconv.compat.torchsparse2.tensor import PointTensor, SparseTensor, cat

__all__ = ["PointTensor", "SparseTensor", "backend", "backends", "cat", "nn", "utils"]
__version__ = "2.1.0"
