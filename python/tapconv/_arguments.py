"""Conventions for arguments that several public functions share."""

import operator
from collections.abc import Iterable, Sequence
from typing import SupportsInt

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tapconv._core import MAX_CHANNELS, MAX_ROWS
from tapconv._tracing import is_tracing

_INT64_MAX = 2**63 - 1


def require_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def require_size(name: str, rows: int = 0, channels: int = 0) -> None:
    """The library has the same limits, but sees an array only once it has been copied or allocated, which may fail."""
    if is_tracing():  # Comparing a symbolic size would constrain it.
        return
    if rows > MAX_ROWS:
        raise ValueError(f"{name} has {rows} rows, but the limit is {MAX_ROWS}")
    if channels > MAX_CHANNELS:
        raise ValueError(f"{name} has {channels} channels, but the limit is {MAX_CHANNELS}")


def may_autocast(tensor: Tensor) -> bool:
    """Rules autocast out much faster than `autocast_dtype`. PyTorch's test for all devices leaves MPS out."""
    return torch._C._is_any_autocast_enabled() or tensor.is_mps


def device_type(tensor: Tensor) -> str:
    return "cuda" if tensor.is_cuda else tensor.device.type  # PyTorch formats that string anew on each call.


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """What autocast casts to on the tensor's device, if it is on."""
    kind = device_type(tensor)
    # Dynamo cannot trace `is_autocast_available`.
    available = kind in ("cpu", "cuda") or torch.amp.autocast_mode.is_autocast_available(kind)
    return torch.get_autocast_dtype(kind) if available and torch.is_autocast_enabled(kind) else None


def autocast(tensor: Tensor) -> Tensor:
    """The tensor as autocast hands it to one of PyTorch's own convolutions or products."""
    dtype = autocast_dtype(tensor)
    return tensor.to(dtype) if dtype and tensor.is_floating_point() and tensor.dtype is not torch.float64 else tensor


def as_ints(values: Iterable[SupportsInt]) -> list[int]:
    """`tapconv.compile` knows this function: see `_graph/numpy_values.py`."""
    return [int(value) for value in values]


def _index(value: int) -> int:
    """`operator.index` would make a constant of a traced integer."""
    return value if type(value) is int else operator.index(value)


def positive_int(value: int, name: str, limit: int, allow_zero: bool = False) -> int:
    try:
        result = _index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if result < (0 if allow_zero else 1):
        raise ValueError(f"{name} must {'not be negative' if allow_zero else 'be positive'}, but is {result}")
    if result > limit:
        raise ValueError(f"{name} is {result}, but the limit is {limit}")
    return result


def checked_groups(groups: int) -> int:
    return positive_int(groups, "groups", MAX_CHANNELS)


def positive_ints(values: Iterable[int], name: str, allow_zero: bool = False) -> tuple[int, ...]:
    try:
        result = tuple(map(_index if is_dynamo_compiling() else operator.index, values))
    except TypeError:
        raise TypeError(f"{name} must hold integers, not {values!r}") from None
    if result and min(result) < (0 if allow_zero else 1):
        raise ValueError(f"{name} must be {'zero or ' if allow_zero else ''}positive, not {result}")
    if result and not is_tracing() and max(result) > _INT64_MAX:
        raise ValueError(f"{name} is {result}, which is beyond the limit of 64 bits")
    return result


def per_axis(value: int | Sequence[int], dimensions: int, name: str, allow_zero: bool = False) -> tuple[int, ...]:
    """A positive integer for each axis, from either that or a single one for all."""
    if type(value) is int and 0 < value <= _INT64_MAX:  # The usual cases are spared the slower test for `Iterable`.
        return (value,) * dimensions
    values = value if type(value) is tuple or isinstance(value, Iterable) else (value,) * dimensions
    result = positive_ints(values, name, allow_zero)
    if len(result) != dimensions:
        raise ValueError(f"{name} must be one integer or {dimensions}, not {result}")
    return result
