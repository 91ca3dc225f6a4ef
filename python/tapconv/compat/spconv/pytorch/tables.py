"""Layers that take or give lists of tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from tapconv.compat.spconv.pytorch.core import SparseConvTensor
from tapconv.compat.spconv.pytorch.functional import sparse_add
from tapconv.compat.spconv.pytorch.modules import SparseModule

__all__ = ["AddTable", "AddTableMisaligned", "ConcatTable", "JoinTable"]


class JoinTable(SparseModule):
    """Puts the channels side by side, row by row."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return input[0].replace_feature(torch.cat(_aligned_features(input), dim=1))


class AddTable(SparseModule):
    """Adds row by row."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        first, *rest = _aligned_features(input)
        return input[0].replace_feature(sum(rest, first))


class AddTableMisaligned(SparseModule):
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)


class ConcatTable(SparseModule):
    """Gives one input to each of its layers, and lists their outputs."""

    def add(self, module: torch.nn.Module) -> "ConcatTable":
        self.add_module(str(len(self._modules)), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        return [layer(input) for layer in self._modules.values() if layer is not None]


def _aligned_features(tensors: Sequence[SparseConvTensor]) -> list[torch.Tensor]:
    if len({(len(x.indices), x.batch_size, *x.spatial_shape) for x in tensors}) != 1:
        raise AssertionError("the tensors must have the same indices, but differ in rows, batch_size or spatial_shape")
    return [x.features for x in tensors]
