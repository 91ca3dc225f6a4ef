"""Refusing results that share memory with each other or with operands."""

import math
import types
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor


class _Footprint(NamedTuple):
    buffer: int
    begin: int
    end: int
    name: str
    layout: np.ndarray[Any, Any]  # It has the tile's addresses, which may be a device's, so it is never read.


def require_apart(results: dict[str, Tensor], operands: dict[str, Tensor]) -> None:
    """Both hold matrices by name. Operands may overlap anything but a result."""
    for name, tile in results.items():
        if tile.numel() and _overlaps_itself(tile):
            strides = " and ".join(map(str, tile.stride()))
            raise ValueError(f"{name} has elements that share an address: its strides are {strides}")
    footprints = [_footprint(name, tile) for name, tile in (operands | results).items() if tile.numel()]
    footprints.sort(key=lambda footprint: (footprint.buffer, footprint.begin))
    for index, first in enumerate(footprints, 1):
        for later in footprints[index:]:
            if later.buffer != first.buffer or later.begin >= first.end:
                break
            if (first.name in results or later.name in results) and np.shares_memory(first.layout, later.layout):
                raise ValueError(f"{first.name} overlaps {later.name} in memory")


def _overlaps_itself(tile: Tensor) -> bool:
    (rows, columns), (row_stride, column_stride) = tile.shape, tile.stride()
    if 0 in (row_stride, column_stride):
        return (rows > 1 and row_stride == 0) or (columns > 1 and column_stride == 0)
    # The nearest two elements that share an address are the strides' least common multiple apart on each axis.
    unit = math.gcd(row_stride, column_stride)
    return column_stride // unit < rows and row_stride // unit < columns


def _footprint(name: str, tile: Tensor) -> _Footprint:
    size, begin = tile.element_size(), tile.data_ptr()
    strides = tuple(stride * size for stride in tile.stride())
    end = begin + sum((extent - 1) * stride for extent, stride in zip(tile.shape, strides, strict=True)) + size
    interface = {"data": (begin, True), "shape": tuple(tile.shape), "strides": strides, "typestr": f"V{size}"}
    # On MPS a pointer is a buffer's handle plus an offset, so only those into the same buffer can be compared.
    buffer = tile.untyped_storage().data_ptr() if tile.is_mps else 0
    return _Footprint(buffer, begin, end, name, np.asarray(types.SimpleNamespace(__array_interface__=interface)))
