"""Normalisation layers. Their arguments and state dicts are those of PyTorch's."""

from typing import Any

import torch
from torch import Tensor, distributed

from tapconv._arguments import autocast_dtype, may_autocast
from tapconv._backends.pytorch.sums import sum_dtype
from tapconv._ops.batch_norm import BatchNorm as _Options
from tapconv._ops.batch_norm import batch_norm
from tapconv._ops.epilogue import NO_EPILOGUE
from tapconv._ops.layer_norm import layer_norm
from tapconv._ops.reduce import Links, gather, reduce
from tapconv._tensor import SparseTensor, require_sparse
from tapconv._tracing import is_compiling_model, is_tracing, may_have_rows
from tapconv.nn._containers import SparseModule


class BatchNorm(torch.nn.BatchNorm1d, SparseModule):
    """Normalises each channel over all rows. Without rows the running statistics stay as they are."""

    def forward(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        require_sparse(x)
        if is_compiling_model() and may_have_rows(x._features):
            return x.with_features(super().forward(x._features))
        if is_tracing() and not is_compiling_model():
            # PyTorch asks whether there are fewer than two rows, which a tracer may not know.
            if not self.training and self.track_running_stats:
                return x.with_features(super().forward(torch.nn.functional.pad(x.features, (0, 0, 0, 2)))[:-2])
            torch._check(x.features.shape[0] > 1, lambda: "a compiled batch norm needs two rows or more to train")
            return x.with_features(super().forward(x.features))
        return SparseTensor._on(x._sites, normalize_rows(self, x._features))


def normalize_rows(layer: torch.nn.BatchNorm1d | torch.nn.SyncBatchNorm, features: Tensor) -> Tensor:
    """What PyTorch's layer does to `[N, C]` in an eager call, by tapconv's kernels."""
    parameters, buffers = layer._parameters, layer._buffers
    try:  # A module finds its tensors only after Python has looked everywhere else, and raised an error.
        weight, bias = parameters["weight"], parameters["bias"]
        mean, variance, batches = buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
    except KeyError:  # Pruning, a parametrization or DataParallel has replaced one.
        weight, bias = layer.weight, layer.bias
        mean, variance, batches = layer.running_mean, layer.running_var, layer.num_batches_tracked
    training = layer.training
    if training and not layer.track_running_stats:
        mean = variance = None
    batches = batches if training and layer.track_running_stats else None
    momentum = layer.momentum or (None if layer.momentum is None and batches is not None else 0.0)
    norm = _Options(mean, variance, batches, training or mean is None, momentum, layer.eps)
    return batch_norm(features, weight, bias, None, norm, NO_EPILOGUE)


class SyncBatchNorm(torch.nn.SyncBatchNorm, SparseModule):
    """`BatchNorm` over the rows of all ranks."""

    def forward(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        require_sparse(x)
        if is_tracing() or (self.training and distributed.is_available() and distributed.is_initialized()):
            return x.with_features(super().forward(x.features))
        return SparseTensor._on(x._sites, normalize_rows(self, x._features))

    @classmethod
    def convert_sync_batchnorm(cls, module: torch.nn.Module, process_group: Any = None) -> torch.nn.Module:
        """As PyTorch's, but what took a `SparseTensor` still does."""
        sparse = [
            name for name, layer in module.named_modules(remove_duplicate=False) if isinstance(layer, (BatchNorm, cls))
        ]
        converted: torch.nn.Module = torch.nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
        for name in sparse:
            converted.get_submodule(name).__class__ = cls
        return converted


class LayerNorm(torch.nn.LayerNorm, SparseModule):
    """Normalises each row over its channels."""

    def forward(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        require_sparse(x)
        features = x._features
        if is_tracing() or self.normalized_shape != features.shape[1:]:
            return x.with_features(super().forward(features))
        # PyTorch's autocast runs a layer norm in float32, except on the CPU.
        widens = may_autocast(features) and not features.is_cpu and autocast_dtype(features) is not None
        dtype = sum_dtype(features.dtype) if widens else features.dtype
        return SparseTensor._on(x._sites, layer_norm(features, self.weight, self.bias, self.eps, NO_EPILOGUE, dtype))


class GroupNorm(torch.nn.GroupNorm, SparseModule):
    """Normalises each group of channels over the rows of each sample, which may come in any order."""

    def forward(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        require_sparse(x)
        features = x.features
        if features.shape[1] != self.num_channels:
            raise ValueError(f"the features must have {self.num_channels} channels, not {features.shape[1]}")
        samples = x.sites._sample_indices().unsqueeze(1)

        def group_mean(values: Tensor) -> Tensor:
            # Not `index_add` and `index_select`: one sums with atomics on a GPU, and so does the other's gradient.
            means = reduce(values.mean(dim=2), Links(samples, scatters=True), "mean", x.batch_size)
            return gather(means, samples).unsqueeze(2)

        values = features.to(torch.promote_types(features.dtype, torch.float32)).unflatten(1, (self.num_groups, -1))
        centred = values - group_mean(values)  # First, or a large mean would cancel the variance's digits.
        result = (centred * torch.rsqrt(group_mean(centred.square()) + self.eps)).flatten(1)
        if self.weight is not None:
            result = result * self.weight
        if self.bias is not None:
            result = result + self.bias
        return x.with_features(result.to(features.dtype))
