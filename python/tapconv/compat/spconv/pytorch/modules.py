"""The base of spconv's layers, its container, and the layers that only pass features on."""

from typing import Any

from torch import nn

from tapconv.compat._sequential import Sequential
from tapconv.compat.spconv.pytorch.core import SparseConvTensor
from tapconv.nn._hooks import FeatureHooks

__all__ = [
    "Identity",
    "RemoveGrid",
    "SparseBatchNorm",
    "SparseIdentity",
    "SparseModule",
    "SparseReLU",
    "SparseSequential",
    "SparseSyncBatchNorm",
    "ToDense",
    "assign_name_for_sparse_modules",
]


class SparseModule(FeatureHooks):
    """The base of layers that `SparseSequential` gives the whole tensor.

    mmdetection3d replaces `_load_from_state_dict` on this class, so no subclass may define its own.
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name
        self._sparse_unique_name = ""


class _OnFeatures(FeatureHooks):
    """Makes the PyTorch layer after it, among a class's bases, take sparse tensors too."""

    def forward(self, input: Any) -> Any:
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(super().forward(input.features))
        return super().forward(input)


class SparseBatchNorm(_OnFeatures, nn.BatchNorm1d):
    pass


class SparseSyncBatchNorm(_OnFeatures, nn.SyncBatchNorm):
    pass


class SparseReLU(_OnFeatures, nn.ReLU):
    pass


class SparseIdentity(_OnFeatures, nn.Identity):
    pass


class Identity(nn.Identity, FeatureHooks):
    pass


class SparseSequential(Sequential, SparseModule):
    _sparse_types = SparseModule, SparseBatchNorm, SparseReLU


class ToDense(SparseModule):
    def forward(self, x: SparseConvTensor) -> Any:
        return x.dense()


class RemoveGrid(SparseModule):
    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x.grid = None
        return x


def is_spconv_module(module: nn.Module) -> bool:
    return isinstance(module, SparseSequential._sparse_types)


def is_sparse_conv(module: nn.Module) -> bool:
    return getattr(module, "_is_sparse_conv", False)  # The convolutions' module imports this one.


def assign_name_for_sparse_modules(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        if isinstance(layer, SparseModule):
            layer._sparse_unique_name = name
