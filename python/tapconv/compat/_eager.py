"""Keeping Dynamo out of code that decides by a tensor's identity and version, which it does not follow."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch._compile import _disable_dynamo
from torch.compiler import is_dynamo_compiling

_P = ParamSpec("_P")
_T = TypeVar("_T")


def eager(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """`torch.compiler.disable`, except that it does not import Dynamo, which takes seconds."""
    disabled = _disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        # Dynamo may have skipped this frame, and would still compile the next.
        return (disabled if is_dynamo_compiling() or "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call
