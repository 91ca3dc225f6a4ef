"""Making the library's own copy of coordinates, and copies of that one."""

from typing import Any

import torch
from torch import Tensor

from tapconv import _core, _settings
from tapconv._backends.choice import choice_for, is_capturing
from tapconv._backends.pytorch.cells import cells_of
from tapconv._ops.cache import Copy, cache_of
from tapconv._ops.operation import operation
from tapconv._ops.schema import Axes
from tapconv._tracing import is_watched

_INT32_MAX = 2**31 - 1


@operation(native_name="check_sites")
def own_sites(coords: Tensor, grid: Axes, batch_size: int | None, check: bool) -> Tensor:
    """A contiguous int32 copy, on which maps stay true whatever the caller does. Compilers would drop a plain copy."""
    return coords.new_empty(coords.shape, dtype=torch.int32)


@own_sites.native
def _(coords: Tensor, grid: Axes, batch_size: int | None, check: bool) -> Tensor:
    if check and coords.is_cuda and coords.dtype in (torch.int32, torch.int64) and not is_capturing(coords.device):
        own, samples, index = _core.own_sites(coords, grid, batch_size)
        cache = cache_of(own)
        cache.samples = samples
        cache.keep_index(index)
        return own
    _core.check_grid(grid, batch_size)
    return _owned(_core.check_sites, coords, grid, batch_size, check and not coords.is_meta)


@own_sites.pytorch
def _(*arguments: Any) -> Tensor:
    def check_sites(coords: Tensor, grid: Axes, batch_size: int | None) -> int:
        if (cells_of(coords, grid, batch_size) < 0).any():
            _core.check_sites(coords.cpu(), grid, batch_size)  # It names the row and the axis.
        return int(coords[:, 0].max()) + 1 if coords.shape[0] else 0

    return _owned(check_sites, *arguments)


def copy_of(coords: Tensor) -> Tensor:
    """A contiguous one."""
    return (
        _core.copy_coords(coords) if _has_quick_route(coords) else coords.clone(memory_format=torch.contiguous_format)
    )


def range_of(coords: Tensor) -> tuple[list[int], list[int]]:
    """The least and the greatest value in each column. There must be rows. Waits for the GPU."""
    if _has_quick_route(coords):
        return _core.coords_range(coords)
    least, greatest = torch.stack(coords.aminmax(dim=0)).tolist()
    return least, greatest


def _has_quick_route(coords: Tensor) -> bool:
    """The library takes a fraction of the host's time that PyTorch's operations do."""
    is_plain = not is_watched() and type(coords) is Tensor and coords.dtype is torch.int32
    return is_plain and coords.is_cuda and choice_for(coords.device)["check_sites"]


def _owned(check_sites: Any, coords: Tensor, grid: Axes, batch_size: int | None, check: bool) -> Tensor:
    check = check or (_settings.debug.get() == "1" and not is_capturing(coords.device) and not coords.is_meta)
    if coords.dtype is torch.int32:
        coords = own = copy_of(coords)
    else:
        coords = coords.long().contiguous()
        # Narrowing could wrap a bad value into the grid.
        own = (coords if check else coords.clamp(-1, _INT32_MAX)).int()
    cache = cache_of(own)
    cache.captured = cache.is_capturing()
    if check:  # Last, because the GPU stands idle after it.
        cache.samples = check_sites(coords, grid, batch_size)
    return own


@operation(native_name="check_sites")
def shifted_coords(coords: Tensor, shift: Axes) -> Tensor:
    """The copy that a caller sees within a graph. A tracer would drop a change to it, so its fake tensor is watched."""
    copy = coords.new_empty(coords.shape)
    if not copy.is_inference():
        cache_of(coords).copies.append(Copy(copy, copy._version))
    return copy


@shifted_coords.native
@shifted_coords.pytorch
def shifted(coords: Tensor, shift: Axes) -> Tensor:
    """A copy with `shift` added to the positions. It goes axis by axis, as sending a vector to a GPU would wait."""
    result = copy_of(coords)
    for axis, cells in enumerate(shift):
        if cells:
            result[:, 1 + axis].add_(cells)
    return result
