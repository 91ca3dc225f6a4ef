"""Features at distinct sites, and features at points."""

from collections.abc import Sequence
from typing import Any

import torch

from tapconv import _tensor, functional
from tapconv._arguments import per_axis
from tapconv._ops.reduce import gather
from tapconv.compat.MinkowskiEngine.MinkowskiCoordinateManager import CoordinateManager, CoordinateMapKey
from tapconv.compat.MinkowskiEngine.MinkowskiTensor import (
    REDUCTIONS,
    Binary,
    SparseTensorQuantizationMode,
    Tensor,
    require_input,
)
from tapconv.functional._points import reduce_points


class SparseTensor(Tensor):
    """Rows keep their order. Those at one site become one, as `quantization_mode` says: by default, the first."""

    quantization_mode = SparseTensorQuantizationMode.RANDOM_SUBSAMPLE
    # Only a tensor that was made from coordinates has these.
    unique_index: torch.Tensor
    inverse_mapping: torch.Tensor

    def __init__(
        self,
        features: torch.Tensor,
        coordinates: torch.Tensor | None = None,
        tensor_stride: int | Sequence[int] = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: SparseTensorQuantizationMode = SparseTensorQuantizationMode.RANDOM_SUBSAMPLE,
        allocator_type: object = None,
        minkowski_algorithm: object = None,
        requires_grad: bool | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self.quantization_mode = SparseTensorQuantizationMode(quantization_mode)
        coordinates = self._adopt(features, coordinates, coordinate_map_key, coordinate_manager, device)
        if coordinates is None:
            self._require_rows(self._manager.size(self._key))
        else:
            self._key, maps = self._manager.insert_and_map(whole_cells(coordinates), tensor_stride)
            self.unique_index, self.inverse_mapping = maps
            self._features = _merged(self._features, self.inverse_mapping, len(maps[0]), self.quantization_mode)
        if requires_grad is not None:
            self.requires_grad_(requires_grad)

    @property
    def coordinate_map_key(self) -> CoordinateMapKey:
        return self._key

    def _native(self) -> _tensor.SparseTensor:
        sites = self._manager._sites_of(self._key)
        return _tensor.SparseTensor._on(sites, _tensor._checked(self._features, sites))

    def _under(self, key: CoordinateMapKey, features: torch.Tensor) -> "SparseTensor":
        """A layer's result, in the same manager."""
        result = object.__new__(SparseTensor)
        result._features, result._manager, result._key = features, self._manager, key
        return result

    def _on_new_sites(self, y: _tensor.SparseTensor) -> "SparseTensor":
        return self._under(self._manager._add_apart(y.sites, self._key.tensor_stride), y.features)

    def _beside(self, other: Any) -> _tensor.SparseTensor:
        """An operand whose sites may differ."""
        require_input(other, SparseTensor)
        self._require_same_manager(other)
        if other.tensor_stride != self.tensor_stride:
            raise ValueError(f"the tensor strides differ: {self.tensor_stride} and {other.tensor_stride}")
        native: _tensor.SparseTensor = other._native()
        return native

    def _combined(self, other: Any, function: Binary) -> "SparseTensor":
        """On the union of different sites, this tensor is zero where it has none, and stays where `other` has none."""
        if not isinstance(other, SparseTensor) or other._key == self._key:
            return super()._combined(other, function)
        operand = self._beside(other)
        marked = operand.with_features(torch.nn.functional.pad(operand.features, (0, 1), value=1))
        union = functional.cat([self._native(), marked])
        left, right, marks = union.features.split([self.shape[1], other.shape[1], 1], dim=1)
        values = function(left, right.where(marks > 0, 1)).where(marks > 0, left)
        return self._on_new_sites(union.with_features(values))

    def features_at_coordinates(self, query_coordinates: torch.Tensor) -> torch.Tensor:
        """Linear interpolation between features that lie at their coordinates. Absent sites count as zeros."""
        points = query_coordinates if query_coordinates.is_mps else query_coordinates.double()
        if points.ndim != 2 or points.shape[1] != 1 + self.D:
            raise ValueError(f"query_coordinates must be [N, {1 + self.D}], not {list(points.shape)}")
        samples, *positions = points.detach().unbind(1)
        centred = [axis / step + 0.5 for axis, step in zip(positions, self.tensor_stride, strict=True)]
        return functional.sample(self._native(), torch.stack([samples, *centred], dim=1), normalize=False)

    def interpolate(self, X: "TensorField") -> "TensorField":
        require_input(X, TensorField)
        return X._with_features(self.features_at_coordinates(X.C))

    def slice(self, X: "TensorField | SparseTensor") -> "TensorField":
        """The row of each point of a field, or of each row that a sparse tensor was made from."""
        if isinstance(X, TensorField):
            return X._with_features(_rows_at(self._features, X.inverse_mapping(self._key)))
        self._features_of(X)
        rows = X.inverse_mapping
        return TensorField(_rows_at(self._features, rows), self.C[rows], coordinate_manager=self._manager)

    def cat_slice(self, X: "TensorField") -> "TensorField":
        require_input(X, TensorField)
        return X._with_features(torch.cat([self.slice(X).F, X.F], dim=1))

    def dense(
        self,
        shape: Sequence[int] | None = None,
        min_coordinate: torch.Tensor | None = None,
        contract_stride: bool = True,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """`[batch, C, *extents]`, `min_coordinate` and the stride. Without that corner the grid starts at zero."""
        coords = self._find_coordinates()
        stride = torch.tensor(self.tensor_stride, dtype=torch.int32)
        if not len(self) and shape is None:
            raise ValueError("a tensor without rows has no extents: give a shape")
        if min_coordinate is None:
            corner = coords[:, 1:].amin(0, keepdim=True) if len(self) else coords.new_zeros(1, self.D)
            if (corner < 0).any():
                raise ValueError(f"the least coordinate, {corner[0].tolist()}, is negative: give min_coordinate")
        else:
            corner = min_coordinate.to(coords).view(1, self.D)
            if (corner.cpu() % stride).any():
                raise ValueError(f"min_coordinate must be a multiple of the tensor stride, {self.tensor_stride}")
            coords[:, 1:] -= corner
        if contract_stride:
            coords[:, 1:] //= stride.to(self.device)
        samples, *grid = (coords.amax(0) + 1).tolist() if shape is None else (shape[0], *shape[2:])
        return _tensor.SparseTensor(self._features, coords, grid, samples).dense(), corner, stride


class TensorField(Tensor):
    """Features at floating coordinates."""

    def __init__(
        self,
        features: torch.Tensor,
        coordinates: torch.Tensor | None = None,
        tensor_stride: int | Sequence[int] = 1,
        coordinate_field_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: SparseTensorQuantizationMode = SparseTensorQuantizationMode.UNWEIGHTED_AVERAGE,
        allocator_type: object = None,
        minkowski_algorithm: object = None,
        requires_grad: bool | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self.quantization_mode = SparseTensorQuantizationMode(quantization_mode)
        coordinates = self._adopt(features, coordinates, coordinate_field_map_key, coordinate_manager, device)
        if coordinates is None:
            self._require_rows(len(self.C))
        else:
            self._key = self._manager.insert_field(coordinates.detach().to(torch.float32, copy=True), tensor_stride)
            self._coordinates = coordinates
        if requires_grad is not None:
            self.requires_grad_(requires_grad)

    @property
    def coordinate_field_map_key(self) -> CoordinateMapKey:
        return self._key

    def _points(self) -> torch.Tensor:
        return self._manager.get_coordinate_field(self._key)

    def _find_coordinates(self) -> torch.Tensor:
        return self._points().clone()

    def _rows_by_sample(self) -> list[torch.Tensor]:
        order, counts = _tensor.rows_by_sample(self._points()[:, 0].long(), 0)
        return list(order.split(counts)) if counts else []

    def sparse(
        self,
        tensor_stride: int | Sequence[int] = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        quantization_mode: SparseTensorQuantizationMode | None = None,
    ) -> SparseTensor:
        """The points' features on the sites of a key, or else on the cells that hold them."""
        key = coordinate_map_key
        if key is None:
            stride = per_axis(tensor_stride, self.D, "tensor_stride")
            cells = whole_cells(self._points())
            if max(stride) > 1:
                cells -= cells % cells.new_tensor([1, *stride])
            key, (_, rows) = self._manager.insert_and_map(cells, stride)
        else:
            rows = self.inverse_mapping(key)
        mode, count = quantization_mode or self.quantization_mode, self._manager.size(key)
        if mode not in REDUCTIONS:
            raise ValueError(f"a field's points cannot be put on sites by {mode}")
        features = reduce_points(self._features, rows, count, REDUCTIONS[mode])
        return SparseTensor(features, coordinate_map_key=key, coordinate_manager=self._manager)

    def inverse_mapping(self, sparse_tensor_map_key: CoordinateMapKey) -> torch.Tensor:
        """Each point's row among the sites of the key, or -1."""
        sites = self._manager._sites_of(sparse_tensor_map_key)
        return functional.find_rows(sites, self._points(), sparse_tensor_map_key.tensor_stride).long()


def whole_cells(coordinates: torch.Tensor) -> torch.Tensor:
    """Floating coordinates are floored. They come out as int64, so that `Sites` can refuse those beyond its limit."""
    if not coordinates.is_floating_point():
        return coordinates
    if not coordinates.isfinite().all():
        raise ValueError("coordinates must be finite")
    return coordinates.floor().long()


def _merged(features: torch.Tensor, rows: torch.Tensor, count: int, mode: SparseTensorQuantizationMode) -> torch.Tensor:
    if count == len(features):
        return features
    if mode not in REDUCTIONS:
        raise ValueError(f"{mode} takes distinct coordinates, but {len(features)} rows lie at {count} sites")
    return reduce_points(features, rows, count, REDUCTIONS[mode])


def _rows_at(features: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """`features[rows]`, with zeros for -1, and with a gradient that has the same bits on every run."""
    if features.is_floating_point():
        return gather(features, rows.int()[:, None])
    return torch.nn.functional.pad(features, (0, 0, 0, 1))[rows]
