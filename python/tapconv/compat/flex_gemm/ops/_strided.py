"""What the operations that go from one set of coordinates to another share."""

from typing import Any

import torch
from torch import Tensor

from tapconv.compat.flex_gemm.ops._layout import Shape, warn_if_channels_seem_last, with_channels
from tapconv.compat.flex_gemm.ops.neighbor_cache import NeighborCache, build_neighbor_cache

Result = tuple[Tensor, Tensor, torch.Size | None, NeighborCache]


def cache_for(
    feats: Tensor,
    coords: Tensor,
    shape: Shape | None,
    output_coords: Tensor | None,
    output_shape: Shape | None,
    cache: NeighborCache | None,
    transposed: bool,
    **kernel: Any,
) -> NeighborCache:
    """As in FlexGEMM, a cache that is given stands for the kernel's geometry."""
    if cache is not None:
        cache.assert_match(input_coords=coords, output_coords=output_coords, is_transposed=transposed)
        return cache
    cache = build_neighbor_cache(
        coords,
        output_coords,
        submanifold=False,
        input_shape=shape,
        output_shape=output_shape,
        transpose=transposed,
        **kernel,
    )
    warn_if_channels_seem_last(shape, len(cache._window.stride), feats)
    return cache


def result(feats: Tensor, output_shape: Shape | None, cache: NeighborCache) -> Result:
    shape = cache.output_shape if output_shape is None else output_shape
    return feats, cache.output_coords, with_channels(shape, len(cache._window.stride), feats.shape[1]), cache
