"""Timing and accuracy, as the command line and the benchmarks measure them."""

import contextlib
import platform
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from tapconv import _core, _settings
from tapconv._backends.choice import choice_for, set_conv_backend
from tapconv._testing import reference

Work = Callable[[], object]


class Precision(NamedTuple):
    dtype: torch.dtype
    allow_tf32: bool
    tolerance: float  # of `worst_error`: a few roundings of the narrowest type involved

    @contextlib.contextmanager
    def switches(self) -> Iterator[None]:
        """Sets PyTorch's TF32 switch, which tapconv follows."""
        previous = torch.backends.cuda.matmul.allow_tf32
        torch.backends.cuda.matmul.allow_tf32 = self.allow_tf32
        try:
            yield
        finally:
            torch.backends.cuda.matmul.allow_tf32 = previous


PRECISIONS = {
    "fp16": Precision(torch.float16, False, 4e-3),
    "bf16": Precision(torch.bfloat16, False, 3e-2),
    "tf32": Precision(torch.float32, True, 1e-2),
    "fp32": Precision(torch.float32, False, 2e-4),
}
DEFAULT_PRECISIONS = {"cuda": "fp16", "mps": "fp16", "cpu": "fp32"}
RESULT_NAMES = ("output", "input_grad", "weight_grad", "bias_grad")


def reference_device(device: torch.device) -> torch.device:
    """Where the float64 results for this device are computed. MPS has no float64."""
    return torch.device("cpu") if device.type == "mps" else device


def in_float64(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(reference_device(tensor.device)).double()


def reference_results(
    map: reference.Map, operands: Sequence[torch.Tensor], output_grad: torch.Tensor | None = None
) -> tuple[torch.Tensor, ...]:
    """The float64 output for these features, weight and bias and, given `output_grad`, their gradients."""
    features, weight, bias = (in_float64(x.detach()).requires_grad_(output_grad is not None) for x in operands)
    output = reference.conv(map, features, weight, bias)
    if output_grad is None:
        return (output,)
    return (output.detach(), *torch.autograd.grad(output, (features, weight, bias), in_float64(output_grad)))


@torch.no_grad()
def worst_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest error of any element, relative to that element plus the root mean square of them all.

    A single wrong row shows, which it would not in a norm. The second term excuses sums that cancel.
    """
    scale = expected.abs() + expected.square().mean().sqrt() + torch.finfo(expected.dtype).tiny
    return float(((result.to(expected.device) - expected).abs() / scale).max())


def worst_errors(results: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> dict[str, float]:
    """`worst_error` of each of `reference_results`, by name."""
    return {RESULT_NAMES[i]: worst_error(*pair) for i, pair in enumerate(zip(results, expected, strict=True))}


def choose_device(name: str | None) -> torch.device:
    """The named device, if tapconv can use it, or else a CUDA GPU if there is one."""
    gpus = torch.cuda.device_count() if _core.cuda_architectures() else 0
    if name is None:
        return torch.device("cuda" if gpus else "cpu")
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", name):
        raise ValueError(f"the device must be cpu, mps, cuda or cuda:N, not {name!r}")
    if name == "mps" and not torch.backends.mps.is_available():
        raise ValueError("cannot use mps: PyTorch sees no Apple GPU")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= gpus:
        cause = f"PyTorch sees {gpus} GPUs" if _core.cuda_architectures() else "tapconv was built without nvcc"
        raise ValueError(f"cannot use {name}: {cause}")
    return device


def uses_metal(device: torch.device) -> bool:
    return choice_for(torch.empty(0, device=device).device).metal


@contextlib.contextmanager
def falling_back() -> Iterator[None]:
    """Runs everything on the `pytorch` back end."""
    previous = _settings.conv_backend.get()
    set_conv_backend("pytorch")
    try:
        yield
    finally:
        set_conv_backend(None)
        if _settings.conv_backend.get() != previous:
            set_conv_backend(previous)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if platform.system() == "Darwin":  # One chip has both the CPU and the GPU.
        return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.+)", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    return model[1] if model else platform.machine()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


def batch_ms(work: Work, device: torch.device, calls: int = 1) -> float:
    """Wall time per call of `calls` back-to-back calls, from an idle device to an idle device."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        work()
    synchronize(device)
    return (time.perf_counter() - start) * 1e3 / calls


def wall_ms(work: Work, device: torch.device, batches: int = 5, least_batch_ms: float = 20) -> float:
    """The median of `batch_ms` over batches long enough to hide the wait at their end, after a warm-up."""
    work()
    calls = 1 + int(least_batch_ms / batch_ms(work, device))
    return statistics.median(batch_ms(work, device, calls) for _ in range(batches))
