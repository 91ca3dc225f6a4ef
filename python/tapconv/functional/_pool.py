"""Pooling, in windows and over whole samples."""

from collections.abc import Sequence

from torch import Tensor

from tapconv._arguments import per_axis, require_size
from tapconv._grid import Geometry
from tapconv._ops.reduce import Links, reduce
from tapconv._tensor import SparseTensor, require_sparse
from tapconv._tracing import may_need_gradient, memoized


def max_pool(
    x: SparseTensor,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
) -> SparseTensor:
    """The largest value of each channel among the sites in each window that has any, in lexicographic order.

    Absent sites take no part, so the result may be negative. NaN is larger than every number. The gradient goes to one
    row: the first tap among equals. Where a site repeats, only its lowest row is seen.

    The windows and the grid are those of `sparse_conv`, and `stride` defaults to `kernel_size`. Creating the sites
    waits for the GPU once for each input `Sites` and geometry.
    """
    return _pool(x, "max", kernel_size, stride, padding)


def avg_pool(
    x: SparseTensor,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
) -> SparseTensor:
    """As `max_pool`, but the mean over the sites that are present."""
    return _pool(x, "mean", kernel_size, stride, padding)


def sum_pool(
    x: SparseTensor,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
) -> SparseTensor:
    """As `max_pool`, but the sum."""
    return _pool(x, "sum", kernel_size, stride, padding)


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
) -> SparseTensor:
    require_sparse(x)
    features, source = x._features, x._sites
    geometry = _windows(len(source._grid.shape), kernel_size, stride, padding)
    sites = source._reached(geometry)
    map = source._map_onto(sites, geometry, may_need_gradient(features), True)
    return SparseTensor._on(sites, reduce(features, Links(None, None, False, map), reduction, map.output_rows))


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
