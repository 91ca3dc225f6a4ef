"""FlexGEMM's operations. A `shape` is that of the dense tensor: `[batch, channels, *spatial_shape]`."""

from functools import partial

from tapconv.compat.flex_gemm.ops import grid_sample, serialize, spconv
from tapconv.compat.flex_gemm.ops._conv import sparse_conv, sparse_conv_transpose, submanifold_conv
from tapconv.compat.flex_gemm.ops._layout import sparse_to_dense
from tapconv.compat.flex_gemm.ops._resample import (
    sparse_pixel_shuffle,
    sparse_pixel_unshuffle,
    sparse_pool,
    sparse_upsample,
    submanifold_pool,
)
from tapconv.compat.flex_gemm.ops.neighbor_cache import (
    NeighborCache,
    NeighborCacheT,
    build_neighbor_cache,
    compute_strided_kernel_delta_output_shape,
    compute_strided_kernel_delta_transpose_output_shape,
    compute_strided_kernel_size_output_shape,
    compute_strided_kernel_size_transpose_output_shape,
)

__all__ = [
    "NeighborCache",
    "NeighborCacheT",
    "build_neighbor_cache",
    "compute_strided_kernel_delta_output_shape",
    "compute_strided_kernel_delta_transpose_output_shape",
    "compute_strided_kernel_size_output_shape",
    "compute_strided_kernel_size_transpose_output_shape",
    "grid_sample",
    "serialize",
    "sparse_conv",
    "sparse_conv2d",
    "sparse_conv3d",
    "sparse_conv4d",
    "sparse_conv_transpose",
    "sparse_conv_transpose2d",
    "sparse_conv_transpose3d",
    "sparse_conv_transpose4d",
    "sparse_pixel_shuffle",
    "sparse_pixel_shuffle2d",
    "sparse_pixel_shuffle3d",
    "sparse_pixel_shuffle4d",
    "sparse_pixel_unshuffle",
    "sparse_pixel_unshuffle2d",
    "sparse_pixel_unshuffle3d",
    "sparse_pixel_unshuffle4d",
    "sparse_pool",
    "sparse_pool2d",
    "sparse_pool3d",
    "sparse_pool4d",
    "sparse_to_dense",
    "sparse_upsample",
    "sparse_upsample2d",
    "sparse_upsample3d",
    "sparse_upsample4d",
    "spconv",
    "submanifold_conv",
    "submanifold_conv2d",
    "submanifold_conv3d",
    "submanifold_conv4d",
    "submanifold_pool",
    "submanifold_pool2d",
    "submanifold_pool3d",
    "submanifold_pool4d",
]

# A convolution's weight says how many axes it has.
submanifold_conv2d = submanifold_conv3d = submanifold_conv4d = submanifold_conv
sparse_conv2d = sparse_conv3d = sparse_conv4d = sparse_conv
sparse_conv_transpose2d = sparse_conv_transpose3d = sparse_conv_transpose4d = sparse_conv_transpose

submanifold_pool2d = partial(submanifold_pool, _axes=2)
submanifold_pool3d = partial(submanifold_pool, _axes=3)
submanifold_pool4d = partial(submanifold_pool, _axes=4)
sparse_pool2d = partial(sparse_pool, _axes=2)
sparse_pool3d = partial(sparse_pool, _axes=3)
sparse_pool4d = partial(sparse_pool, _axes=4)
sparse_upsample2d = partial(sparse_upsample, _axes=2)
sparse_upsample3d = partial(sparse_upsample, _axes=3)
sparse_upsample4d = partial(sparse_upsample, _axes=4)
sparse_pixel_shuffle2d = partial(sparse_pixel_shuffle, _axes=2)
sparse_pixel_shuffle3d = partial(sparse_pixel_shuffle, _axes=3)
sparse_pixel_shuffle4d = partial(sparse_pixel_shuffle, _axes=4)
sparse_pixel_unshuffle2d = partial(sparse_pixel_unshuffle, _axes=2)
sparse_pixel_unshuffle3d = partial(sparse_pixel_unshuffle, _axes=3)
sparse_pixel_unshuffle4d = partial(sparse_pixel_unshuffle, _axes=4)
