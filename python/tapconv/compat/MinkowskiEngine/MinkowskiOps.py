"""Operations on the channels of tensors that have the same rows."""

from typing import Any

import torch

from tapconv.compat.MinkowskiEngine.MinkowskiCommon import MinkowskiModuleBase
from tapconv.compat.MinkowskiEngine.MinkowskiSparseTensor import SparseTensor, TensorField
from tapconv.compat.MinkowskiEngine.MinkowskiTensor import AnyTensor, Tensor, require_input

# Programs take the two tensors from this module too.
__all__ = ["MinkowskiLinear", "MinkowskiToFeature", "SparseTensor", "TensorField", "cat"]


class MinkowskiLinear(MinkowskiModuleBase):
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(in_features, out_features, bias)

    def forward(self, input: AnyTensor) -> AnyTensor:
        require_input(input)
        return input._with_features(self.linear(input._features))


class MinkowskiToFeature(MinkowskiModuleBase):
    def forward(self, x: Tensor) -> torch.Tensor:
        require_input(x)
        return x.F


def cat(*sparse_tensors: Any) -> Any:
    """Takes the tensors one by one or as a list."""
    is_list = len(sparse_tensors) == 1 and isinstance(sparse_tensors[0], (list, tuple))
    first, *others = sparse_tensors[0] if is_list else sparse_tensors
    require_input(first)
    return first._with_features(torch.cat([first.F, *map(first._features_of, others)], dim=1))
