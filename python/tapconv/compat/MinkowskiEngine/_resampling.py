"""Layers that move features: from a sample to its sites, to fewer or more sites, and to points."""

import functools

import torch

from tapconv import functional
from tapconv._ops.reduce import gather
from tapconv.compat.MinkowskiEngine.MinkowskiCommon import MinkowskiModuleBase
from tapconv.compat.MinkowskiEngine.MinkowskiSparseTensor import SparseTensor
from tapconv.compat.MinkowskiEngine.MinkowskiTensor import require_input


class MinkowskiBroadcast(MinkowskiModuleBase):
    """Gives each site its sample's row of a global pooling's result."""

    def forward(self, input: SparseTensor, input_glob: SparseTensor) -> SparseTensor:
        require_input(input, SparseTensor)
        input._require_same_manager(input_glob)
        if any(input_glob.tensor_stride):
            raise ValueError("input_glob must lie on the sites of a global pooling")
        cells = torch.nn.functional.pad(input._native().sites._sample_indices()[:, None], (0, input.D))
        rows = functional.find_rows(input_glob._native(), cells)
        return input._under(input._key, self._combine(input.F, gather(input_glob.F, rows[:, None])))

    def _combine(self, features: torch.Tensor, broadcast: torch.Tensor) -> torch.Tensor:
        return broadcast


class MinkowskiBroadcastAddition(MinkowskiBroadcast):
    def _combine(self, features: torch.Tensor, broadcast: torch.Tensor) -> torch.Tensor:
        return features + broadcast


class MinkowskiBroadcastMultiplication(MinkowskiBroadcast):
    def _combine(self, features: torch.Tensor, broadcast: torch.Tensor) -> torch.Tensor:
        return features * broadcast


class MinkowskiBroadcastConcatenation(MinkowskiBroadcast):
    def _combine(self, features: torch.Tensor, broadcast: torch.Tensor) -> torch.Tensor:
        return torch.cat([features, broadcast], dim=1)


class MinkowskiPruning(MinkowskiModuleBase):
    def forward(self, input: SparseTensor, mask: torch.Tensor) -> SparseTensor:
        require_input(input, SparseTensor)
        return input._on_new_sites(functional.prune(input._native(), mask.to(input.device)))


class MinkowskiUnion(MinkowskiModuleBase):
    """The sum, on the sites of all the operands."""

    def forward(self, first: SparseTensor, *others: SparseTensor) -> SparseTensor:
        require_input(first, SparseTensor)
        return first._on_new_sites(functools.reduce(functional.add, map(first._beside, others), first._native()))


class MinkowskiInterpolation(MinkowskiModuleBase):
    def forward(self, input: SparseTensor, tfield: torch.Tensor) -> torch.Tensor:
        require_input(input, SparseTensor)
        return input.features_at_coordinates(tfield)
