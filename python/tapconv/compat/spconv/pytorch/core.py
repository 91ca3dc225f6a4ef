"""spconv's tensor."""

from collections.abc import Hashable, Iterable
from typing import SupportsInt

import torch
from torch import Tensor

from tapconv._tensor import SparseTensor
from tapconv.compat._indexed import IndexedTensor, IndiceData, IndiceDict
from tapconv.compat.spconv.core import ConvAlgo
from tapconv.compat.spconv.pytorch._helpers import expand_nd, scatter_nd

__all__ = ["ImplicitGemmIndiceData", "IndiceData", "SparseConvTensor", "expand_nd", "scatter_nd"]

ImplicitGemmIndiceData = IndiceData  # It has the tables of every algorithm.

torch.serialization.add_safe_globals([ConvAlgo])  # A tensor's `force_algo`.


class SparseConvTensor(IndexedTensor):
    # TRELLIS copies these from one tensor to the next.
    thrust_allocator = None
    int8_scale = None
    _timer = None
    is_quantized = False

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Iterable[SupportsInt],
        batch_size: SupportsInt,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Hashable, IndiceData] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: ConvAlgo | None = None,
    ) -> None:
        if benchmark or enable_timer:
            raise NotImplementedError("tapconv's adapter for spconv does not offer timers: use torch.profiler")
        super().__init__(features, indices, spatial_shape, batch_size, grid, indice_dict)
        self.voxel_num = voxel_num
        self.benchmark = benchmark
        self.benchmark_record: dict[str, object] = {}
        self.force_algo = force_algo

    @classmethod
    def from_dense(cls, x: Tensor) -> "SparseConvTensor":
        """The cells of `[batch, *spatial_shape, C]` where any channel is not zero."""
        sparse = SparseTensor.from_dense(x.movedim(-1, 1))
        return cls(sparse.features, sparse.sites._grid_coords.clone(), sparse.spatial_shape, sparse.batch_size)

    @property
    def features(self) -> Tensor:
        return self._features

    @features.setter
    def features(self, features: Tensor) -> None:
        raise ValueError("features cannot be assigned: use x = x.replace_feature(features)")

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        result = IndexedTensor.replace_feature(self, feature)
        result.voxel_num = self.voxel_num
        result.benchmark = self.benchmark
        result.benchmark_record = self.benchmark_record
        result.force_algo = self.force_algo
        return result

    def shadow_copy(self) -> "SparseConvTensor":
        return self.replace_feature(self._features)

    def select_by_index(self, valid_indices: Tensor) -> "SparseConvTensor":
        result = self.replace_feature(self._features[valid_indices])
        result.indices = self.indices[valid_indices]
        result.indice_dict = IndiceDict()
        return result

    def minus(self) -> "SparseConvTensor":
        return self.replace_feature(-self._features)

    def __add__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        """Row by row, whatever the other's indices."""
        return self.replace_feature(self._features + (other._features if isinstance(other, IndexedTensor) else other))

    __radd__ = __add__
