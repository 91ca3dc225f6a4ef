"""Convolutions whose kernel is a box, `[C_out, *kernel, C_in]`, or by `kernel_delta` a list, `[C_out, taps, C_in]`."""

from typing import Any

from torch import Tensor

from tapconv import functional
from tapconv._tracing import untraced
from tapconv.compat.flex_gemm import config
from tapconv.compat.flex_gemm.ops._layout import Shape
from tapconv.compat.flex_gemm.ops._strided import Result, cache_for, result
from tapconv.compat.flex_gemm.ops._window import PerAxis
from tapconv.compat.flex_gemm.ops.neighbor_cache import NeighborCache, build_neighbor_cache
from tapconv.compat.flex_gemm.ops.spconv._options import native_algorithm
from tapconv.functional._conv import convolve


@untraced
def submanifold_conv(
    feats: Tensor,
    coords: Tensor,
    shape: Shape | None,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    dilation: PerAxis = None,
    kernel_delta: Tensor | None = None,
    symmetric: bool | None = None,
    neighbor_cache: NeighborCache | None = None,
    algorithm: str | None = None,
) -> tuple[Tensor, NeighborCache]:
    if neighbor_cache is None:
        kernel = _kernel(weight, kernel_delta)
        neighbor_cache = build_neighbor_cache(coords, submanifold=True, input_shape=shape, dilation=dilation, **kernel)
    else:
        neighbor_cache.assert_match(input_coords=coords, output_coords=coords)
    return _convolve(feats, weight, bias, neighbor_cache, algorithm), neighbor_cache


def sparse_conv(
    feats: Tensor, coords: Tensor, shape: Shape | None, weight: Tensor, bias: Tensor | None = None, **options: Any
) -> Result:
    """Returns the features, their coordinates and shape, and a cache. The options are those of `_strided_conv`."""
    return _strided_conv(feats, coords, shape, weight, bias, False, **options)


def sparse_conv_transpose(
    feats: Tensor, coords: Tensor, shape: Shape | None, weight: Tensor, bias: Tensor | None = None, **options: Any
) -> Result:
    """As `sparse_conv`, with which it shares a cache through `.T`."""
    return _strided_conv(feats, coords, shape, weight, bias, True, **options)


@untraced
def _strided_conv(
    feats: Tensor,
    coords: Tensor,
    shape: Shape | None,
    weight: Tensor,
    bias: Tensor | None,
    transposed: bool,
    /,
    *,
    kernel_delta: Tensor | None = None,
    stride: PerAxis = None,
    dilation: PerAxis = None,
    padding: PerAxis = None,
    offset: PerAxis = None,
    output_coords: Tensor | None = None,
    output_shape: Shape | None = None,
    neighbor_cache: NeighborCache | None = None,
    algorithm: str | None = None,
) -> Result:
    if kernel_delta is None and padding is None:
        padding = 0
    kernel = _kernel(weight, kernel_delta) | {
        "stride": stride,
        "dilation": dilation,
        "padding": padding,
        "offset": offset,
    }
    cache = cache_for(feats, coords, shape, output_coords, output_shape, neighbor_cache, transposed, **kernel)
    return result(_convolve(feats, weight, bias, cache, algorithm), output_shape, cache)


def _kernel(weight: Tensor, kernel_delta: Tensor | None) -> dict[str, Any]:
    if weight.ndim < 3:
        raise ValueError(f"weight must be [C_out, *kernel, C_in], not {list(weight.shape)}")
    return {"kernel_size": weight.shape[1:-1]} if kernel_delta is None else {"kernel_delta": kernel_delta}


def _convolve(
    feats: Tensor, weight: Tensor, bias: Tensor | None, cache: NeighborCache, algorithm: str | None
) -> Tensor:
    x, sites, geometry = cache._input(feats), cache._target.sites, cache._window.geometry
    algorithm = native_algorithm(algorithm or config.DEFAULT_SPCONV_ALGORITHM)
    taps = (cache.num_kernels,) if geometry is None else geometry.kernel
    if weight.shape[1:-1] != taps:
        if weight.shape[1:-1].numel() != cache.num_kernels or (geometry is not None and weight.ndim != 3):
            raise ValueError(f"the cache was made for a kernel of {taps}, but weight is {list(weight.shape)}")
        weight = weight.reshape(weight.shape[0], *taps, weight.shape[-1])
    if geometry is None or min(geometry.padding) < 0:
        options = cache._window.stride, sites, cache.is_transposed
        return functional.offset_conv(x, weight.flatten(1, -2), cache._window.offsets, bias, *options).features
    is_submanifold = sites is x._sites and cache.num_kernels % 2 and not cache.is_transposed
    direction = None if is_submanifold else cache.is_transposed
    _, stride, padding, dilation, _ = geometry
    return convolve(x, weight, bias, stride, padding, dilation, 1, sites, algorithm, direction)._features
