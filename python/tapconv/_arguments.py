"""Conventions for arguments that several public functions share."""

import operator
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


def require_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def autocast(tensor: Tensor) -> Tensor:
    """The tensor as autocast hands it to one of PyTorch's own convolutions or products."""
    device_type = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype is not torch.float64
    if eligible and torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        return tensor.to(torch.get_autocast_dtype(device_type))
    return tensor


def positive_ints(values: Iterable[int], name: str, allow_zero: bool = False) -> tuple[int, ...]:
    try:
        result = tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{name} must hold integers, not {values!r}") from None
    if result and min(result) < (0 if allow_zero else 1):
        raise ValueError(f"{name} must be {'zero or ' if allow_zero else ''}positive, not {result}")
    return result


def per_axis(value: int | Sequence[int], dimensions: int, name: str, allow_zero: bool = False) -> tuple[int, ...]:
    """A positive integer for each axis, from either that or a single one for all."""
    if type(value) is int and value > 0:  # The usual cases are spared the slower test for `Iterable`.
        return (value,) * dimensions
    values = value if type(value) is tuple or isinstance(value, Iterable) else (value,) * dimensions
    result = positive_ints(values, name, allow_zero)
    if len(result) != dimensions:
        raise ValueError(f"{name} must be one integer or {dimensions}, not {result}")
    return result


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """What autocast casts to on this type of device, if it is on."""
    try:
        return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
    except RuntimeError:  # This type has no autocast.
        return None
