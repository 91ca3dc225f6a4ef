"""Normalisation layers. Their arguments and state dicts are those of PyTorch's."""

import torch
from torch import Tensor

from tapconv._direct_autograd import gather, reduce
from tapconv._tensor import SparseTensor
from tapconv.backends.interface import Reduction, RowTable
from tapconv.nn._containers import SparseModule


class BatchNorm(torch.nn.BatchNorm1d, SparseModule):
    """Normalises each channel over all rows. Without rows the running statistics stay as they are."""

    def forward(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        return x.with_features(super().forward(x.features))


class LayerNorm(torch.nn.LayerNorm, SparseModule):
    """Normalises each row over its channels."""

    def forward(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        return x.with_features(super().forward(x.features))


class GroupNorm(torch.nn.GroupNorm, SparseModule):
    """Normalises each group of channels over the rows of each sample, which may come in any order."""

    def forward(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        features = x.features
        if features.shape[1] != self.num_channels:
            raise ValueError(f"the features must have {self.num_channels} channels, not {features.shape[1]}")
        samples = x.coords[:, :1].contiguous()

        def group_mean(values: Tensor) -> Tensor:
            # Not `index_add` and `index_select`: one sums with atomics on a GPU, and so does the other's gradient.
            means = reduce(RowTable(samples, scatters=True), Reduction.mean, values.mean(dim=2), x.batch_size)
            return gather(RowTable(samples), means).unsqueeze(2)

        values = features.to(torch.promote_types(features.dtype, torch.float32)).unflatten(1, (self.num_groups, -1))
        centred = values - group_mean(values)  # First, or a large mean would cancel the variance's digits.
        result = (centred * torch.rsqrt(group_mean(centred.square()) + self.eps)).flatten(1)
        if self.weight is not None:
            result = result * self.weight
        if self.bias is not None:
            result = result + self.bias
        return x.with_features(result.to(features.dtype))
