"""From FlexGEMM's `coords` and `shape` to sites."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from tapconv._backends.choice import is_capturing
from tapconv._tensor import SparseTensor
from tapconv.compat._counted import counted
from tapconv.compat._tables import blank_at


class Watched:
    """The tensors that a cache was made from, to notice that they have been changed in place."""

    def __init__(self, *tensors: Tensor | None) -> None:
        # Each tensor's version, or a copy of one that cannot be made to count any.
        self._states: list[tuple[weakref.ref[Tensor], int | Tensor]] = []
        for tensor in tensors:
            if tensor is not None:
                stand_in = counted(tensor)
                self._states.append((weakref.ref(tensor), tensor._version if stand_in is tensor else stand_in))

    def changed(self, *tensors: Tensor | None) -> bool:
        """Whether any of these is such a tensor. A cache stands for other tensors whatever they hold."""
        for known, state in self._states:
            for tensor in tensors:
                if tensor is None or known() is not tensor:
                    continue
                if tensor._version != state if isinstance(state, int) else _differs(tensor, state):
                    return True
        return False

    def __reduce__(self) -> tuple[type["Watched"], tuple[()]]:
        return Watched, ()


def _differs(tensor: Tensor, copy: Tensor) -> bool:
    return not is_capturing(tensor.device) and not torch.equal(tensor, copy)


def blank_3d(coords: Tensor, shape: Sequence[int]) -> SparseTensor:
    if len(shape) != 5:
        raise ValueError(f"shape must be [batch, channels, W, H, D], not {list(shape)}")
    return blank_in(coords, shape[2:], shape[0])


def blank_in(coords: Tensor, spatial_shape: Sequence[int], batch_size: int | None) -> SparseTensor:
    # FlexGEMM never waits for the GPU to check coordinates, so neither does this.
    return blank_at(coords, spatial_shape, batch_size, check=coords.is_cpu)


def blank_around(coords: Tensor, dimensions: int) -> SparseTensor:
    """For coordinates of any sign, with any number of batch columns before the position. Waits for the GPU."""
    if coords.ndim != 2 or coords.shape[1] < dimensions:
        raise ValueError(f"coords must be [N, batch columns + {dimensions}], not {list(coords.shape)}")
    if not len(coords):
        return blank_at(coords.new_empty(0, 1 + dimensions), (1,) * dimensions, 1, check=False)
    shifted = coords.long() - coords.amin(dim=0)
    extents = (shifted.amax(dim=0) + 1).tolist()
    samples, batch_size = shifted.new_zeros(len(coords)), 1
    for column, extent in enumerate(extents[:-dimensions]):
        samples, batch_size = samples * extent + shifted[:, column], batch_size * extent
    coords = torch.cat([samples[:, None], shifted[:, -dimensions:]], dim=1)
    return blank_at(coords, extents[-dimensions:], batch_size, check=False)
