"""Layers that move features to other sites, to points, or between sparse and dense tensors."""

from collections.abc import Sequence

from torch import Tensor

from tapconv import functional
from tapconv._sites import Sites
from tapconv._tensor import SparseTensor, require_sparse
from tapconv.nn._containers import SparseModule


class Upsample(SparseModule):
    """See `functional.upsample`."""

    def __init__(self, scale_factor: int | Sequence[int]) -> None:
        super().__init__()
        self.scale_factor = scale_factor

    def forward(self, x: SparseTensor, sites: Sites | SparseTensor | None = None) -> SparseTensor:
        return functional.upsample(x, self.scale_factor, sites)

    def extra_repr(self) -> str:
        return f"scale_factor={self.scale_factor}"


class Prune(SparseModule):
    """See `functional.prune`."""

    def forward(self, x: SparseTensor, keep: Tensor) -> SparseTensor:
        return functional.prune(x, keep)


class Add(SparseModule):
    """See `functional.add`."""

    def forward(self, a: SparseTensor, b: SparseTensor) -> SparseTensor:
        return functional.add(a, b)


class Cat(SparseModule):
    """See `functional.cat`."""

    def forward(self, *tensors: SparseTensor) -> SparseTensor:
        return functional.cat(tensors)


class Sample(SparseModule):
    """See `functional.sample`."""

    normalize = True  # A layer that was pickled may have none.

    def __init__(self, mode: str = "linear", normalize: bool = True) -> None:
        super().__init__()
        self.mode = mode
        self.normalize = normalize

    def forward(self, x: SparseTensor, points: Tensor) -> Tensor:
        return functional.sample(x, points, self.mode, self.normalize)

    def extra_repr(self) -> str:
        return f"mode={self.mode!r}" + ("" if self.normalize else ", normalize=False")


class ToDense(SparseModule):
    """See `SparseTensor.dense`."""

    def forward(self, x: SparseTensor) -> Tensor:
        require_sparse(x)
        return x.dense()


class FromDense(SparseModule):
    """See `SparseTensor.from_dense`."""

    def forward(self, dense: Tensor) -> SparseTensor:
        return SparseTensor.from_dense(dense)
