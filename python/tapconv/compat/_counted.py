"""Noticing changes to coordinates that were made in inference mode, where PyTorch counts no versions."""

import weakref

import torch
from torch import Tensor

from tapconv._ops.indices import indices_from
from tapconv._tracing import untraced


@untraced
def counted(coords: Tensor) -> Tensor:
    """`coords`, with a version. An inference tensor becomes an ordinary one: the same object on the same memory.

    Looking for changes instead would make every layer wait for the GPU. PyTorch refuses the swap for a tensor that C++
    or a weak reference holds, and the result is then a copy.
    """
    if not coords.is_inference():
        return coords
    if type(coords) is not Tensor:
        return indices_from(coords)
    with torch.inference_mode(False), torch._C._DisableFuncTorch(), torch._C._DisableTorchDispatch():
        other = torch.empty(0, dtype=coords.dtype, device=coords.device)
        other.set_(coords.untyped_storage(), coords.storage_offset(), coords.shape, coords.stride())
    other.__dict__ = coords.__dict__
    try:
        torch.utils.swap_tensors(coords, other)
    except RuntimeError:
        return indices_from(coords)
    weakref.finalize(coords, id, other)  # It keeps the old tensor, which another thread may be reading.
    return coords
