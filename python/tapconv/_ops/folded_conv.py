"""A convolution whose epilogue holds a batch norm, for inference without gradients."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tapconv import _core
from tapconv._backends.choice import choice_for
from tapconv._backends.native import matmul_options
from tapconv._backends.pytorch.sums import widened
from tapconv._ops.conv import ALGORITHMS, Layer, conv
from tapconv._ops.epilogue import NO_EPILOGUE, Epilogue, activate


class NormToFold(NamedTuple):
    running_mean: Tensor
    running_var: Tensor
    weight: Tensor | None
    bias: Tensor | None
    conv_bias: Tensor | None
    eps: float


def fold_norms(norms: Sequence[NormToFold]) -> Sequence[Tensor]:
    """`[C, 2]` for each: each channel's factor and addend. All have one device, and none or all are float64."""
    if choice_for(norms[0][0].device)["fold_batch_norms"]:
        return _core.fold_batch_norms(norms)
    return [_folded(*norm) for norm in norms]


def _folded(
    mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, conv_bias: Tensor | None, eps: float
) -> Tensor:
    factor = torch.rsqrt(widened(variance) + eps) * (1 if weight is None else weight)
    addend = ((0 if conv_bias is None else conv_bias) - widened(mean)) * factor + (0 if bias is None else bias)
    return torch.stack([factor, addend], dim=1)


def folded_conv(
    input: Tensor, weight: Tensor, norm: Tensor, residual: Tensor | None, layer: Layer, epilogue: Epilogue
) -> Tensor:
    """`activation(norm(conv(input)) + residual)` for a layer of one group. `norm` comes from `fold_norms`."""
    map, groups, algorithm = layer
    if type(map) is _core.Map:
        options = groups, ALGORITHMS[algorithm], *matmul_options(input.dtype)
        return _core.conv(map, input, weight, None, residual, epilogue, options, norm)
    values = torch.addcmul(norm[:, 1], conv(input, weight, None, None, layer, NO_EPILOGUE), norm[:, 0])
    return activate(epilogue, values if residual is None else values + residual).to(input.dtype)
