"""The compiled library's dense convolution and tiled products, on the CPU and on CUDA devices.

These functions allocate the results and close any gaps in a convolution's operands. The library checks the rest.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tapconv import _core
from tapconv._backends import native
from tapconv._backends.interface import Gradients
from tapconv._ops.dense_layer import Layer

Tiles = Sequence[Sequence[Tensor]]

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# Where this exists it reflects both of cuDNN's switches, and reading `allow_tf32` raises once the two are mixed.
_CUDNN_CONV = getattr(torch.backends.cudnn, "conv", None)


class ConvPlan(NamedTuple):
    """What a dense convolution's forward pass would do."""

    kind: str
    """`depthwise`, `grouped`, `pointwise`, `stem` or `general`, from the shapes alone."""
    kernel: str
    """What the device would run. Empty if the output is."""
    flops: int
    """Two for each multiply-add, those with padding included."""
    bytes: int
    """Of the operands and the output, each counted once."""


def conv(layer: Layer, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output = input.new_empty_strided(*layer.output)
    bias = None if bias is None else bias.contiguous()
    _core.dense_conv(_packed(input), _packed(weight), bias, output, layer.geometry, conv_options(input, layer.kernel))
    return output


def conv_grads(
    layer: Layer, input: Tensor | None, weight: Tensor | None, output_grad: Tensor, wanted: Sequence[bool]
) -> Gradients:
    """Those `wanted` of the input, the weight and the bias. Each of the first two needs the other's operand."""
    input_grad = output_grad.new_empty_strided(*layer.input) if wanted[0] else None
    weight_grad = output_grad.new_empty_strided(*layer.weight) if wanted[1] else None
    bias_grad = output_grad.new_empty(layer.weight.shape[0]) if wanted[2] else None
    _core.dense_conv_grads(
        _packed(input) if input is not None and wanted[1] else None,
        _packed(weight) if weight is not None and wanted[0] else None,
        _packed(output_grad),
        input_grad,
        weight_grad,
        bias_grad,
        layer.geometry,
        conv_options(output_grad),
    )
    return input_grad, weight_grad, bias_grad


def conv_plan(layer: Layer, input: Tensor, weight: Tensor, bias: Tensor | None) -> ConvPlan:
    output = input.new_empty_strided(*layer.output)
    bias = None if bias is None else bias.contiguous()
    options = conv_options(input, layer.kernel)
    plan = _core.plan_dense_conv(_packed(input), _packed(weight), bias, output, layer.geometry, options)
    return ConvPlan(plan[0].name, *plan[1:])


def conv_options(features: Tensor, kernel: str = "") -> "_core._KernelOptions":
    """Whether TF32 is allowed, the kernel and the splits. A kernel that is forced comes before the given one."""
    return (
        features.dtype is torch.float32 and _cudnn_allows_tf32(),
        native._forced_kernel or kernel,
        native._forced_splits,
    )


def tiled_matmul(a: Tiles, b: Tiles) -> list[list[Tensor]]:
    return _core.tiled_matmul(a, b, _tiled_options(a[0][0]))


def tiled_matmul_out(a: Tiles, b: Tiles, out: Tiles) -> None:
    _core.tiled_matmul_out(a, b, out, _tiled_options(a[0][0]))


def _tiled_options(tile: Tensor) -> "_core._KernelOptions":
    return tile.dtype is torch.float32 and native._tf32_allowed(), native._forced_kernel, native._forced_splits


def _packed(tensor: Tensor) -> Tensor:
    """The tensor if it has no gaps and its channels first or last, and else a copy in the nearer of those layouts."""
    if tensor.is_contiguous():
        return tensor
    rank = tensor.dim()
    if tensor.mT.is_contiguous() if rank == 3 else tensor.is_contiguous(memory_format=_CHANNELS_LAST[rank]):
        return tensor
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.stride(1) == 1 else tensor.contiguous()


def _cudnn_allows_tf32() -> bool:
    return bool(torch.backends.cudnn.allow_tf32 if _CUDNN_CONV is None else _CUDNN_CONV.fp32_precision == "tf32")
