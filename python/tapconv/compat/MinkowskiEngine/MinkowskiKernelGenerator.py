"""The shape of a kernel, and the sites that a layer with that kernel writes to."""

import math
from collections.abc import Sequence
from enum import Enum

import torch

from tapconv._arguments import per_axis
from tapconv._grid import Geometry
from tapconv.compat._strided import mirrored
from tapconv.compat.MinkowskiEngine.MinkowskiCoordinateManager import CoordinateMapKey
from tapconv.compat.MinkowskiEngine.MinkowskiSparseTensor import SparseTensor, whole_cells
from tapconv.functional._offsets import Offsets

Coordinates = CoordinateMapKey | SparseTensor | torch.Tensor | None


class RegionType(Enum):
    HYPER_CUBE = 0
    HYPER_CROSS = 1
    CUSTOM = 2

    def __int__(self) -> int:
        return self.value


class KernelGenerator:
    def __init__(
        self,
        kernel_size: int | Sequence[int] = -1,
        stride: int | Sequence[int] = 1,
        dilation: int | Sequence[int] = 1,
        is_transpose: bool = False,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offsets: torch.Tensor | None = None,
        expand_coordinates: bool = False,
        axis_types: Sequence[RegionType] | None = None,
        dimension: int | None = -1,
    ) -> None:
        if dimension is None or not 1 <= dimension <= 4:
            raise ValueError(f"dimension must be 1 to 4, not {dimension}")
        self.region_type = RegionType(region_type)
        if self.region_type is RegionType.CUSTOM or region_offsets is not None or axis_types is not None:
            raise NotImplementedError("MinkowskiEngine 0.5 runs no custom or hybrid kernel: use tapconv.nn.OffsetConv")
        self.dimension = dimension
        self.kernel_size = list(per_axis(kernel_size, dimension, "kernel_size"))
        self.kernel_stride = list(per_axis(stride, dimension, "stride"))
        self.kernel_dilation = list(per_axis(dilation, dimension, "dilation"))
        self.expand_coordinates = expand_coordinates
        if self.region_type is RegionType.HYPER_CROSS and math.prod(self.kernel_size) % 2 == 0:
            raise ValueError(f"a cross must have an odd kernel_size, not {self.kernel_size}")
        self._cross = self._cross_offsets() if self.region_type is RegionType.HYPER_CROSS else None
        self.kernel_volume = math.prod(self.kernel_size) if self._cross is None else len(self._cross)
        # An odd axis is centred, and an even one starts at its site.
        steps = zip(self.kernel_size, self.kernel_dilation, strict=True)
        self._padding = tuple(size // 2 * step if size % 2 else 0 for size, step in steps)

    def _cross_offsets(self) -> Offsets:
        """The centre, then each axis from 1 up to its radius and from minus its radius up to -1."""
        offsets = [(0,) * self.dimension]
        for axis, (size, step) in enumerate(zip(self.kernel_size, self.kernel_dilation, strict=True)):
            for cells in *range(1, size // 2 + 1), *range(-(size // 2), 0):
                offsets.append(tuple(cells * step * (other == axis) for other in range(self.dimension)))
        return tuple(offsets)

    def _route(self, x: SparseTensor, coordinates: Coordinates, transposed: bool) -> tuple[CoordinateMapKey, Geometry]:
        """The key of a layer's result, and the geometry that joins the cells of the two keys."""
        if self.dimension != x.D:
            raise ValueError(f"the layer has {self.dimension} dimensions, but its input has {x.D}")
        stride = tuple(self.kernel_stride)
        geometry = Geometry(tuple(self.kernel_size), stride, self._padding, tuple(self.kernel_dilation), transposed)
        if coordinates is None or isinstance(coordinates, torch.Tensor):
            return self._default_key(x, coordinates, geometry), geometry
        if isinstance(coordinates, SparseTensor):
            x._require_same_manager(coordinates)
        key = coordinates._key if isinstance(coordinates, SparseTensor) else coordinates
        coarse, fine = (x._key, key) if transposed else (key, x._key)
        return key, geometry._replace(stride=_divided(coarse.tensor_stride, fine.tensor_stride))

    def _default_key(self, x: SparseTensor, coordinates: torch.Tensor | None, geometry: Geometry) -> CoordinateMapKey:
        manager, before = x._manager, x._key.tensor_stride
        if not (geometry.transposed or self.expand_coordinates or coordinates is not None):
            return x._key if max(geometry.stride) == 1 else manager.stride(x._key, geometry.stride)
        if geometry.transposed:
            after = _divided(before, geometry.stride)
        else:
            after = tuple(a * b for a, b in zip(before, geometry.stride, strict=True))
        if coordinates is not None:
            return manager.insert_and_map(whole_cells(coordinates), after)[0]
        if not self.expand_coordinates and (key := CoordinateMapKey(after)) in manager._sites:
            return key
        if self._cross is not None:
            raise NotImplementedError("tapconv's adapter creates no sites with a cross: give the layer its coordinates")
        reaching = geometry if geometry.transposed else mirrored(geometry)
        return manager._add(manager._sites_of(x._key)._reached(reaching), after)

    def __repr__(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.kernel_stride}, dilation={self.kernel_dilation}"


def _divided(coarse: Sequence[int], fine: Sequence[int]) -> tuple[int, ...]:
    if not all(b and a and a % b == 0 for a, b in zip(coarse, fine, strict=True)):
        raise ValueError(f"the tensor stride {list(coarse)} must be a multiple of {list(fine)} for this layer")
    return tuple(a // b for a, b in zip(coarse, fine, strict=True))
