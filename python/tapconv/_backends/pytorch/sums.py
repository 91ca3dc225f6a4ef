"""Sums that are as accurate as the native ones, and like them have the same bits on every run."""

import contextlib

import torch
from torch import Tensor

from tapconv._arguments import autocast_dtype


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def widened(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """In the dtype to sum in, after rounding to `dtype`."""
    dtype = dtype or tensor.dtype
    return tensor.to(dtype).to(sum_dtype(dtype))


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """Autocast would narrow the operands of a product again."""
    return torch.autocast(tensor.device.type, enabled=False) if autocast_dtype(tensor) else contextlib.nullcontext()


def add_rows(sums: Tensor, rows: Tensor, terms: Tensor) -> Tensor:
    """`sums[rows] += terms`, where rows may repeat."""
    # On a GPU `index_add_` uses atomics and `index_put_` sorts. On the CPU it is `index_put_` that uses atomics.
    return sums.index_put_((rows,), terms, accumulate=True) if sums.is_cuda else sums.index_add_(0, rows, terms)
