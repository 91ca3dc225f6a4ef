"""The back end for any device: every operation in plain PyTorch, which the settings call `pytorch`.

It keeps to what Apple's MPS has, so float64 appears only where the operands have it. Results are those of the native
back end up to rounding, and in the same order. Unlike that one, it often waits for the device.
"""

from tapconv._backends.pytorch.curves import decode_sites, encode_sites
from tapconv._backends.pytorch.lookup import find_corners, find_rows, from_dense, nonzero_sites, prune_sites, to_dense
from tapconv._backends.pytorch.maps import check_sites, conv_map, count_pairs, reached_sites, submanifold_map
from tapconv._backends.pytorch.products import bias_grad, conv, conv_grads
from tapconv._backends.pytorch.reductions import reduce, reduce_grad
from tapconv._backends.pytorch.voxels import voxelize

__all__ = [
    "NAME",
    "bias_grad",
    "check_sites",
    "conv",
    "conv_grads",
    "conv_map",
    "count_pairs",
    "decode_sites",
    "encode_sites",
    "find_corners",
    "find_rows",
    "from_dense",
    "nonzero_sites",
    "prune_sites",
    "reached_sites",
    "reduce",
    "reduce_grad",
    "submanifold_map",
    "to_dense",
    "voxelize",
]

NAME = "pytorch"
