"""Coordinates are `(sample, x, y, z)`, divided by the stride at each level."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tapconv import _tensor
from tapconv._sites import Sites
from tapconv.compat._strided import in_finest_units
from tapconv.compat._torchsparse import tensor as shared
from tapconv.compat._torchsparse.tensor import Axes, PointTensor, SparseTensorBase, make_ntuple
from tapconv.compat.torchsparse2.utils.tensor_cache import TensorCache

__all__ = ["PointTensor", "SparseTensor", "cat", "get_allow_negative_coordinates", "set_allow_negative_coordinates"]

_allow_negative_coordinates = False


def get_allow_negative_coordinates() -> bool:
    return _allow_negative_coordinates


def set_allow_negative_coordinates(allow_negative_coordinates: bool) -> None:
    """Whether strided layers keep their outputs below zero."""
    global _allow_negative_coordinates
    _allow_negative_coordinates = allow_negative_coordinates


class SparseTensor(SparseTensorBase):
    """Any `spatial_range` is the batch size and then the grid's extents."""

    def __init__(self, feats: Any, coords: Any, stride: Axes = 1, spatial_range: Sequence[int] | None = None) -> None:
        super().__init__(feats, coords, stride)
        self.spatial_range = None if spatial_range is None else tuple(map(int, make_ntuple(spatial_range, 4)))
        self._caches = TensorCache()

    def dense(self) -> Tensor:
        """`[*spatial_range, C]`."""
        if self.spatial_range is None:
            raise ValueError("only a tensor with a spatial_range can be made dense")
        batch_size, *grid = self.spatial_range
        return _tensor.SparseTensor(self.feats, self.coords, grid, batch_size).dense().movedim(1, -1).contiguous()

    def _kernel_maps(self) -> dict[Any, Any]:
        return self._caches.kmaps

    def _cells(self) -> Tensor:
        cells: Tensor = self.coords
        return cells

    @staticmethod
    def _coords_of(sites: Sites, stride: tuple[int, ...]) -> Tensor:
        return in_finest_units(sites, ())


def cat(inputs: Sequence[SparseTensor]) -> SparseTensor:
    """As in torchsparse, the result has no `spatial_range`."""
    output = shared.cat(inputs)
    output.spatial_range = None
    return output
