"""Telling an eager call from one that `torch.compile` or `torch.export` is tracing."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

_T = TypeVar("_T")


def is_tracing() -> bool:
    # `is_compiling` is also true for other threads, and for operators that the compiler runs on real tensors.
    return is_compiling() and (
        is_dynamo_compiling() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    )


def untraced(function: Callable[..., _T]) -> Callable[..., _T]:
    """For a function that reads values back: `torch.compile` breaks its graph there, and compiles nothing within."""
    return cast(Callable[..., _T], torch.compiler.disable(function)) if is_dynamo_compiling() else function


def memoized(function: Callable[..., _T]) -> Callable[..., _T]:
    """For a pure function of shapes and options, which a small layer cannot afford to work out on every call."""
    cached = functools.lru_cache(maxsize=1024, typed=True)(function)

    def call(*arguments: Any) -> _T:
        if is_compiling():  # Symbolic sizes cannot be keys.
            return function(*arguments)
        try:
            return cached(*arguments)
        except TypeError:
            pass  # Nor can a list. Any other fault is found again.
        try:
            return cached(*[tuple(value) if isinstance(value, list) else value for value in arguments])
        except TypeError:
            return function(*arguments)

    return call
