"""The batch norm within the layers of MinkowskiEngine and torchsparse."""

import torch
from torch import Tensor

from tapconv._tracing import is_tracing
from tapconv.nn._norm import normalize_rows


class RowBatchNorm(torch.nn.BatchNorm1d):
    """PyTorch's layer, on tapconv's kernels for many rows of few channels."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if input.ndim != 2 or is_tracing() else normalize_rows(self, input)
