"""The array type that spconv's voxelisers take and return, and the names of its fused activations."""

import enum
from typing import Any

import numpy as np
import numpy.typing as npt


class gemm:
    class Activation(enum.Enum):
        None_ = 0
        ReLU = 1
        Sigmoid = 2
        LeakyReLU = 3


class Tensor:
    """A view of a NumPy array."""

    def __init__(self, array: npt.NDArray[Any]) -> None:
        self._array = array

    @property
    def shape(self) -> list[int]:
        return list(self._array.shape)

    @property
    def ndim(self) -> int:
        return self._array.ndim

    def dim(self, axis: int) -> int:
        return int(self._array.shape[axis])

    def cpu(self) -> "Tensor":
        return self

    def numpy(self) -> npt.NDArray[Any]:
        return self._array.copy()

    def numpy_view(self) -> npt.NDArray[Any]:
        return self._array


def from_numpy(array: npt.NDArray[Any]) -> Tensor:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"array must be a NumPy array, not {type(array).__name__}")
    return Tensor(array)
