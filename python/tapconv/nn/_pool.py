"""Pooling layers, for grids with any number of axes."""

from collections.abc import Sequence

from torch import Tensor

from tapconv import functional
from tapconv._tensor import SparseTensor
from tapconv.nn._containers import SparseModule


class _Pool(SparseModule):
    def __init__(
        self,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] | None = None,
        padding: int | Sequence[int] = 0,
    ) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}"


class MaxPool(_Pool):
    """See `functional.max_pool`."""

    def forward(self, x: SparseTensor) -> SparseTensor:
        return functional.max_pool(x, self.kernel_size, self.stride, self.padding)


class AvgPool(_Pool):
    """See `functional.avg_pool`."""

    def forward(self, x: SparseTensor) -> SparseTensor:
        return functional.avg_pool(x, self.kernel_size, self.stride, self.padding)


class SumPool(_Pool):
    """See `functional.sum_pool`."""

    def forward(self, x: SparseTensor) -> SparseTensor:
        return functional.sum_pool(x, self.kernel_size, self.stride, self.padding)


class GlobalMaxPool(SparseModule):
    """See `functional.global_max_pool`."""

    def forward(self, x: SparseTensor) -> Tensor:
        return functional.global_max_pool(x)


class GlobalAvgPool(SparseModule):
    """See `functional.global_avg_pool`."""

    def forward(self, x: SparseTensor) -> Tensor:
        return functional.global_avg_pool(x)


class GlobalSumPool(SparseModule):
    """See `functional.global_sum_pool`."""

    def forward(self, x: SparseTensor) -> Tensor:
        return functional.global_sum_pool(x)
