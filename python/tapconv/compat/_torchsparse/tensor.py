"""torchsparse's tensors, whose coordinates a program may replace or change at any time."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tapconv import _tensor
from tapconv._arguments import per_axis, require_tensor
from tapconv._ops.sites import range_of
from tapconv._sites import Sites
from tapconv.compat._counted import counted
from tapconv.compat._mutable import MutableTensor

AnySparse = TypeVar("AnySparse", bound="SparseTensorBase")
_Movable = TypeVar("_Movable", bound="_Located")
Axes = int | Sequence[int] | Tensor


def make_ntuple(x: Axes, ndim: int) -> tuple[int, ...]:
    values: Any = x.flatten().tolist() if isinstance(x, Tensor) else x
    result = tuple(values) if isinstance(values, (list, tuple)) else (values,) * ndim
    if len(result) != ndim:
        raise ValueError(f"expected one value or {ndim}, not {x!r}")
    return result


class Level(NamedTuple):
    """The sites that stand for a tensor of coordinates, until PyTorch sees that change."""

    coords: Tensor
    version: int
    sites: Sites
    fills_box: bool  # Whether the sites are known to touch every face of their box.

    @staticmethod
    def of(coords: Tensor, sites: Sites, fills_box: bool = False) -> "Level":
        coords = counted(coords)
        return Level(coords, coords._version, sites, fills_box)

    def holds(self, coords: Tensor) -> bool:
        try:
            return coords is self.coords and coords._version == self.version
        except RuntimeError:  # A deep copy that is made in inference mode has no version.
            return False

    def corners(self) -> tuple[list[int], list[int]]:
        """The least and the greatest position on each axis, of sites that are not empty. May wait for the GPU."""
        sites = self.sites
        if self.fills_box:
            extremes = [[0, 0, 0], [extent - 1 for extent in sites.spatial_shape]]
        else:
            extremes = [corner[1:] for corner in range_of(sites._grid_coords)]
        least, greatest = ([a + b for a, b in zip(corner, sites.origin, strict=True)] for corner in extremes)
        return least, greatest


class _Located(MutableTensor):
    """Features and coordinates, which may be NumPy arrays in a data set. As in torchsparse, moves are in place."""

    coords: Any

    @property
    def feats(self) -> Any:
        return self._features

    @feats.setter
    def feats(self, feats: Any) -> None:
        self._features = feats

    F = feats

    @property
    def C(self) -> Any:
        return self.coords

    @C.setter
    def C(self, coords: Any) -> None:
        self.coords = coords

    def to(self: _Movable, device: torch.device | str | int, non_blocking: bool = True) -> _Movable:
        # A copy to the host always waits, or a layer could read the values before they had arrived.
        non_blocking = non_blocking and torch.device(device).type != "cpu"
        self.feats = self.feats.to(device, non_blocking=non_blocking)
        self.coords = self.coords.to(device, non_blocking=non_blocking)
        return self

    def cuda(self: _Movable) -> _Movable:
        self.feats, self.coords = self.feats.cuda(), self.coords.cuda()
        return self

    def cpu(self: _Movable) -> _Movable:
        return self.to("cpu")

    def half(self: _Movable) -> _Movable:
        self.feats = self.feats.half()
        return self

    def detach(self: _Movable) -> _Movable:
        self.feats = self.feats.detach()
        if self.coords.requires_grad:  # Otherwise the same tensor keeps its maps.
            self.coords = self.coords.detach()
        return self

    def __add__(self: _Movable, other: "_Located") -> _Movable:
        """Row by row, whatever the coordinates of `other` are."""
        return self._with_features(self._features + other._features)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(feats={list(self.feats.shape)}, coords={list(self.coords.shape)})"


class PointTensor(_Located):
    """Features at points, with the dictionaries in which programs keep their lookups."""

    def __init__(
        self, feats: Any, coords: Any, idx_query: dict[Any, Any] | None = None, weights: dict[Any, Any] | None = None
    ) -> None:
        self.feats, self.coords = feats, coords
        self.idx_query = {} if idx_query is None else idx_query
        self.weights = {} if weights is None else weights
        self.additional_features: dict[str, dict[Any, Any]] = {"idx_query": {}, "counts": {}}


class SparseTensorBase(_Located):
    """Sites are kept in `kmaps`, because programs hand that on to each tensor that they make on the same rows."""

    def __init__(self, feats: Any, coords: Any, stride: Axes = 1) -> None:
        self.feats, self.coords, self.s = feats, coords, stride

    @property
    def s(self) -> tuple[int, ...]:
        return self.stride

    @s.setter
    def s(self, stride: Axes) -> None:
        self.stride = per_axis(make_ntuple(stride, 3), 3, "stride")

    def _kernel_maps(self) -> dict[Any, Any]:
        raise NotImplementedError

    def _cells(self) -> Tensor:
        """The coordinates as tapconv's: `(sample, x, y, z)`, divided by the stride."""
        raise NotImplementedError

    @staticmethod
    def _coords_of(sites: Sites, stride: tuple[int, ...]) -> Tensor:
        """The inverse of `_cells`."""
        raise NotImplementedError

    def _level(self) -> Level:
        maps = self._kernel_maps()
        level: Level | None = maps.get(self.stride)
        if level is None or not level.holds(self.coords):
            require_tensor(self.coords, "coords")
            if self.coords.shape[1:] != (4,):
                raise ValueError(f"coords must be [N, 4], with the sample's index, not {list(self.coords.shape)}")
            level = maps[self.stride] = Level.of(self.coords, Sites(self._cells()), fills_box=True)
            self.coords = level.coords
        return level

    def _native(self) -> _tensor.SparseTensor:
        sites = self._level().sites
        return _tensor.SparseTensor._on(sites, _tensor._checked(self._features, sites))


def require_input(value: object, kind: type[SparseTensorBase] = SparseTensorBase) -> None:
    if not isinstance(value, kind):
        actual = f"{type(value).__module__}.{type(value).__name__}"
        raise TypeError(f"input must be a SparseTensor of the same version of torchsparse, not {actual}")


def cat(inputs: Sequence[AnySparse]) -> AnySparse:
    """The channels side by side, row by row, on the coordinates of the first."""
    return inputs[0]._with_features(torch.cat([x._features for x in inputs], dim=1))
