"""The base of layers on sparse tensors, and a container that mixes them with PyTorch's."""

from typing import Any

import torch

from tapconv._tensor import SparseTensor


class SparseModule(torch.nn.Module):
    """The base of layers that take a `SparseTensor`, by which `Sequential` knows them."""


class Sequential(torch.nn.Sequential, SparseModule):
    """`torch.nn.Sequential` in which plain layers, such as `torch.nn.ReLU` and `torch.nn.Linear`, act on the features.

    A layer is given the whole `SparseTensor` if it is a `SparseModule` or contains one. After a layer that returns
    anything else, as global pooling does, the rest are called as PyTorch would.
    """

    def forward(self, x: Any) -> Any:
        for layer in self:
            if isinstance(x, SparseTensor) and not _is_sparse(layer):
                x = x.with_features(layer(x._features))
            else:
                x = layer(x)
        return x


def _is_sparse(layer: torch.nn.Module | None) -> bool:
    if layer is None:
        return False
    return isinstance(layer, SparseModule) or any(map(_is_sparse, layer._modules.values()))
