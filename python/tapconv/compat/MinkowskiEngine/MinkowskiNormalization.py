"""Norms. A batch norm keeps PyTorch's layer as `bn`, which shows in the keys of checkpoints."""

from typing import Any

import torch

from tapconv import functional
from tapconv.compat._norm import RowBatchNorm
from tapconv.compat.MinkowskiEngine.MinkowskiCommon import MinkowskiModuleBase
from tapconv.compat.MinkowskiEngine.MinkowskiSparseTensor import SparseTensor
from tapconv.compat.MinkowskiEngine.MinkowskiTensor import AnyTensor, require_input

_INSTANCE_EPSILON = 1e-8


class MinkowskiBatchNorm(MinkowskiModuleBase):
    bn: torch.nn.Module

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__()
        self.bn = RowBatchNorm(num_features, eps, momentum, affine, track_running_stats)

    def forward(self, input: AnyTensor) -> AnyTensor:
        require_input(input)
        return input._with_features(self.bn(input._features))


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    def __init__(self, *args: Any, process_group: Any = None, **options: Any) -> None:
        super().__init__(*args, **options)
        self.bn = torch.nn.SyncBatchNorm.convert_sync_batchnorm(self.bn, process_group)

    @classmethod
    def convert_sync_batchnorm(cls, module: torch.nn.Module, process_group: Any = None) -> torch.nn.Module:
        for layer in module.modules():
            if isinstance(layer, MinkowskiBatchNorm):
                layer.bn = torch.nn.SyncBatchNorm.convert_sync_batchnorm(layer.bn, process_group)
                if type(layer) is MinkowskiBatchNorm:
                    layer.__class__ = cls
        return module


class MinkowskiInstanceNorm(MinkowskiModuleBase):
    """Normalises each channel over the rows of each sample, in float32 at least."""

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features
        self.weight = torch.nn.Parameter(torch.ones(1, num_features))
        self.bias = torch.nn.Parameter(torch.zeros(1, num_features))

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)
        torch.nn.init.zeros_(self.bias)

    def forward(self, input: SparseTensor) -> SparseTensor:
        require_input(input, SparseTensor)
        x = input._native()

        def sample_mean(values: torch.Tensor) -> torch.Tensor:
            return functional.broadcast(functional.global_avg_pool(x.with_features(values)), x).features

        values = x.features.to(torch.promote_types(x.dtype, torch.float32))
        centred = values - sample_mean(values)
        normalised = centred * torch.rsqrt(sample_mean(centred.square()) + _INSTANCE_EPSILON)
        return input._under(input._key, (normalised * self.weight + self.bias).to(x.dtype))

    def extra_repr(self) -> str:
        return f"nchannels={self.num_features}"
