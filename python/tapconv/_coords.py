"""The coordinates that callers see. They are copies of those that the kernels read, and are watched for changes."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tapconv import _core


class Copy(NamedTuple):
    tensor: Tensor
    version: int
    # On the CPU, what it should hold: NumPy can write there without PyTorch counting a version.
    expected: Tensor | None


# A compiled graph is given only the kernels' coordinates, so its operators find the copies by that memory.
_by_memory: weakref.WeakKeyDictionary[torch.UntypedStorage, list[Copy]] = weakref.WeakKeyDictionary()


def shifted(coords: Tensor, shift: Sequence[int]) -> Tensor:
    """A copy with `shift` added to the positions. It goes axis by axis, as sending a vector to a GPU would wait."""
    result = coords.clone(memory_format=torch.contiguous_format)
    for axis, cells in enumerate(shift):
        if cells:
            result[:, 1 + axis].add_(cells)
    return result


def hand_out(coords: Tensor, origin: Sequence[int], copies: list[Copy]) -> Tensor:
    """The positions of `coords`, which count from `origin`, as a new tensor that joins the watched `copies`."""
    with torch.inference_mode(False):  # Tensors that are made in inference mode count no versions.
        tensor = shifted(coords, origin)
    copies.append(Copy(tensor, tensor._version, tensor.clone() if tensor.is_cpu else None))
    _by_memory[coords.untyped_storage()] = copies
    return tensor


def any_changed(copies: Sequence[Copy]) -> bool:
    for tensor, version, expected in copies:
        if tensor._version != version or (expected is not None and not _core.same_bytes(tensor, expected)):
            return True
    return False


def require_unchanged(copies: Sequence[Copy]) -> None:
    if any_changed(copies):
        raise RuntimeError(
            "the coords of these sites were changed in place, through this SparseTensor or another on the same Sites. "
            "Change coords.clone() instead, and make a new SparseTensor from it"
        )


def watched(coords: Tensor) -> Tensor:
    """For operators: the kernels' `coords`, unless a copy of them has been changed."""
    require_unchanged(_by_memory.get(coords.untyped_storage(), ()))
    return coords


def watch_fake(coords: Tensor, copy: Tensor) -> Tensor:
    """A graph would drop a change that the traced code itself makes, so a tracer's fake tensors are watched too."""
    if not copy.is_inference():
        vars(coords).setdefault("_tapconv_copies", []).append(Copy(copy, copy._version, None))
    return copy


def require_unchanged_fakes(tensors: Sequence[Tensor]) -> None:
    for coords in tensors:
        require_unchanged(vars(coords).get("_tapconv_copies", ()))
