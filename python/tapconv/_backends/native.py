"""The options with which the compiled library is called."""

import contextlib
from collections.abc import Iterator

import torch

from tapconv import _core

_forced: tuple[str, int] = "", 0  # The kernel and the splits.

# Where `fp32_precision` exists it reflects both switches, and reading `allow_tf32` raises once the two are mixed.
# `torch.backends.cuda.matmul` takes a microsecond to come to the same getters.
_get_fp32_precision = getattr(torch._C, "_get_fp32_precision_getter", None)
_CUDNN_CONV = getattr(torch.backends.cudnn, "conv", None)


@contextlib.contextmanager
def force(kernel: str = "", splits: int = 0) -> Iterator[None]:
    """For tests and tuning: prefers the kernels whose names start with `kernel`, and divides each sum into `splits`.

    It holds for the whole process, because autograd runs a GPU's backward pass on a thread of its own.
    """
    global _forced
    previous, _forced = _forced, (kernel, splits)
    try:
        yield
    finally:
        _forced = previous


def kernel_names(device: torch.device | str) -> list[str]:
    """The convolution kernels that `device` can run, the preferred family first."""
    device = torch.device(device)
    if device.type == "cpu":
        return _core.kernel_names(-1)
    if device.type == "cuda":
        return _core.kernel_names(torch.cuda.current_device() if device.index is None else device.index)
    raise ValueError(f"device must be the CPU or a CUDA device, not {device}")


def forced_splits() -> int:
    return _forced[1]


def matmul_options(dtype: torch.dtype) -> tuple[bool, str, int]:
    """Whether TF32 is allowed, the kernel and the splits. Sparse layers follow PyTorch's switch for products too."""
    kernel, splits = _forced
    if dtype is not torch.float32:
        return False, kernel, splits
    if _get_fp32_precision is None:
        return torch._C._get_cublas_allow_tf32(), kernel, splits
    return _get_fp32_precision("cuda", "matmul") == "tf32", kernel, splits


def dense_options(dtype: torch.dtype, kernel: str = "") -> tuple[bool, str, int]:
    """The same by cuDNN's switch. A kernel that is forced comes before the given one."""
    tf32 = dtype is torch.float32 and (
        torch.backends.cudnn.allow_tf32 if _CUDNN_CONV is None else _CUDNN_CONV.fp32_precision == "tf32"
    )
    return tf32, _forced[0] or kernel, _forced[1]
