"""FlexGEMM's convolutions, and the settings that clients assign on this module."""

from tapconv.compat.flex_gemm.ops.spconv._options import Algorithm, SerializationMode, SparseConv3dOutCoordAlgorithm
from tapconv.compat.flex_gemm.ops.spconv.sparse_conv3d import sparse_conv3d
from tapconv.compat.flex_gemm.ops.spconv.submanifold_conv3d import (
    SubMConv3dFunction,
    sparse_submanifold_conv,
    sparse_submanifold_conv3d,
    sparse_submanifold_conv_any_offset,
)

__all__ = [
    "Algorithm",
    "SerializationMode",
    "SparseConv3dOutCoordAlgorithm",
    "SubMConv3dFunction",
    "set_algorithm",
    "set_hashmap_ratio",
    "sparse_conv3d",
    "sparse_submanifold_conv",
    "sparse_submanifold_conv3d",
    "sparse_submanifold_conv_any_offset",
]

ALGORITHM = Algorithm.MASKED_IMPLICIT_GEMM_SPLITK
SERIALIZATION_MODE = SerializationMode.BXYZ
# These have no effect: tapconv sizes its own tables.
HASHMAP_RATIO = 2.0
OUT_COORD_HASHMAP_RATIO = 1.1
OUT_COORD_ALGO = SparseConv3dOutCoordAlgorithm.HASHMAP


def set_algorithm(algorithm: str) -> None:
    global ALGORITHM
    ALGORITHM = algorithm


def set_hashmap_ratio(ratio: float) -> None:
    global HASHMAP_RATIO
    HASHMAP_RATIO = ratio
