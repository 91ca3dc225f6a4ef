"""Pooling, in windows and over whole samples."""

from collections.abc import Sequence

from torch import Tensor

from tapconv._arguments import per_axis, require_size
from tapconv._grid import Geometry
from tapconv._ops.reduce import Links, reduce
from tapconv._tensor import SparseTensor, require_sparse
from tapconv._tracing import may_need_gradient, memoized
from tapconv.functional._targets import Target, map_onto


def max_pool(
    x: SparseTensor,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    sites: Target = None,
) -> SparseTensor:
    """The largest value of each channel among the sites in each window that has any, in lexicographic order.

    Absent sites take no part, so the result may be negative. NaN is larger than every number. The gradient goes to one
    row: the first tap among equals. Where a site repeats, only its lowest row is seen.

    The windows, the grid and `sites` are those of `sparse_conv`, and `stride` defaults to `kernel_size`. An output
    whose window is empty gets zeros. Creating the sites waits for the GPU once for each input `Sites` and geometry.
    """
    return _pool(x, "max", kernel_size, stride, padding, sites)


def avg_pool(
    x: SparseTensor,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    sites: Target = None,
) -> SparseTensor:
    """As `max_pool`, but the mean over the sites that are present."""
    return _pool(x, "mean", kernel_size, stride, padding, sites)


def sum_pool(
    x: SparseTensor,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    sites: Target = None,
) -> SparseTensor:
    """As `max_pool`, but the sum."""
    return _pool(x, "sum", kernel_size, stride, padding, sites)


def global_max_pool(x: SparseTensor) -> Tensor:
    """`[batch_size, C]`: the largest value among each sample's rows, or zero without any. The lowest of equals wins."""
    return _global_pool(x, "max")


def global_avg_pool(x: SparseTensor) -> Tensor:
    """`[batch_size, C]`: the mean of each sample's rows, or zero without any. Each row of a repeated site counts."""
    return _global_pool(x, "mean")


def global_sum_pool(x: SparseTensor) -> Tensor:
    """As `global_avg_pool`, but the sum."""
    return _global_pool(x, "sum")


def _pool(
    x: SparseTensor,
    reduction: str,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None,
    padding: int | Sequence[int],
    sites: Target,
) -> SparseTensor:
    require_sparse(x)
    return pool(x, reduction, _windows(len(x._sites._grid.shape), kernel_size, stride, padding), sites)


def pool(x: SparseTensor, reduction: str, geometry: Geometry, sites: Target) -> SparseTensor:
    """In any windows, which may be dilated or transposed."""
    target, map = map_onto(x._sites, sites, geometry, may_need_gradient(x._features), True)
    return SparseTensor._on(target, reduce(x._features, Links(None, None, False, map), reduction, map.output_rows))


@memoized
def _windows(
    dimensions: int, kernel_size: int | Sequence[int], stride: int | Sequence[int] | None, padding: int | Sequence[int]
) -> Geometry:
    kernel = per_axis(kernel_size, dimensions, "kernel_size")
    stride = kernel if stride is None else per_axis(stride, dimensions, "stride")
    return Geometry(kernel, stride, per_axis(padding, dimensions, "padding", allow_zero=True), (1,) * dimensions)


def _global_pool(x: SparseTensor, reduction: str) -> Tensor:
    require_sparse(x)
    require_size("the result, with a row for each sample,", rows=x.batch_size)
    samples = Links(x.sites._sample_indices()[:, None], scatters=True)
    return reduce(x.features, samples, reduction, x.batch_size)
