"""The values of FlexGEMM's settings, and what they mean to tapconv."""

import contextlib
import sys
from typing import Any

import torch
from torch import Tensor


class Algorithm:
    EXPLICIT_GEMM = "explicit_gemm"
    IMPLICIT_GEMM = "implicit_gemm"
    IMPLICIT_GEMM_SPLITK = "implicit_gemm_splitk"
    MASKED_IMPLICIT_GEMM = "masked_implicit_gemm"
    MASKED_IMPLICIT_GEMM_SPLITK = "masked_implicit_gemm_splitk"


class SerializationMode:
    BXYZ = 0
    Z_ORDER = 1
    HILBERT = 2


class SparseConv3dOutCoordAlgorithm:
    HASHMAP = 0
    EXPAND_UNIQUE = 1


_ALGORITHMS = {
    Algorithm.EXPLICIT_GEMM: "explicit",
    Algorithm.IMPLICIT_GEMM: "implicit",
    Algorithm.IMPLICIT_GEMM_SPLITK: "implicit_split_k",
    Algorithm.MASKED_IMPLICIT_GEMM: "masked",
    Algorithm.MASKED_IMPLICIT_GEMM_SPLITK: "auto",  # FlexGEMM's default, which also splits only where that pays.
}
_CURVES = {SerializationMode.BXYZ: None, SerializationMode.Z_ORDER: "z_order", SerializationMode.HILBERT: "hilbert"}
_SETTINGS = sys.modules[__name__.rpartition(".")[0]]  # Read at each call.
_NO_CHANGE = contextlib.nullcontext()


def native_algorithm(algorithm: str | None = None) -> str:
    algorithm = _SETTINGS.ALGORITHM if algorithm is None else algorithm
    if algorithm not in _ALGORITHMS:
        raise ValueError(f"the algorithm must be one of {', '.join(_ALGORITHMS)}, not {algorithm!r}")
    return _ALGORITHMS[algorithm]


def output_curve() -> str | None:
    """The curve along which created sites are ordered, unless they are lexicographic."""
    if (mode := _SETTINGS.SERIALIZATION_MODE) not in _CURVES:
        raise ValueError(f"SERIALIZATION_MODE must be a SerializationMode, not {mode!r}")
    return _CURVES[mode]


def uncast(feats: Tensor, weight: Tensor) -> contextlib.AbstractContextManager[Any]:
    """FlexGEMM's kernels ignore autocast. It is left on only for mixed operands, which they refuse."""
    device_type = feats.device.type
    if torch.is_autocast_enabled(device_type) and feats.dtype is weight.dtype:
        return torch.autocast(device_type, enabled=False)
    return _NO_CHANGE
