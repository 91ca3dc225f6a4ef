"""What spconv's convolutions and pools have in common."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from tapconv._arguments import per_axis
from tapconv.compat.spconv.core import ConvAlgo
from tapconv.compat.spconv.pytorch.core import SparseConvTensor
from tapconv.compat.spconv.pytorch.modules import SparseModule

PerAxis = int | Sequence[int]

_VOXEL_COUNT = "max_num_voxels_during_training"


class Windowed(SparseModule):
    ndim: int

    def __init__(
        self,
        ndim: int,
        kernel_size: PerAxis,
        stride: PerAxis,
        padding: PerAxis,
        dilation: PerAxis,
        indice_key: Hashable,
        algo: ConvAlgo | None,
        record_voxel_count: bool,
        name: str | None,
    ) -> None:
        super().__init__(name)
        self.ndim = ndim
        self.kernel_size = list(per_axis(kernel_size, ndim, "kernel_size"))
        self.stride = list(per_axis(stride, ndim, "stride"))
        self.padding = list(per_axis(padding, ndim, "padding", allow_zero=True))
        self.dilation = list(per_axis(dilation, ndim, "dilation"))
        self.indice_key = indice_key
        self.algo = ConvAlgo.MaskImplicitGemm if algo is None else algo
        self.record_voxel_count = record_voxel_count
        if record_voxel_count:  # And no buffer otherwise: mmdetection3d's loader would permute it as a weight.
            self.register_buffer(_VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))
            self._register_load_state_dict_pre_hook(_default_voxel_count)

    def get_max_num_voxels(self) -> Tensor | None:
        return self._buffers.get(_VOXEL_COUNT)

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation", "indice_key"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _require_new_key(self, x: SparseConvTensor) -> None:
        if x.find_indice_pair(self.indice_key) is not None:
            raise AssertionError(f"indice_key {self.indice_key!r} already exists: only submanifold layers share one")

    def _counted(self, output: SparseConvTensor) -> SparseConvTensor:
        if (count := self.get_max_num_voxels()) is not None:
            count.clamp_(min=len(output.indices))
        return output


def _default_voxel_count(state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    state_dict.setdefault(prefix + _VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))
