"""The cells of a dense tensor where any channel is not zero."""

import math

import torch
from torch import Tensor

from tapconv import _core
from tapconv._ops.operation import created_rows, operation


@operation(creates_sites=True)
def nonzero_sites(dense: Tensor) -> Tensor:
    rows = created_rows(dense, lambda: dense.shape[0] * math.prod(dense.shape[2:]))
    return dense.new_empty(rows, dense.ndim - 1, dtype=torch.int32)


@nonzero_sites.native
def _(dense: Tensor) -> Tensor:
    return _core.nonzero_sites(dense.contiguous())


@nonzero_sites.pytorch
def _(dense: Tensor) -> Tensor:
    return (dense != 0).any(1).nonzero().to(torch.int32, memory_format=torch.contiguous_format)
