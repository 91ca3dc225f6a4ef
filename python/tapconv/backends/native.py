"""The compiled library as a `Backend`, on the CPU and on CUDA devices.

These functions allocate the results and make the operands contiguous. The library checks the rest.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tapconv import _core
from tapconv._core import Map, conv_map, count_pairs, cuda_architectures, reached_sites, submanifold_map
from tapconv.backends.direct import (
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
from tapconv.backends.interface import Algorithm, Bounds, Form, Geometry, Gradients, Layer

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
    dtype, map = features.dtype, layer.map
    output = features.new_empty(map.output_rows, weight.shape[0])
    bias = None if bias is None else _operand(bias, dtype)
    residual = None if residual is None else residual.contiguous()
    _core.conv(
        map, features.contiguous(), _operand(weight, dtype), bias, output, _options(layer, dtype), residual, relu
    )
    return output


def conv_grads(
    layer: Layer,
    features: Tensor | None,
    weight: Tensor | None,
    output_grad: Tensor,
    weight_form: Form | None = None,
    bias_dtype: torch.dtype | None = None,
) -> Gradients:
    dtype, map = output_grad.dtype, layer.map
    of_input = of_weight = of_bias = None
    if weight is not None:
        weight = _operand(weight, dtype)
        of_input = output_grad.new_empty(map.input_rows, weight.shape[-1] * layer.groups)
    if features is not None and weight_form is not None:
        features = features.contiguous()
        of_weight = _empty_sum(output_grad, *weight_form)
    if bias_dtype is not None:
        of_bias = _empty_sum(output_grad, (output_grad.shape[1],), bias_dtype)
    options = _options(layer, dtype)
    _core.conv_grads(map, features, weight, output_grad.contiguous(), of_input, of_weight, of_bias, options)
    if of_weight is not None and weight_form is not None and of_weight.dtype is not weight_form[1]:
        of_weight = of_weight.to(weight_form[1])
    if of_bias is not None and of_bias.dtype is not bias_dtype:
        of_bias = of_bias.to(bias_dtype)
    return of_input, of_weight, of_bias


def bias_grad(output_grad: Tensor, dtype: torch.dtype) -> Tensor:
    result = _empty_sum(output_grad, (output_grad.shape[1],), dtype)
    _core.conv_bias_grad(output_grad.contiguous(), result)
    return _operand(result, dtype)


def voxelize(
    points: Tensor, voxel_size: Sequence[float], bounds: Bounds | None
) -> tuple[Tensor, Tensor, Tensor, list[int]]:
    return _core.voxelize(points.contiguous(), voxel_size, bounds)


def _options(layer: Layer, dtype: torch.dtype) -> "_core._ConvOptions":
    return layer.groups, layer.algorithm, dtype is torch.float32 and _tf32_allowed(), _forced_kernel, _forced_splits


def _operand(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # `to` takes a microsecond even when it has nothing to do.
    return (tensor if tensor.dtype is dtype else tensor.to(dtype)).contiguous()


def _empty_sum(terms: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Room for a sum over all rows that is wanted as `dtype`. It is never rounded to the terms' dtype on the way."""
    return terms.new_empty(shape) if dtype is terms.dtype else terms.new_empty(shape, dtype=torch.float32)


def _tf32_allowed() -> bool:
    if _get_fp32_precision is None:
        return torch._C._get_cublas_allow_tf32()
    return bool(_get_fp32_precision("cuda", "matmul") == "tf32")
