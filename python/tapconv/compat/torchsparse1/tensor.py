"""Coordinates are `(x, y, z, sample)`, in the finest grid's units at every stride."""

from typing import Any

from torch import Tensor

from tapconv._sites import Sites
from tapconv.compat._strided import in_cells, in_finest_units
from tapconv.compat._torchsparse.tensor import Axes, PointTensor, SparseTensorBase

__all__ = ["PointTensor", "SparseTensor"]


class SparseTensor(SparseTensorBase):
    def __init__(self, feats: Any, coords: Any, stride: Axes = 1) -> None:
        super().__init__(feats, coords, stride)
        self.cmaps: dict[tuple[int, ...], Tensor] = {}
        self.kmaps: dict[Any, Any] = {}

    def _kernel_maps(self) -> dict[Any, Any]:
        return self.kmaps

    def _cells(self) -> Tensor:
        return in_cells(self.coords.roll(1, dims=1), self.stride)

    @staticmethod
    def _coords_of(sites: Sites, stride: tuple[int, ...]) -> Tensor:
        return in_finest_units(sites, stride).roll(-1, dims=1)
