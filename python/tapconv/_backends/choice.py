"""Which back end a device uses: the native one if it passes a probe there, and otherwise the portable one."""

import contextlib
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.compiler import is_compiling

from tapconv import _settings
from tapconv._backends import dense, native, pytorch, traced
from tapconv._backends.interface import Backend, DenseBackend, Layer, Map
from tapconv._backends.pytorch import dense as portable_dense
from tapconv._tracing import is_tracing

# It has only the forward passes, which is all that anything asks of it. Its operators do the work of autograd functions
# and of the caches in `Sites`.
TRACED: Any = traced

_chosen: dict[torch.device, Backend] = {}
# What the probe found on each device: why the native back end cannot serve it, or None.
_faults: dict[torch.device, str | None] = {}
_warned: set[torch.device] = set()
_probing = threading.Lock()
_is_jit_tracing = getattr(torch._C, "_is_tracing", lambda: False)  # PyTorch is retiring TorchScript.


def set_conv_backend(name: str | None) -> None:
    """Chooses what carries out every operation but attention, from now on and on all devices.

    Args:
        name: `native`, the compiled library; `pytorch`, plain PyTorch operations; or `auto`, the first where it works
            and the second elsewhere. With None, `SPARSE_CONV_BACKEND` decides again.
    """
    _settings.conv_backend.set(name)
    _chosen.clear()


def conv_backend(device: torch.device | str) -> str:
    """The back end that `device` uses, `native` or `pytorch`. Asking counts as the device's first use."""
    return for_values(torch.empty(0, device=device).device).NAME


def for_device(device: torch.device) -> Backend:
    """`device` is a tensor's, which has an index if it can."""
    if not is_compiling() and not _is_jit_tracing() and (chosen := _chosen.get(device)) is not None:
        return chosen  # Without two calls, which a small layer would feel.
    backend: Backend = TRACED if is_tracing() else for_values(device)
    return backend


def for_values(device: torch.device) -> Backend:
    """Never `TRACED`: for what a tracer cannot follow, and within autograd functions and operators."""
    if _is_jit_tracing():  # It would record the allocation of a result, but not what fills it.
        raise RuntimeError("tapconv's operations cannot be recorded by torch.jit.trace: use torch.export")
    return _chosen.get(device) or _choose(device)


def dense_of(backend: Backend) -> DenseBackend:
    return dense if backend is native else portable_dense if backend is pytorch else TRACED


def for_map(map: Map) -> Backend:
    """A map stays with the back end that built it, so a backward pass survives a change of choice."""
    return native if type(map) is native.Map else TRACED if isinstance(map, traced.Map) else pytorch


def is_capturing(device: torch.device) -> bool:
    """Whether the device's current stream is being captured in a CUDA graph."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _choose(device: torch.device) -> Backend:
    if device.type == "meta":
        raise ValueError("tensors must have values, so they cannot be on the meta device")
    wanted = _settings.conv_backend.get()
    if wanted != "pytorch" and device not in _faults:
        fault = _known_fault(device)
        if fault is None and is_capturing(device):
            return native  # A capture cannot read results back, so the probe is left to the next use outside one.
        with _probing:
            if device not in _faults:
                _faults[device] = fault or _probe(device)

    fault = None if wanted == "pytorch" else _faults[device]
    if fault is not None and wanted == "native":
        raise RuntimeError(f"tapconv's native back end was asked for, but it does not work on {device}: {fault}")
    backend: Backend = native if wanted != "pytorch" and fault is None else pytorch
    _chosen[device] = backend
    if _settings.debug.get() == "1":
        print(f"tapconv: {device} uses the {backend.NAME} back end", file=sys.stderr)
    if fault is not None and device not in _warned:
        _warned.add(device)
        warnings.warn(f"tapconv falls back to its slower pytorch back end on {device}: {fault}", stacklevel=3)
    return backend


def _known_fault(device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
        return "the native one serves only CPUs and NVIDIA GPUs"
    if device.type == "cuda" and not native.cuda_architectures():
        return "this build was made without nvcc; reinstall it with nvcc on the PATH"
    return None


def _probe(device: torch.device) -> str | None:
    # The probe must not meet the caller's default device, modes or function transforms. A new thread would be free of
    # them too, but Python may refuse to start one once the main thread has ended.
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        native.force(),
        _allowing_waits(device),
    ):
        return _try_convolution(device)


@contextlib.contextmanager
def _allowing_waits(device: torch.device) -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


def _try_convolution(device: torch.device) -> str | None:
    """Three neighbouring sites, with small integers that every precision multiplies exactly."""
    coords = torch.tensor([[0, 0], [0, 1], [0, 2]], dtype=torch.int32)
    features = (torch.arange(3 * 8) % 5 - 2).view(3, 8)
    weight = (torch.arange(8 * 3 * 8) % 7 - 3).view(8, 3, 8)
    windows = torch.nn.functional.pad(features, (0, 0, 1, 1)).unfold(0, 3, 1)
    expected = (windows.transpose(1, 2)[:, None] * weight).sum((2, 3))
    try:
        layer = Layer(native.submanifold_map(coords.to(device), (3,), (3,), (1,), False))
        output = native.conv(layer, features.to(device, torch.float32), weight.to(device, torch.float32), None)
        if (output.device, output.dtype) != (device, torch.float32):
            return f"a test convolution in float32 gave {output.dtype} on {output.device}"
        return None if output.tolist() == expected.tolist() else "a test convolution gave wrong values"
    except (torch.cuda.OutOfMemoryError, MemoryError):
        raise  # That may pass, so nothing is concluded from it.
    except Exception as error:
        return f"a test convolution failed: {error}"
