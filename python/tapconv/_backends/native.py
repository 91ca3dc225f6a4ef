"""The compiled library as a `Backend`, on the CPU and on CUDA devices.

These functions, or their bindings, allocate the results and make the operands contiguous. The library checks the rest.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tapconv import _core
from tapconv._backends.direct import (
    decode_sites,
    encode_sites,
    find_corners,
    find_rows,
    from_dense,
    nonzero_sites,
    prune_sites,
    reduce,
    reduce_grad,
    to_dense,
)
from tapconv._backends.interface import Algorithm, Bounds, Form, Geometry, Gradients, Layer
from tapconv._core import Map, conv_map, count_pairs, cuda_architectures, reached_sites, submanifold_map

__all__ = [
    "NAME",
    "Algorithm",
    "Geometry",
    "Layer",
    "Map",
    "bias_grad",
    "check_sites",
    "conv",
    "conv_grads",
    "conv_map",
    "count_pairs",
    "cuda_architectures",
    "decode_sites",
    "encode_sites",
    "find_corners",
    "find_rows",
    "force",
    "from_dense",
    "kernel_names",
    "nonzero_sites",
    "prune_sites",
    "reached_sites",
    "reduce",
    "reduce_grad",
    "submanifold_map",
    "to_dense",
    "voxelize",
]

NAME = "native"

_forced_kernel = ""
_forced_splits = 0

# Where `fp32_precision` exists it reflects both switches, and reading `allow_tf32` raises once the two are mixed.
# `torch.backends.cuda.matmul` takes a microsecond to come to the same getters.
_get_fp32_precision = getattr(torch._C, "_get_fp32_precision_getter", None)


@contextlib.contextmanager
def force(kernel: str = "", splits: int = 0) -> Iterator[None]:
    """For tests and tuning: prefers the kernels whose names start with `kernel`, and divides each sum into `splits`.

    It holds for the whole process, because autograd runs a GPU's backward pass on a thread of its own.
    """
    global _forced_kernel, _forced_splits
    previous = _forced_kernel, _forced_splits
    _forced_kernel, _forced_splits = kernel, splits
    try:
        yield
    finally:
        _forced_kernel, _forced_splits = previous


def kernel_names(device: torch.device | str) -> list[str]:
    """The convolution kernels that `device` can run, the preferred family first."""
    device = torch.device(device)
    if device.type == "cpu":
        return _core.kernel_names(-1)
    if device.type == "cuda":
        return _core.kernel_names(torch.cuda.current_device() if device.index is None else device.index)
    raise ValueError(f"device must be the CPU or a CUDA device, not {device}")


def check_sites(coords: Tensor, grid: Sequence[int], batch_size: int | None) -> int:
    return _core.check_sites(coords.contiguous(), grid, batch_size)


def conv(
    layer: Layer,
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """Only this back end has the epilogue: the `residual` is added, and ReLU applied, before the one rounding."""
    return _core.conv(layer.map, features, weight, bias, _options(layer, features.dtype), residual, relu)


def conv_grads(
    layer: Layer,
    features: Tensor | None,
    weight: Tensor | None,
    output_grad: Tensor,
    weight_form: Form | None = None,
    bias_dtype: torch.dtype | None = None,
) -> Gradients:
    options = _options(layer, output_grad.dtype)
    return _core.conv_grads(layer.map, features, weight, output_grad, weight_form, bias_dtype, options)


def bias_grad(output_grad: Tensor, dtype: torch.dtype) -> Tensor:
    # The sum is never rounded to the terms' dtype on the way to another.
    result = output_grad.new_empty(output_grad.shape[1], dtype=dtype if dtype is output_grad.dtype else torch.float32)
    _core.conv_bias_grad(output_grad.contiguous(), result)
    return result.to(dtype)


def voxelize(
    points: Tensor, voxel_size: Sequence[float], bounds: Bounds | None
) -> tuple[Tensor, Tensor, Tensor, list[int]]:
    return _core.voxelize((points if points.is_floating_point() else points.double()).contiguous(), voxel_size, bounds)


def _options(layer: Layer, dtype: torch.dtype) -> "_core._ConvOptions":
    return layer.groups, layer.algorithm, dtype is torch.float32 and _tf32_allowed(), _forced_kernel, _forced_splits


def _tf32_allowed() -> bool:
    if _get_fp32_precision is None:
        return torch._C._get_cublas_allow_tf32()
    return bool(_get_fp32_precision("cuda", "matmul") == "tf32")
