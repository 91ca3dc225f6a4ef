"""Handing PyTorch's tensors to the voxelisers of `spconv.utils`."""

import torch

from tapconv.compat.cumm import tensorview


def torch_tensor_to_tv(ten: torch.Tensor) -> tensorview.Tensor:
    return tensorview.Tensor(ten.detach())


def get_current_stream() -> int:
    return torch.cuda.current_stream().cuda_stream
