"""The base of layers on sparse tensors, and containers that mix them with PyTorch's."""

from typing import Any

import torch
from torch.nn import Module

from tapconv import functional
from tapconv._sites import Sites
from tapconv._tensor import SparseTensor, require_sparse
from tapconv._unfinished import Unfinished, passed
from tapconv.nn._hooks import FeatureHooks


class SparseModule(FeatureHooks):
    """The base of layers that take a `SparseTensor`, by which `Sequential` knows them."""


class Absorbed(torch.nn.Identity, SparseModule):
    """Keeps the place of a layer whose work `fuse` has given to another. tapconv's containers save its call."""

    mark: str | None = None  # See `Unfinished`. A fused model that was pickled may have none.

    def forward(self, input: Any) -> Any:
        return input if self.mark is None else passed(input, self.mark)


class Postponed(torch.nn.Identity, SparseModule):
    """Keeps the place of the convolution that `fuse` has moved from the end of a body to its `Residual`."""

    def __init__(self, marks: tuple[str, ...]) -> None:
        super().__init__()
        self.marks = marks

    def forward(self, input: Any) -> Any:
        return Unfinished(input, self.marks)


class Sequential(torch.nn.Sequential, SparseModule):
    """`torch.nn.Sequential` in which plain layers, such as `torch.nn.ReLU` and `torch.nn.Linear`, act on the features.

    A layer is given the whole `SparseTensor` if it is a `SparseModule` or contains one. After a layer that returns
    anything else, as global pooling does, the rest are called as PyTorch would.
    """

    def forward(self, x: Any, sites: Sites | SparseTensor | None = None) -> Any:
        """Any `sites` go to the first layer, which may so be an inverse convolution."""
        layers = iter(self)
        if sites is not None:
            if (first := next(layers, None)) is None:
                raise ValueError("sites are for the first layer, but this Sequential is empty")
            x = first(x, sites=sites)
        for layer in layers:
            x = _call(layer, x)
        return x


class Residual(SparseModule):
    """The sum of `body(x)` and of `shortcut(x)`, or else `x`, in a form that `fuse` can read.

    Both are called as layers of a `Sequential` are, the shortcut first. The sum is that of `functional.add`.
    """

    _mark: str | None = None  # `fuse` sets it. See `Unfinished`.

    def __init__(self, body: Module, shortcut: Module | None = None) -> None:
        super().__init__()
        if not isinstance(body, Module):
            raise TypeError(f"body must be a torch.nn.Module, not {type(body).__name__}")
        if shortcut is not None and not isinstance(shortcut, Module):
            raise TypeError(f"shortcut must be a torch.nn.Module or None, not {type(shortcut).__name__}")
        self.body = body
        self.shortcut = shortcut

    def forward(self, x: SparseTensor) -> SparseTensor:
        require_sparse(x)
        layers: dict[str, Any] = self._modules
        skipped = x if (shortcut := layers.get("shortcut")) is None else _call(shortcut, x)
        y = _call(layers["body"], x)
        # `fuse` moves the body's last convolution here, to do the addition too.
        if (last := layers.get("adding")) is None:
            return functional.add(y, skipped)
        result: SparseTensor = last(y if self._mark is None else passed(y, self._mark), _residual=skipped)
        return result


def _call(layer: Any, x: Any) -> Any:
    if type(layer) is Absorbed and not (layer._forward_hooks or layer._forward_pre_hooks):
        return x if layer.mark is None else passed(x, layer.mark)
    if isinstance(layer, SparseModule) or not isinstance(x, SparseTensor) or _is_sparse(layer):
        return layer(x)
    return x.with_features(layer(x._features))


def _is_sparse(layer: Module | None) -> bool:
    if layer is None:
        return False
    return isinstance(layer, SparseModule) or any(map(_is_sparse, layer._modules.values()))
