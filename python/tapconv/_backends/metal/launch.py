"""Compiling and launching kernels through `torch.mps.compile_shader`."""

import contextlib
import contextvars
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

DEVICE_TYPE = "mps"
KERNELS = Path(__file__).parent / "kernels"
ELEMENTS = {torch.float16: "half", torch.bfloat16: "bfloat", torch.float32: "float"}
THREADS = 128  # `kThreads` in common.h.
_SIMD_WIDTH = 32

# macOS ends a command buffer that keeps the GPU from the display, and PyTorch puts all our launches in one until
# something waits. So the host waits after this much work, counted in multiply-adds: 70 GFLOP.
_MOST_QUEUED = 2**35
ACCESS = 64  # What one scattered access to memory counts as.
_queued = 0

# A tensor, a placeholder for one, an int, a float, or a struct of ints.
Argument: TypeAlias = Tensor | int | float | Sequence[int] | None

_poisoning = contextvars.ContextVar("poisoning", default=False)


class Kernel(NamedTuple):
    file: str
    name: str
    dtype: torch.dtype | None = None  # Of the features, if the file has any.

    def run_jobs(self, jobs: int, cost: int, *arguments: Argument) -> None:
        """A threadgroup for each job, which takes at most `cost`. Tensors must be contiguous."""
        global _queued
        function = _function(self)
        device = next(argument.device for argument in arguments if isinstance(argument, Tensor))
        values = [_bindable(argument, device) for argument in arguments]
        # PyTorch would pass Python's integers in 64 bits. The number of the first job is appended to each launch.
        casts = {i: "int32" for i, value in enumerate([*values, 0]) if not isinstance(value, (Tensor, float))}
        most = max(1, _MOST_QUEUED // max(cost, 1))
        for first in range(0, jobs, most):
            count = min(most, jobs - first)
            if _queued + count * cost > _MOST_QUEUED:
                torch.mps.synchronize()
                _queued = 0
            _queued += count * cost
            function(*values, first, threads=count * THREADS, group_size=THREADS, arg_casts=casts)

    def run_items(self, items: int, accesses: int, *arguments: Argument) -> None:
        """A thread for each item, which accesses memory about that many times."""
        self.run_jobs(ceil_div(items, THREADS), THREADS * accesses * ACCESS, *arguments)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Memory for a kernel to write."""
    result = like.new_empty(shape, dtype=dtype)
    return result.fill_(torch.nan if dtype.is_floating_point else 0) if _poisoning.get() else result


@contextlib.contextmanager
def poisoning() -> Iterator[None]:
    """Makes `empty` give NaN, so that what a kernel leaves unwritten shows. Integers are 0, a harmless wrong row."""
    token = _poisoning.set(True)
    try:
        yield
    finally:
        _poisoning.reset(token)


def source_of(file: str, dtype: torch.dtype | None) -> str:
    """Metal compiles one string, so our headers are pasted into it. They do not include each other."""

    def read(name: str) -> str:
        return (KERNELS / name).read_text("ascii")

    source = re.sub(r'^#include "(.+)"$', lambda line: read(line[1]), read(f"{file}.metal"), flags=re.MULTILINE)
    return source if dtype is None else f"#define TAPCONV_ELEMENT {ELEMENTS[dtype]}\n{source}"


@functools.cache
def _library(file: str, dtype: torch.dtype | None) -> Any:
    """Each dtype has its own, so that a system without bfloat16 still has the others."""
    return torch.mps.compile_shader(source_of(file, dtype))


@functools.cache
def _function(kernel: Kernel) -> Any:
    function = getattr(_library(kernel.file, kernel.dtype), kernel.name)
    width, most = function.thread_execution_width, function.max_threads_per_threadgroup
    if width != _SIMD_WIDTH or most < THREADS:
        raise RuntimeError(
            f"{kernel.name} needs {THREADS} threads in simdgroups of {_SIMD_WIDTH}, "
            f"but this GPU gives it {most} in simdgroups of {width}"
        )
    return function


def _bindable(argument: Argument, device: torch.device) -> Argument:
    """PyTorch refuses None, and has no buffer for an empty tensor."""
    if argument is None or (isinstance(argument, Tensor) and argument.numel() == 0):
        return torch.empty(1, dtype=torch.int64, device=device)
    return argument
