"""Refusing what the native back end refuses, in its words.

Its rules are not written a second time. Each operation first makes its call on the library with stand-ins, which lie on
the CPU and have no rows, so that there is nothing to compute. That leaves devices, row counts and overlaps to check.
"""

import torch
from torch import Tensor


def without_rows(tensor: Tensor) -> Tensor:
    return torch.empty((0, *tensor.shape[1:]), dtype=tensor.dtype, device="cpu")


def without_values(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """For an operand that has no rows to leave out."""
    return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="cpu")


def require_device(tensor: Tensor, name: str, other: Tensor, other_name: str) -> None:
    if tensor.device != other.device:
        raise ValueError(f"{name} is on {tensor.device}, but {other_name} is on {other.device}")


def require_vector(tensor: Tensor, name: str, length: int) -> None:
    if tensor.shape != (length,):
        raise ValueError(f"{name} must have shape [{length}], not {list(tensor.shape)}")
