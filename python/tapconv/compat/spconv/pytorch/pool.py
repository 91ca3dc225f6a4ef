"""spconv's pools."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from tapconv import functional
from tapconv._ops.reduce import Links, reduce
from tapconv._tensor import SparseTensor
from tapconv._tracing import may_need_gradient, traced_only_in_models
from tapconv.compat._indexed import IndiceData, Placement
from tapconv.compat._tables import neighbor_rows, tap_offsets
from tapconv.compat.spconv.core import ConvAlgo
from tapconv.compat.spconv.pytorch._windowed import PerAxis, Windowed
from tapconv.compat.spconv.pytorch.core import SparseConvTensor
from tapconv.compat.spconv.pytorch.modules import SparseModule

__all__ = [
    "SparseAvgPool1d",
    "SparseAvgPool2d",
    "SparseAvgPool3d",
    "SparseGlobalAvgPool",
    "SparseGlobalMaxPool",
    "SparseMaxPool1d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseMaxPool4d",
]


class _Pool(Windowed):
    """With `subm`, a window is centred on each input row, and `stride` and `padding` have no effect."""

    subm = False

    def __init__(
        self,
        ndim: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis | None = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        indice_key: Hashable = None,
        subm: bool = False,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        stride = kernel_size if stride is None else stride
        counts = record_voxel_count and not subm
        super().__init__(ndim, kernel_size, stride, padding, dilation, indice_key, algo, counts, name)
        self.subm = subm
        if subm and any(extent % 2 == 0 for extent in self.kernel_size):
            raise ValueError(f"a submanifold layer's kernel_size must be odd, not {self.kernel_size}")

    @traced_only_in_models
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        self._require_new_key(input)
        source = input._placement()
        if self.subm:
            padding = [k // 2 * d for k, d in zip(self.kernel_size, self.dilation, strict=True)]
            geometry = self.kernel_size, [1] * self.ndim, padding, self.dilation
            data = IndiceData(source, source, source.blank, *geometry, is_subm=True)
            features = source.blank.with_features(input.features).features
            return input._created(self._reduce_rows(features, data.pair_fwd.T), data, self.indice_key)
        y = self._reduce(source.blank.with_features(input.features))
        target = Placement.of(y)
        data = IndiceData(source, target, target.blank, self.kernel_size, self.stride, self.padding, self.dilation)
        return self._counted(input._created(y.features, data, self.indice_key))

    def _reduce_rows(self, features: Tensor, windows: Tensor) -> Tensor:
        """`windows` is `[M, V]`: each output's input rows, or -1."""
        raise NotImplementedError

    def _reduce(self, x: SparseTensor) -> SparseTensor:
        raise NotImplementedError

    def _sum(self, x: SparseTensor) -> SparseTensor:
        """Over each window, in float32 at least. Unlike tapconv's pools, a convolution can be dilated."""
        features = x.features.to(torch.promote_types(x.features.dtype, torch.float32))
        ones = features.new_ones(features.shape[1], *self.kernel_size, 1)
        with torch.autocast(features.device.type, enabled=False):
            return functional.sparse_conv(
                x.with_features(features), ones, None, self.stride, self.padding, self.dilation, len(ones)
            )


class SparseAvgPool(_Pool):
    """The mean over the sites that are present."""

    def _reduce_rows(self, features: Tensor, windows: Tensor) -> Tensor:
        return reduce(features, Links(windows.contiguous()), "mean", len(windows))

    def _reduce(self, x: SparseTensor) -> SparseTensor:
        if max(self.dilation) == 1:
            return functional.avg_pool(x, self.kernel_size, self.stride, self.padding)
        sums = self._sum(x.with_features(torch.nn.functional.pad(x.features, (0, 1), value=1)))
        return sums.with_features((sums.features[:, :-1] / sums.features[:, -1:]).to(x.features.dtype))


class SparseMaxPool(_Pool):
    """As in spconv, a maximum starts from zero, and every input that equals it gets its gradient."""

    def _reduce_rows(self, features: Tensor, windows: Tensor) -> Tensor:
        maxima = reduce(features.detach(), Links(windows.contiguous()), "max", len(windows)).clamp(min=0)
        if may_need_gradient(features):
            maxima = _SharedAmongTies.apply(features, maxima, windows.long().masked_fill_(windows < 0, len(features)))
        return maxima

    def _reduce(self, x: SparseTensor) -> SparseTensor:
        features = x.features.detach()
        windows = None
        if max(self.dilation) == 1:
            y = functional.max_pool(x.with_features(features), self.kernel_size, self.stride, self.padding)
            maxima = y.features.clamp(min=0)
        else:
            y = self._sum(x.with_features(features[:, :1]))
            windows = self._windows(x, y)
            maxima = _with_zero_row(features)[windows].amax(dim=1).clamp(min=0)
        if may_need_gradient(x.features):
            maxima = _SharedAmongTies.apply(x.features, maxima, self._windows(x, y) if windows is None else windows)
        return y.with_features(maxima)

    def _windows(self, x: SparseTensor, y: SparseTensor) -> Tensor:
        """`[M, V]`: each output's input rows, or one past the last."""
        origins = y.sites._grid_coords * torch.tensor([1, *self.stride], dtype=torch.int32, device=y.device)
        rows = neighbor_rows(x, origins, tap_offsets(self.kernel_size, self.dilation, self.padding))
        return rows.long().masked_fill_(rows < 0, len(x.sites))


class _SharedAmongTies(torch.autograd.Function):
    """Connects maxima to the features that they were taken from."""

    generate_vmap_rule = True

    @staticmethod
    def forward(features: Tensor, maxima: Tensor, windows: Tensor) -> Tensor:
        return maxima.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        features, maxima, windows = ctx.saved_tensors
        padded = _with_zero_row(features)
        # Under `vmap` the zeros must be a batch if either the gradient or the features are.
        total = (grad[:0] + features[:0]).new_zeros(padded.shape, dtype=torch.promote_types(grad.dtype, torch.float32))
        for rows in windows.unbind(1):  # One tap reads no row twice, so the order of the sums is fixed.
            total.index_add_(0, rows, torch.where(padded[rows] == maxima, grad, 0).to(total.dtype))
        return total[:-1].to(grad.dtype), None, None


def _with_zero_row(features: Tensor) -> Tensor:
    return torch.nn.functional.pad(features, (0, 0, 0, 1))


class SparseGlobalAvgPool(SparseModule):
    def forward(self, input: SparseConvTensor) -> Tensor:
        return functional.global_avg_pool(input._native())


class SparseGlobalMaxPool(SparseModule):
    def forward(self, input: SparseConvTensor) -> Tensor:
        return functional.global_max_pool(input._native())


class _FixedAxes(_Pool):
    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        indice_key: Hashable = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            self.ndim, kernel_size, stride, padding, dilation, indice_key, False, algo, record_voxel_count, name
        )


class SparseAvgPool1d(_FixedAxes, SparseAvgPool):
    ndim = 1


class SparseAvgPool2d(_FixedAxes, SparseAvgPool):
    ndim = 2


class SparseAvgPool3d(_FixedAxes, SparseAvgPool):
    ndim = 3


class SparseMaxPool1d(_FixedAxes, SparseMaxPool):
    ndim = 1


class SparseMaxPool2d(_FixedAxes, SparseMaxPool):
    ndim = 2


class SparseMaxPool3d(_FixedAxes, SparseMaxPool):
    ndim = 3


class SparseMaxPool4d(_FixedAxes, SparseMaxPool):
    ndim = 4
