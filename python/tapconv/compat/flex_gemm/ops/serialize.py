"""Codes along the `z_order` and `hilbert` curves."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tapconv import functional
from tapconv.compat.flex_gemm._shapes import blank_3d


def encode_seq(coords: Tensor, shape: Sequence[int], mode: str = "z_order") -> Tensor:
    """int32 if the codes need no more than its 32 bits, the sign's included, and int64 otherwise."""
    codes = functional.encode_sites(blank_3d(coords, shape), mode)
    bits = (int(shape[0]) - 1).bit_length() + 3 * (int(max(shape[2:])) - 1).bit_length()
    return codes.int() if bits <= 32 else codes


def decode_seq(code: Tensor, shape: Sequence[int], mode: str = "z_order") -> Tensor:
    unsigned = code.long() & 0xFFFFFFFF if code.dtype is torch.int32 else code
    return functional.decode_sites(unsigned, shape[2:], mode)
