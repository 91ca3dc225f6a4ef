"""Functions of `torch.nn.functional`, on the features."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from tapconv.compat.MinkowskiEngine.MinkowskiTensor import Tensor, require_input


def _on_features(function: Callable[..., torch.Tensor]) -> Callable[..., Tensor]:
    def call(input: Tensor, *args: Any, **options: Any) -> Tensor:
        require_input(input)
        return input._with_features(function(input._features, *args, **options))

    call.__name__ = call.__qualname__ = function.__name__
    return call


celu = _on_features(functional.celu)
dropout = _on_features(functional.dropout)
elu = _on_features(functional.elu)
gelu = _on_features(functional.gelu)
hardsigmoid = _on_features(functional.hardsigmoid)
hardswish = _on_features(functional.hardswish)
hardtanh = _on_features(functional.hardtanh)
leaky_relu = _on_features(functional.leaky_relu)
linear = _on_features(functional.linear)
log_softmax = _on_features(functional.log_softmax)
normalize = _on_features(functional.normalize)
prelu = _on_features(functional.prelu)
relu = _on_features(functional.relu)
relu6 = _on_features(functional.relu6)
selu = _on_features(functional.selu)
sigmoid = _on_features(functional.sigmoid)
silu = _on_features(functional.silu)
softmax = _on_features(functional.softmax)
softplus = _on_features(functional.softplus)
tanh = _on_features(functional.tanh)
