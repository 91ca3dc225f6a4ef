"""Which operations are native on a device: those that its back end supports, once that has passed a probe."""

import contextlib
import sys
import threading
import warnings
from collections.abc import Iterator

import torch

from tapconv import _core, _settings
from tapconv._backends.metal import launch


class Choice(dict[str, bool]):
    """Whether the compiled library runs each operation, by its C++ name, on one device.

    The others run in Python: on Metal kernels where the device and the operation have them, and else in PyTorch.
    """

    def __init__(self, device_type: str, name: str) -> None:
        self.device_type = device_type
        self.name = name
        self.metal = name == "native" and device_type == launch.DEVICE_TYPE

    def __missing__(self, operation: str) -> bool:
        compiled = self.name == "native" and not self.metal
        return self.setdefault(operation, compiled and _core.supports(self.device_type, operation))


_chosen: dict[torch.device, Choice] = {}
# What the probe found on each device: why the native back end cannot serve it, or None.
_faults: dict[torch.device, str | None] = {}
_warned: set[torch.device] = set()
_probing = threading.Lock()


def set_conv_backend(name: str | None) -> None:
    """Chooses what carries out every operation but attention, from now on and on all devices.

    Args:
        name: `native`, tapconv's own kernels; `pytorch`, plain PyTorch operations; or `auto`, the first where it works
            and the second elsewhere. With None, `SPARSE_CONV_BACKEND` decides again.
    """
    _settings.conv_backend.set(name)
    _chosen.clear()


def conv_backend(device: torch.device | str) -> str:
    """The back end that `device` uses, `native` or `pytorch`. Asking counts as the device's first use."""
    return choice_for(torch.empty(0, device=device).device).name


def choice_for(device: torch.device) -> Choice:
    """`device` is a tensor's, which has an index if it can."""
    chosen = _chosen.get(device)
    return _choose(device) if chosen is None else chosen


def is_capturing(device: torch.device) -> bool:
    """Whether the device's current stream is being captured in a CUDA graph."""
    if device.type != "cuda":
        return False
    if not torch._C._cuda_getCurrentRawStream(device.index):  # The default stream cannot be captured.
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def out_of_sight() -> Iterator[None]:
    """For a probe, which must not meet the caller's default device, modes or function transforms.

    A new thread would be free of them too, but Python may refuse to start one once the main thread has ended.
    """
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        yield


def _choose(device: torch.device) -> Choice:
    if device.type == "meta":  # The library checks such calls, and computes nothing.
        return _chosen.setdefault(device, Choice("meta", "native"))
    debug = _settings.debug.get() == "1"
    wanted = _settings.conv_backend.get()
    if wanted != "pytorch" and device not in _faults:
        fault = _known_fault(device)
        if fault is None and is_capturing(device):
            # A capture cannot read results back, so the probe is left to the next use outside one.
            return Choice(device.type, "native")
        with _probing:
            if device not in _faults:
                _faults[device] = fault or _probe(device)

    fault = None if wanted == "pytorch" else _faults[device]
    if fault is not None and wanted == "native":
        raise RuntimeError(f"tapconv's native back end was asked for, but it does not work on {device}: {fault}")
    choice = _chosen[device] = Choice(device.type, "native" if wanted != "pytorch" and fault is None else "pytorch")
    _core.print_plans(debug)
    if debug:
        print(f"tapconv: {device} uses the {choice.name} back end", file=sys.stderr)
    if fault is not None and device not in _warned:
        _warned.add(device)
        warnings.warn(f"tapconv falls back to its slower pytorch back end on {device}: {fault}", stacklevel=3)
    return choice


def _known_fault(device: torch.device) -> str | None:
    if device.type == launch.DEVICE_TYPE:
        return None if hasattr(torch.mps, "compile_shader") else "the Metal kernels need PyTorch 2.7 or later"
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
        return "the native one serves only CPUs and NVIDIA's and Apple's GPUs"
    if device.type == "cuda" and not _core.cuda_architectures():
        return "this build was made without nvcc; reinstall it with nvcc on the PATH"
    return None


def _probe(device: torch.device) -> str | None:
    if device.type == launch.DEVICE_TYPE:  # Its guard tries each kernel on that kernel's first use.
        return None
    with out_of_sight(), _allowing_waits(device):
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
        map = _core.submanifold_map(coords.to(device), (3,), (3,), (1,), False)
        operands = features.to(device, torch.float32), weight.to(device, torch.float32)
        output = _core.conv(map, *operands, None, None, ("none", 0), (1, _core.Algorithm.auto, False, "", 0))
        if (output.device, output.dtype) != (device, torch.float32):
            return f"a test convolution in float32 gave {output.dtype} on {output.device}"
        return None if output.tolist() == expected.tolist() else "a test convolution gave wrong values"
    except (torch.cuda.OutOfMemoryError, MemoryError):
        raise  # That may pass, so nothing is concluded from it.
    except Exception as error:
        return f"a test convolution failed: {error}"
