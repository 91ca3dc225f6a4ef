from collections.abc import Sequence

import torch

from tapconv.compat._torchsparse.tensor import make_ntuple

__all__ = ["make_ntuple", "make_tensor"]


def make_tensor(x: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
    return torch.tensor(x, dtype=dtype, device=device)
