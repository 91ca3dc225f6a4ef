"""The adapter for torchsparse 1.4."""

from tapconv.compat._torchsparse.tensor import cat
from tapconv.compat.torchsparse1 import nn, utils
from tapconv.compat.torchsparse1.tensor import PointTensor, SparseTensor

__all__ = ["PointTensor", "SparseTensor", "cat", "nn", "utils"]
__version__ = "1.4.0"
