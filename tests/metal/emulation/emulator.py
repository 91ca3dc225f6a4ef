"""A stand-in for `torch.mps.compile_shader` that takes CPU tensors.

It binds arguments by the rules of PyTorch's torch/csrc/mps/Module.cpp, and refuses whatever that would refuse or would
pass on wrongly in silence.
"""

import collections
import ctypes
import os
import struct
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import Any

import numpy as np
import torch

from emulation.compiler import Parameter, kernels_in, program_for

THREADS = 128  # `kThreads` in runner.cpp.
_MOST_BUFFERS, _MOST_BYTES = 31, 4096  # Metal's limits on a kernel's buffers, and on one that is passed by value.
_OPTIONS = {
    "ASAN_OPTIONS": "detect_stack_use_after_return=0:redzone=512:quarantine_size_mb=16",
    "TSAN_OPTIONS": "halt_on_error=1",
}


class KernelFault(BaseException):
    """What a sanitizer or the runner found. It is no `Exception`, so that the back end's guard cannot hide it."""


class Emulator:
    def __init__(self, sanitizer: str) -> None:
        self.sanitizer = sanitizer
        self.launches: collections.Counter[str] = collections.Counter()
        self._processes: list[_Process] = []

    def compile_shader(self, source: str) -> "_Library":
        self._processes.append(process := _Process(program_for(source, self.sanitizer)))
        kernels = enumerate(kernels_in(source).items())
        return _Library({name: _Kernel(self, process, which, name, types) for which, (name, types) in kernels})

    def close(self) -> None:
        while self._processes:
            self._processes.pop().close()


class _Process:
    def __init__(self, program: Path) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        self._process: Any = subprocess.Popen([program], env=os.environ | _OPTIONS, **pipes)  # type: ignore[call-overload]
        self._lock = threading.Lock()

    def launch(self, kernel: int, groups: int, buffers: list[Any], written: list[bool]) -> None:
        parts = [struct.pack("3Q", kernel, groups, len(buffers))]
        for buffer, is_written in zip(buffers, written, strict=True):
            parts += [struct.pack("2Q", len(buffer), is_written), buffer]
        results = [buffer for buffer, is_written in zip(buffers, written, strict=True) if is_written]
        with self._lock:
            try:
                self._process.stdin.write(b"".join(parts))
                self._process.stdin.flush()
                if all(self._process.stdout.readinto(result) == len(result) for result in results):
                    return
            except BrokenPipeError:
                pass
            status = self._process.wait()
            self._errors.seek(0)
            raise KernelFault(f"exit status {status}\n{self._errors.read().decode()}")

    def close(self) -> None:
        self._process.communicate()
        self._errors.close()


class _Kernel:
    thread_execution_width = 32
    max_threads_per_threadgroup = THREADS

    def __init__(
        self, emulator: Emulator, process: _Process, which: int, name: str, parameters: list[Parameter]
    ) -> None:
        self._emulator, self._process, self._which, self._name = emulator, process, which, name
        self._buffers = [parameter for parameter in parameters if not parameter.attribute]

    def __call__(self, *arguments: Any, threads: int, group_size: int, arg_casts: dict[int, str]) -> None:
        _require(len(arguments) == len(self._buffers) <= _MOST_BUFFERS, f"{self._name} got {len(arguments)} arguments")
        # Metal would make the last threadgroup smaller, which kernels with barriers cannot bear.
        _require(group_size == THREADS and threads % THREADS == 0, f"{threads} threads in groups of {group_size}")
        _require(0 < threads < 2**32, f"{threads} threads")
        pairs = enumerate(zip(arguments, self._buffers, strict=True))
        buffers = [_bound(argument, parameter, arg_casts.get(place)) for place, (argument, parameter) in pairs]
        self._emulator.launches[self._name] += 1
        self._process.launch(self._which, threads // THREADS, buffers, [each.is_written for each in self._buffers])


class _Library:
    def __init__(self, kernels: dict[str, _Kernel]) -> None:
        vars(self).update(kernels)


def _bound(argument: Any, parameter: Parameter, cast: str | None) -> Any:
    if isinstance(argument, torch.Tensor):  # PyTorch passes only the address, and knows nothing of the parameter.
        _require("device " in parameter.type, f"a tensor for {parameter.type}")
        _require(argument.numel() > 0 and argument.data_ptr() != 0, "a tensor without memory")
        _require(argument.is_contiguous() and not argument.is_neg(), "a tensor whose memory is not its values")
        return (ctypes.c_char * argument.nbytes).from_address(argument.data_ptr())

    _require(parameter.type.startswith("constant "), f"{argument!r} for {parameter.type}")
    values = list(argument) if isinstance(argument, (list, tuple)) else [argument]
    _require(bool(values) and isinstance(values[0], (int, float)), f"PyTorch cannot pass {argument!r}")
    _require(all(type(value) is type(values[0]) for value in values), f"{argument!r} mixes types")
    dtype = np.dtype(cast or ("float32" if isinstance(values[0], float) else "int64"))
    _require(dtype == ("float32" if "float" in parameter.type else "int32"), f"{dtype} for {parameter.type}")
    _require(dtype.kind == "f" or all(-(2**31) <= value < 2**31 for value in values), f"{argument!r} would wrap")
    _require(len(values) * dtype.itemsize <= _MOST_BYTES, "too many bytes to pass by value")
    return np.array(values, dtype).tobytes()


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise KernelFault(fault)
