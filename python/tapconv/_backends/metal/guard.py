"""Lets kernels run only once they have passed a trial on this GPU.

They have been tested in emulation alone, and Apple's compiler and GPUs differ from one system to the next.
"""

import functools
import threading
import warnings
from collections.abc import Callable

import torch

from tapconv import _settings
from tapconv._backends.choice import out_of_sight
from tapconv._backends.metal import launch, trials

_TRIALS: dict[str, Callable[..., None]] = {
    "maps": trials.try_maps,
    "site creation": trials.try_sites,
    "convolution": trials.try_conv,
    "convolution's gradients": trials.try_conv_grads,
}

# By subject and any dtype: why the kernels cannot be used, or None.
_faults: dict[str, str | None] = {}
_warned: set[str] = set()
_trying = threading.Lock()


def admits(subject: str, device: torch.device, dtype: torch.dtype | None = None) -> bool:
    """If not, it warns the first time, or raises if the native back end was asked for."""
    name = subject if dtype is None else f"{subject} in {str(dtype).removeprefix('torch.')}"
    if name not in _faults:
        with _trying:
            if name not in _faults:
                trial = _TRIALS[subject] if dtype is None else functools.partial(_TRIALS[subject], dtype=dtype)
                _faults[name] = _fault_of(trial, device)
    if (fault := _faults[name]) is None:
        return True
    if _settings.conv_backend.get() == "native":
        raise RuntimeError(
            f"tapconv's native back end was asked for, but it does not work for {name} on {device}: {fault}"
        )
    if name not in _warned:
        _warned.add(name)
        warnings.warn(f"tapconv falls back to its pytorch back end for {name} on {device}: {fault}", stacklevel=2)
    return False


def refusals() -> list[str]:
    """The work that has failed its trial so far."""
    return [name for name, fault in _faults.items() if fault is not None]


def _fault_of(trial: Callable[[torch.device], None], device: torch.device) -> str | None:
    try:
        with out_of_sight(), launch.poisoning():
            trial(device)
    except Exception as error:
        if isinstance(error, MemoryError) or "out of memory" in str(error):  # MPS has no type for this error.
            raise  # That may pass, so nothing is concluded from it.
        return f"the Metal kernels failed their trial: {error}"
    return None
