"""The passes of a sparse convolution: for each tap, a gather, a matrix product and a scatter."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tapconv import _core
from tapconv._backends.interface import Form, Gradients, Layer
from tapconv._backends.pytorch.checks import require_device, without_rows, without_values
from tapconv._backends.pytorch.sums import add_rows, sum_dtype, widened, without_autocast


def conv(layer: Layer, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    _check(layer, features, weight, bias)
    dtype = features.dtype
    sums = features.new_zeros(layer.map.output_rows, weight.shape[0], dtype=sum_dtype(dtype))
    with without_autocast(features.device):
        for matrices, (rows, sources) in zip(_by_tap(weight, layer.groups, dtype), layer.map.taps, strict=True):
            if rows.shape[0]:  # No row comes twice, so the order of the additions is fixed.
                sums.index_add_(0, rows, _multiply(_gather(features, sources), matrices.transpose(1, 2)))
    return (sums if bias is None else sums.add_(widened(bias, dtype))).to(dtype)


def conv_grads(
    layer: Layer,
    features: Tensor | None,
    weight: Tensor | None,
    output_grad: Tensor,
    weight_form: Form | None = None,
    bias_dtype: torch.dtype | None = None,
) -> Gradients:
    return (
        None if weight is None else _input_grad(layer, output_grad, weight),
        None if features is None or weight_form is None else _weight_grad(layer, features, output_grad, *weight_form),
        None if bias_dtype is None else bias_grad(output_grad, bias_dtype),
    )


def bias_grad(output_grad: Tensor, dtype: torch.dtype) -> Tensor:
    return output_grad.sum(0, dtype=sum_dtype(output_grad.dtype)).to(dtype)


def _input_grad(layer: Layer, output_grad: Tensor, weight: Tensor) -> Tensor:
    dtype = output_grad.dtype
    sums = output_grad.new_zeros(layer.map.input_rows, weight.shape[-1] * layer.groups, dtype=sum_dtype(dtype))
    with without_autocast(output_grad.device):
        for matrices, (rows, sources) in zip(_by_tap(weight, layer.groups, dtype), layer.map.taps, strict=True):
            if rows.shape[0]:
                add_rows(sums, sources, _multiply(_gather(output_grad, rows), matrices))
    return sums.to(dtype)


def _weight_grad(
    layer: Layer, features: Tensor, output_grad: Tensor, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    groups = layer.groups
    result = features.new_zeros(tuple(shape), dtype=dtype)
    by_tap = result.view(groups, shape[0] // groups, -1, shape[-1]).unbind(2)
    with without_autocast(features.device):
        for matrices, (rows, sources) in zip(by_tap, layer.map.taps, strict=True):
            if not rows.shape[0]:
                continue
            grads, inputs = _gather(output_grad, rows), _gather(features, sources)
            if matrices.shape[1:] == (1, 1):
                matrices.copy_((grads * inputs).sum(0).view(-1, 1, 1))
            else:
                matrices.copy_(torch.bmm(_by_group(grads, groups).transpose(1, 2), _by_group(inputs, groups)))
    return result


def _check(layer: Layer, features: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """The gradients need no check: autograd gives them the shapes of a forward pass."""
    require_device(weight, "weight", features, "input")
    if bias is not None:
        require_device(bias, "bias", features, "output")
        bias = without_values(bias, features.dtype)
    input, weight = without_rows(features), without_values(weight, features.dtype)
    options = layer.groups, layer.algorithm, False, "", 0
    _core.conv(layer.map.stand_in, input, weight, bias, options, None, False)


def _by_tap(weight: Tensor, groups: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """`[group, output, input]` for each tap."""
    return widened(weight, dtype).reshape(groups, weight.shape[0] // groups, -1, weight.shape[-1]).unbind(2)


def _by_group(rows: Tensor, groups: int) -> Tensor:
    return rows.view(rows.shape[0], groups, -1).transpose(0, 1)


def _gather(features: Tensor, rows: Tensor) -> Tensor:
    return widened(features.index_select(0, rows))


def _multiply(rows: Tensor, matrices: Tensor) -> Tensor:
    """Each group of the channels by its own matrix."""
    if matrices.shape[1:] == (1, 1):
        return rows * matrices.flatten()
    return torch.bmm(_by_group(rows, matrices.shape[0]), matrices).transpose(0, 1).flatten(1)
