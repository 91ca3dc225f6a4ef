"""Pooling, upsampling and pixel shuffles. The forms with `2d` to `4d` in their names bind `_axes`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tapconv._arguments import per_axis
from tapconv._ops.reduce import Links, gather, reduce
from tapconv._tracing import untraced
from tapconv.compat.flex_gemm.ops._layout import Shape
from tapconv.compat.flex_gemm.ops._strided import Result, cache_for, result
from tapconv.compat.flex_gemm.ops._window import PerAxis
from tapconv.compat.flex_gemm.ops.neighbor_cache import NeighborCache, build_neighbor_cache
from tapconv.functional._pool import pool

Size = int | Sequence[int]

_REDUCTIONS = "sum", "mean", "max", "min", "prod"


def sizes(size: Size, axes: int | None, name: str) -> tuple[int, ...]:
    if axes is None:
        if not isinstance(size, Sequence):
            raise TypeError(f"{name} must have an entry for each axis, unless the name ends in 2d, 3d or 4d")
        axes = len(size)
    return per_axis(size, axes, name)


@untraced
def submanifold_pool(
    feats: Tensor,
    input_coords: Tensor,
    kernel_size: Size,
    reduce: str = "mean",
    neighbor_cache: NeighborCache | None = None,
    *,
    _axes: int | None = None,
) -> tuple[Tensor, NeighborCache]:
    kernel = sizes(kernel_size, _axes, "kernel_size")
    cache = neighbor_cache or build_neighbor_cache(input_coords, submanifold=True, kernel_size=kernel)
    cache.assert_match(input_coords=input_coords, output_coords=input_coords)
    return _pooled(feats, cache, kernel, reduce), cache


@untraced
def sparse_pool(
    feats: Tensor,
    input_coords: Tensor,
    shape: Shape | None,
    kernel_size: Size,
    stride: PerAxis = None,
    padding: PerAxis = None,
    reduce: str = "mean",
    output_coords: Tensor | None = None,
    output_shape: Shape | None = None,
    neighbor_cache: NeighborCache | None = None,
    *,
    _axes: int | None = None,
) -> Result:
    kernel = sizes(kernel_size, _axes, "kernel_size")
    window = {"kernel_size": kernel, "stride": kernel if stride is None else stride, "padding": padding or 0}
    cache = cache_for(feats, input_coords, shape, output_coords, output_shape, neighbor_cache, False, **window)
    return result(_pooled(feats, cache, kernel, reduce), output_shape, cache)


@untraced
def sparse_upsample(
    feats: Tensor,
    coords: Tensor,
    shape: Shape | None,
    scale_factor: Size,
    *,
    mode: str = "nearest",
    padding_mode: str = "normalize",
    output_coords: Tensor | None = None,
    output_shape: Shape | None = None,
    neighbor_cache: NeighborCache | None = None,
    _axes: int | None = None,
) -> Result:
    if mode != "nearest":  # FlexGEMM's revisions put a voxel's centre in different places.
        raise NotImplementedError(f"tapconv's adapter upsamples only by nearest, not {mode!r}: see functional.sample")
    scale = sizes(scale_factor, _axes, "scale_factor")
    cache = cache_for(feats, coords, shape, output_coords, output_shape, neighbor_cache, True, **_cells(scale))
    return result(_pooled(feats, cache, scale, "sum"), output_shape, cache)


@untraced
def sparse_pixel_shuffle(
    feats: Tensor,
    coords: Tensor,
    shape: Shape | None,
    upscale_factor: Size,
    output_coords: Tensor | None = None,
    output_shape: Shape | None = None,
    neighbor_cache: NeighborCache | None = None,
    *,
    _axes: int | None = None,
) -> Result:
    """From `[N, taps * C]`, in which the channels run fastest, to `[M, C]`."""
    scale = sizes(upscale_factor, _axes, "upscale_factor")
    cache = cache_for(feats, coords, shape, output_coords, output_shape, neighbor_cache, True, **_cells(scale))
    taps = _checked_taps(cache, scale)
    rows, channels = cache._input(feats).shape
    if channels % taps:
        raise ValueError(f"the {channels} channels cannot be divided among {taps} cells")
    table = cache.fwd_map
    parts = (table * taps + torch.arange(taps, dtype=table.dtype, device=table.device)).where(table >= 0, -1)
    return result(gather(feats.reshape(rows * taps, channels // taps), parts), output_shape, cache)


@untraced
def sparse_pixel_unshuffle(
    feats: Tensor,
    coords: Tensor,
    shape: Shape | None,
    downscale_factor: Size,
    output_coords: Tensor | None = None,
    output_shape: Shape | None = None,
    neighbor_cache: NeighborCache | None = None,
    *,
    _axes: int | None = None,
) -> Result:
    """The inverse of `sparse_pixel_shuffle`, with zeros for absent cells."""
    scale = sizes(downscale_factor, _axes, "downscale_factor")
    cache = cache_for(feats, coords, shape, output_coords, output_shape, neighbor_cache, False, **_cells(scale))
    _checked_taps(cache, scale)
    return result(_windows(cache._input(feats).features, cache).flatten(1), output_shape, cache)


def _cells(scale: tuple[int, ...]) -> dict[str, Size]:
    return {"kernel_size": scale, "stride": scale, "padding": 0}


def _checked_taps(cache: NeighborCache, kernel: tuple[int, ...]) -> int:
    if math.prod(kernel) != cache.num_kernels:
        raise ValueError(f"the cache was made for {cache.num_kernels} taps, not for a kernel of {kernel}")
    return cache.num_kernels


def _windows(feats: Tensor, cache: NeighborCache) -> Tensor:
    """`[outputs, taps, C]`, with zeros for absent rows."""
    return gather(feats, cache.fwd_map.view(-1, 1)).view(*cache.fwd_map.shape, feats.shape[1])


def _pooled(feats: Tensor, cache: NeighborCache, kernel: tuple[int, ...], reduction: str) -> Tensor:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduce must be one of {', '.join(_REDUCTIONS)}, not {reduction!r}")
    _checked_taps(cache, kernel)
    x, geometry = cache._input(feats), cache._window.geometry
    if reduction == "min":
        return -_pooled(-feats, cache, kernel, "max")
    if reduction == "prod":
        return _windows(feats, cache).where(cache.fwd_map[:, :, None] >= 0, 1).prod(1)
    if geometry is None or min(geometry.padding) < 0:
        return reduce(feats, Links(cache.fwd_map), reduction, cache.num_output_coords)
    return pool(x, reduction, geometry._replace(transposed=cache.is_transposed), cache._target.sites).features
