"""The array type that spconv's voxelisers take and return, and the names of its fused activations."""

import enum
from typing import Any

import numpy as np
import numpy.typing as npt
import torch


class gemm:
    class Activation(enum.Enum):
        None_ = 0
        ReLU = 1
        Sigmoid = 2
        LeakyReLU = 3


class Tensor:
    """A view of a NumPy array, or of a tensor on any device."""

    def __init__(self, array: npt.NDArray[Any] | torch.Tensor) -> None:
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
        return Tensor(self._array.cpu()) if isinstance(self._array, torch.Tensor) else self

    def cuda(self, stream: int = 0) -> "Tensor":
        return Tensor(self._torch().cuda())

    def numpy(self) -> npt.NDArray[Any]:
        return self.cpu().numpy_view().copy()

    def numpy_view(self) -> npt.NDArray[Any]:
        return self._array.numpy() if isinstance(self._array, torch.Tensor) else self._array

    def _torch(self) -> torch.Tensor:
        """An array is copied, since PyTorch takes neither read-only memory nor negative strides."""
        return self._array if isinstance(self._array, torch.Tensor) else torch.from_numpy(self._array.copy())


def from_numpy(array: npt.NDArray[Any]) -> Tensor:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"array must be a NumPy array, not {type(array).__name__}")
    return Tensor(array)
