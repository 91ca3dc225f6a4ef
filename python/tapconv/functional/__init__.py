"""Operations on sparse tensors, dense convolutions and tiled products."""

from tapconv.functional._attention import attention, packed_attention
from tapconv.functional._batch import broadcast
from tapconv.functional._conv import sparse_conv, sparse_conv_transpose, submanifold_conv
from tapconv.functional._curves import decode_sites, encode_sites
from tapconv.functional._dense import conv1d, conv2d, conv3d, conv_plan
from tapconv.functional._offsets import offset_conv
from tapconv.functional._points import find_rows, pool_points, splat
from tapconv.functional._pool import avg_pool, global_avg_pool, global_max_pool, global_sum_pool, max_pool, sum_pool
from tapconv.functional._resample import add, cat, prune, sample, upsample
from tapconv.functional._tiled import tiled_matmul

__all__ = [
    "add",
    "attention",
    "avg_pool",
    "broadcast",
    "cat",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_plan",
    "decode_sites",
    "encode_sites",
    "find_rows",
    "global_avg_pool",
    "global_max_pool",
    "global_sum_pool",
    "max_pool",
    "offset_conv",
    "packed_attention",
    "pool_points",
    "prune",
    "sample",
    "sparse_conv",
    "sparse_conv_transpose",
    "splat",
    "submanifold_conv",
    "sum_pool",
    "tiled_matmul",
    "upsample",
]
