"""Submanifold convolution in plain PyTorch and float64, to check results against. Shares no code with the library."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor


def submanifold_conv(
    features: Tensor,
    coords: Tensor,
    spatial_shape: Sequence[int],
    weight: Tensor,
    bias: Tensor | None = None,
    dilation: int | Sequence[int] = 1,
) -> Tensor:
    """The output features in float64, on the operands' device. Differentiable. `coords` must lie in the grid."""
    kernel = weight.shape[1:-1]
    dilations = [dilation] * len(kernel) if isinstance(dilation, int) else dilation
    pairs = list(_pairs(coords, spatial_shape, kernel, dilations))
    output: Tensor = _SumOverTaps.apply(features.double(), weight.double().flatten(1, -2), pairs)
    return output if bias is None else output + bias.double()


def _pairs(
    coords: Tensor, spatial_shape: Sequence[int], kernel: Sequence[int], dilations: Sequence[int]
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each tap in row-major order: the rows that have it, and the rows that they read."""
    coords = coords.long()
    cells = coords[:, 0]
    strides: list[int] = []
    for axis, extent in enumerate(spatial_shape):
        cells = cells * extent + coords[:, 1 + axis]
        strides = [stride * extent for stride in strides] + [1]
    # A stable sort and a search from the left find the lowest row at a site.
    sorted_cells, sorted_rows = cells.sort(stable=True)
    every_row = torch.arange(len(coords), device=coords.device)

    reaches = ([(i - size // 2) * step for i in range(size)] for size, step in zip(kernel, dilations, strict=True))
    for offsets in itertools.product(*reaches):
        if not any(offsets):
            yield every_row, every_row
            continue
        wanted = cells + sum(offset * stride for offset, stride in zip(offsets, strides, strict=True))
        places = torch.searchsorted(sorted_cells, wanted).clamp_(max=len(coords) - 1)
        found = sorted_cells[places] == wanted
        for position, offset, extent in zip(coords[:, 1:].unbind(1), offsets, spatial_shape, strict=True):
            if offset:
                found &= position < extent - offset if offset > 0 else position >= -offset
        rows = found.nonzero().squeeze(1)
        yield rows, sorted_rows[places[rows]]


class _SumOverTaps(torch.autograd.Function):
    """Differentiated here because autograd would keep every tap's gathered rows until the backward pass."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.pairs = pairs
        output = features.new_zeros((len(features), len(weight)))
        for matrix, (rows, sources) in zip(weight.unbind(1), pairs, strict=True):
            output.index_add_(0, rows, features.index_select(0, sources) @ matrix.T)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        features, weight = ctx.saved_tensors
        features_grad = torch.zeros_like(features)
        matrix_grads = []
        for matrix, (rows, sources) in zip(weight.unbind(1), ctx.pairs, strict=True):
            gathered = grad.index_select(0, rows)
            features_grad.index_add_(0, sources, gathered @ matrix)
            matrix_grads.append(gathered.T @ features.index_select(0, sources))
        return features_grad, torch.stack(matrix_grads, dim=1), None
