"""The layers and functions that have no kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tapconv import functional, nn
from tapconv.compat._norm import RowBatchNorm
from tapconv.compat._torchsparse.tensor import AnySparse, SparseTensorBase, require_input
from tapconv.nn._hooks import FeatureHooks


def fapply(input: AnySparse, fn: Callable[..., Tensor], *args: Any, **kwargs: Any) -> AnySparse:
    """`fn` on the features."""
    require_input(input)
    return input._with_features(fn(input._features, *args, **kwargs))


def relu(input: AnySparse, inplace: bool = True) -> AnySparse:
    return fapply(input, torch.nn.functional.relu, inplace)


def leaky_relu(input: AnySparse, negative_slope: float = 0.1, inplace: bool = True) -> AnySparse:
    return fapply(input, torch.nn.functional.leaky_relu, negative_slope, inplace)


def silu(input: AnySparse, inplace: bool = True) -> AnySparse:
    return fapply(input, torch.nn.functional.silu, inplace)


def global_avg_pool(inputs: SparseTensorBase) -> Tensor:
    require_input(inputs)
    return functional.global_avg_pool(inputs._native())


def global_max_pool(inputs: SparseTensorBase) -> Tensor:
    require_input(inputs)
    return functional.global_max_pool(inputs._native())


class _OnFeatures(FeatureHooks):
    """Goes before one of PyTorch's layers among a class's bases, and gives that one the features."""

    def forward(self, input: Any) -> Any:
        require_input(input)
        return input._with_features(super().forward(input._features))


class ReLU(_OnFeatures, torch.nn.ReLU):
    pass


class LeakyReLU(_OnFeatures, torch.nn.LeakyReLU):
    pass


class SiLU(_OnFeatures, torch.nn.SiLU):
    pass


class BatchNorm(_OnFeatures, RowBatchNorm):
    pass


class GroupNorm(nn.GroupNorm):
    def forward(self, input: Any) -> Any:
        require_input(input)
        return input._with_features(super().forward(input._native()).features)


class GlobalAvgPool(FeatureHooks):
    def forward(self, input: SparseTensorBase) -> Tensor:
        return global_avg_pool(input)


class GlobalMaxPool(FeatureHooks):
    def forward(self, input: SparseTensorBase) -> Tensor:
        return global_max_pool(input)
