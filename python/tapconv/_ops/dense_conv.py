"""Dense convolution, and its gradients."""

import math
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tapconv import _core
from tapconv._backends.choice import choice_for
from tapconv._backends.native import dense_options
from tapconv._backends.pytorch.sums import widened, without_autocast
from tapconv._ops.conv_derivatives import Gradients, GradSpecs, differentiate
from tapconv._ops.dense_layer import Geometry, Layer, TensorSpec
from tapconv._ops.epilogue import Epilogue, activate
from tapconv._ops.operation import operation

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@operation(native_name="dense_conv", capturable=True)
def conv_dense(
    input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, layer: Layer, epilogue: Epilogue
) -> Tensor:
    return input.new_empty_strided(*layer.output)


@conv_dense.native
def _(input: Tensor, weight: Tensor, bias: Any, residual: Any, layer: Layer, epilogue: Epilogue) -> Tensor:
    output = input.new_empty_strided(*layer.output)
    bias = None if bias is None else bias.contiguous()
    residual = None if residual is None else _in_layout(residual, layer.output, residual.dtype)
    options = dense_options(input.dtype, layer.kernel)
    _core.dense_conv(_packed(input), _packed(weight), bias, residual, output, layer.geometry, epilogue, options)
    return output


@conv_dense.pytorch
def _(input: Tensor, weight: Tensor, bias: Any, residual: Any, layer: Layer, epilogue: Epilogue) -> Tensor:
    if 0 in layer.output.shape:
        return input.new_empty_strided(*layer.output)
    operands = _padded(widened(input), layer.geometry), widened(weight), None if bias is None else widened(bias)
    with without_autocast(input):
        sums = torch.convolution(*operands, *_pytorch_geometry(layer.geometry))
    return _in_layout(activate(epilogue, sums if residual is None else sums + residual), layer.output, input.dtype)


@conv_dense.flops
def _(input: Tensor, weight: Tensor, bias: Any, residual: Any, layer: Layer, epilogue: Epilogue) -> int:
    return _flops(layer)


@operation(native_name="dense_conv_grads", capturable=True)
def conv_dense_grads(
    output_grad: Tensor, input: Tensor | None, weight: Tensor | None, layer: Layer, specs: GradSpecs
) -> Gradients:
    return (
        None if weight is None else output_grad.new_empty_strided(*layer.input),
        None if input is None else output_grad.new_empty_strided(*layer.weight),
        None if specs.bias_grad_dtype is None else output_grad.new_empty(layer.weight.shape[0]),
    )


@conv_dense_grads.native
def _(output_grad: Tensor, input: Any, weight: Any, layer: Layer, specs: GradSpecs) -> Gradients:
    grads = conv_dense_grads.shapes(output_grad, input, weight, layer, specs)
    input, weight = None if input is None else _packed(input), None if weight is None else _packed(weight)
    _core.dense_conv_grads(
        input, weight, _packed(output_grad), *grads, layer.geometry, dense_options(output_grad.dtype)
    )
    return grads


@conv_dense_grads.pytorch
def _(output_grad: Tensor, input: Any, weight: Any, layer: Layer, specs: GradSpecs) -> Gradients:
    if 0 in layer.output.shape:
        grads = conv_dense_grads.shapes(output_grad, input, weight, layer, specs)
        return tuple(None if grad is None else grad.zero_() for grad in grads)  # type: ignore[return-value]
    dtype, grad, wanted = output_grad.dtype, widened(output_grad), (weight is not None, input is not None, False)
    # Of an operand that no wanted gradient needs, PyTorch reads only the shape.
    input = grad.new_zeros(()).expand(layer.input.shape) if input is None else widened(input)
    weight = grad.new_zeros(()).expand(layer.weight.shape) if weight is None else widened(weight)
    input_grad, weight_grad, _ = torch.ops.aten.convolution_backward(
        grad, _padded(input, layer.geometry), weight, None, *_pytorch_geometry(layer.geometry), wanted
    )
    return (
        _in_layout(input_grad[tuple(map(slice, layer.input.shape))], layer.input, dtype) if wanted[0] else None,
        _in_layout(weight_grad, layer.weight, dtype) if wanted[1] else None,
        None if specs.bias_grad_dtype is None else grad.sum((0, *range(2, grad.ndim))).to(dtype),
    )


@conv_dense_grads.flops
def _(output_grad: Tensor, input: Any, weight: Any, layer: Layer, specs: GradSpecs) -> int:
    return _flops(layer) * ((input is not None) + (weight is not None))


differentiate(conv_dense, conv_dense_grads)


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


def plan(input: Tensor, weight: Tensor, bias: Tensor | None, layer: Layer) -> ConvPlan:
    native = choice_for(input.device)["dense_conv"]
    if not native:
        input, weight, bias = input.to("meta"), weight.to("meta"), None if bias is None else bias.to("meta")
    operands = _packed(input), _packed(weight), None if bias is None else bias.contiguous()
    output = input.new_empty_strided(*layer.output)
    kind, kernel, *costs = _core.plan_dense_conv(
        *operands, output, layer.geometry, dense_options(input.dtype, layer.kernel)
    )
    return ConvPlan(kind.name, kernel if native else "pytorch" * (output.numel() > 0), *costs)


def _flops(layer: Layer) -> int:
    return 2 * math.prod(layer.output.shape) * math.prod(layer.weight.shape[1:])


def _packed(tensor: Tensor) -> Tensor:
    """The tensor if it has no gaps and its channels first or last, and else a copy in the nearer of those layouts."""
    if tensor.is_contiguous():
        return tensor
    rank = tensor.dim()
    if tensor.mT.is_contiguous() if rank == 3 else tensor.is_contiguous(memory_format=_CHANNELS_LAST[rank]):
        return tensor
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.stride(1) == 1 else tensor.contiguous()


def _pytorch_geometry(geometry: Geometry) -> tuple[Any, ...]:
    return geometry.stride, geometry.padding, geometry.dilation, False, (0,) * len(geometry.stride), geometry.groups


def _padded(input: Tensor, geometry: Geometry) -> Tensor:
    """With what the far end of each axis has more than the near one, since PyTorch pads both alike."""
    if geometry.far_padding == geometry.padding:
        return input
    extra = [(0, far - near) for near, far in zip(geometry.padding, geometry.far_padding, strict=True)]
    return torch.nn.functional.pad(input, list(chain(*reversed(extra))))


def _in_layout(values: Tensor, spec: TensorSpec, dtype: torch.dtype) -> Tensor:
    if values.dtype is dtype and values.stride() == spec.strides and values._base is None:
        return values
    return values.new_empty_strided(*spec, dtype=dtype).copy_(values)
