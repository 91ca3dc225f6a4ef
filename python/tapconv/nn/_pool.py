"""Pooling layers, for grids with any number of axes."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from tapconv import functional
from tapconv._tensor import SparseTensor
from tapconv.functional._targets import Target, require_floor
from tapconv.nn._containers import SparseModule


class _Pool(SparseModule):
    sites: Literal["floor"] | None = None  # A layer that was pickled may have none.

    def __init__(
        self,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] | None = None,
        padding: int | Sequence[int] = 0,
        *,
        sites: Literal["floor"] | None = None,
    ) -> None:
        super().__init__()
        if sites is not None:
            require_floor(sites)
        self.sites = sites
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding

    def extra_repr(self) -> str:
        rule = f", sites={self.sites!r}" if self.sites else ""
        return f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}{rule}"


class MaxPool(_Pool):
    """See `functional.max_pool`."""

    def forward(self, x: SparseTensor, sites: Target = None) -> SparseTensor:
        return functional.max_pool(
            x, self.kernel_size, self.stride, self.padding, self.sites if sites is None else sites
        )


class AvgPool(_Pool):
    """See `functional.avg_pool`."""

    def forward(self, x: SparseTensor, sites: Target = None) -> SparseTensor:
        return functional.avg_pool(
            x, self.kernel_size, self.stride, self.padding, self.sites if sites is None else sites
        )


class SumPool(_Pool):
    """See `functional.sum_pool`."""

    def forward(self, x: SparseTensor, sites: Target = None) -> SparseTensor:
        return functional.sum_pool(
            x, self.kernel_size, self.stride, self.padding, self.sites if sites is None else sites
        )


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
