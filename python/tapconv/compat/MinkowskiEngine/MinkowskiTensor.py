"""What `SparseTensor` and `TensorField` share, and the choice of a new tensor's coordinate manager."""

import operator
from collections.abc import Callable
from enum import Enum
from typing import Any, TypeVar

import torch

from tapconv._arguments import require_tensor
from tapconv.compat._mutable import MutableTensor
from tapconv.compat.MinkowskiEngine.MinkowskiCoordinateManager import CoordinateManager, CoordinateMapKey

AnyTensor = TypeVar("AnyTensor", bound="Tensor")
Binary = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class SparseTensorOperationMode(Enum):
    SEPARATE_COORDINATE_MANAGER = 0
    SHARE_COORDINATE_MANAGER = 1


class SparseTensorQuantizationMode(Enum):
    RANDOM_SUBSAMPLE = 0
    UNWEIGHTED_AVERAGE = 1
    UNWEIGHTED_SUM = 2
    NO_QUANTIZATION = 3
    MAX_POOL = 4


REDUCTIONS = {
    SparseTensorQuantizationMode.RANDOM_SUBSAMPLE: "first",
    SparseTensorQuantizationMode.UNWEIGHTED_AVERAGE: "mean",
    SparseTensorQuantizationMode.UNWEIGHTED_SUM: "sum",
    SparseTensorQuantizationMode.MAX_POOL: "max",
}

_mode = SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
_shared_manager: CoordinateManager | None = None


def set_sparse_tensor_operation_mode(operation_mode: SparseTensorOperationMode) -> None:
    global _mode
    _mode = SparseTensorOperationMode(operation_mode)


def sparse_tensor_operation_mode() -> SparseTensorOperationMode:
    return _mode


def global_coordinate_manager() -> CoordinateManager | None:
    return _shared_manager


def set_global_coordinate_manager(coordinate_manager: CoordinateManager | None) -> None:
    global _shared_manager
    _shared_manager = coordinate_manager


def clear_global_coordinate_manager() -> None:
    set_global_coordinate_manager(None)


def _default_manager(dimensions: int) -> CoordinateManager:
    if _mode is SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER:
        return CoordinateManager(dimensions)
    manager = _shared_manager or CoordinateManager(dimensions)
    set_global_coordinate_manager(manager)
    return manager


class Tensor(MutableTensor):
    """Features under a key of a coordinate manager."""

    quantization_mode: SparseTensorQuantizationMode
    _manager: CoordinateManager
    _key: CoordinateMapKey
    _coordinates: torch.Tensor | None = None
    _batch_rows: list[torch.Tensor] | None = None

    def _adopt(
        self,
        features: torch.Tensor,
        coordinates: torch.Tensor | None,
        key: CoordinateMapKey | None,
        manager: CoordinateManager | None,
        device: torch.device | str | None,
    ) -> torch.Tensor | None:
        """Checks a constructor's arguments and keeps the features and the manager. Returns any coordinates, moved."""
        require_tensor(features, "features")
        if features.ndim != 2:
            raise ValueError(f"features must be [N, channels], not {list(features.shape)}")
        self._features = features if device is None else features.to(device)
        if coordinates is None and key is not None and manager is not None:
            self._manager, self._key = manager, key
            return None
        if coordinates is None or key is not None:
            raise ValueError("give either coordinates, or a key together with its coordinate_manager")
        require_tensor(coordinates, "coordinates")
        if coordinates.ndim != 2 or len(coordinates) != len(features):
            raise ValueError(f"coordinates must be [{len(features)}, 1 + D], not {list(coordinates.shape)}")
        coordinates = coordinates if device is None else coordinates.to(device)
        if coordinates.device != self.device:
            raise ValueError(f"features are on {self.device}, but coordinates are on {coordinates.device}")
        self._manager = manager or _default_manager(coordinates.shape[1] - 1)
        return coordinates

    def _require_rows(self, rows: int) -> None:
        if len(self) != rows:
            raise ValueError(f"features have {len(self)} rows, but their key has {rows}")

    @property
    def F(self) -> torch.Tensor:
        return self._features

    features = F

    @property
    def _F(self) -> torch.Tensor:
        """Programs assign to it, since `F` is read-only."""
        return self._features

    @_F.setter
    def _F(self, features: torch.Tensor) -> None:
        self._features = features

    @property
    def C(self) -> torch.Tensor:
        """`(sample, *position)` in the finest units. As in MinkowskiEngine, changing it moves no site."""
        if self._coordinates is None:
            self._coordinates = self._find_coordinates()
        return self._coordinates

    coordinates = C

    def _find_coordinates(self) -> torch.Tensor:
        return self._manager.get_coordinates(self._key)

    @property
    def coordinate_manager(self) -> CoordinateManager:
        return self._manager

    @property
    def coordinate_key(self) -> CoordinateMapKey:
        return self._key

    @property
    def tensor_stride(self) -> list[int]:
        return self._key.get_tensor_stride()

    @property
    def D(self) -> int:
        return self._manager.D

    dimension = D

    @property
    def decomposition_permutations(self) -> list[torch.Tensor]:
        if self._batch_rows is None:
            self._batch_rows = self._rows_by_sample()
        return self._batch_rows

    _batchwise_row_indices = decomposition_permutations  # Programs read it.

    def _rows_by_sample(self) -> list[torch.Tensor]:
        return self._manager.origin_map(self._key)[1]

    @property
    def decomposed_coordinates(self) -> list[torch.Tensor]:
        return [self.C[rows, 1:] for rows in self.decomposition_permutations]

    @property
    def decomposed_features(self) -> list[torch.Tensor]:
        return [self._features[rows] for rows in self.decomposition_permutations]

    @property
    def decomposed_coordinates_and_features(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        return self.decomposed_coordinates, self.decomposed_features

    def coordinates_at(self, batch_index: int) -> torch.Tensor:
        return self.C[self.decomposition_permutations[batch_index], 1:]

    def features_at(self, batch_index: int) -> torch.Tensor:
        return self._features[self.decomposition_permutations[batch_index]]

    def coordinates_and_features_at(self, batch_index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.coordinates_at(batch_index), self.features_at(batch_index)

    @property
    def shape(self) -> torch.Size:
        return self._features.shape

    @property
    def device(self) -> torch.device:
        return self._features.device

    @property
    def dtype(self) -> torch.dtype:
        return self._features.dtype

    @property
    def requires_grad(self) -> bool:
        return self._features.requires_grad

    def requires_grad_(self, requires_grad: bool = True) -> None:
        self._features.requires_grad_(requires_grad)

    def size(self) -> torch.Size:
        return self._features.shape

    def __len__(self) -> int:
        return self._features.shape[0]

    def __repr__(self) -> str:
        rows, channels = self.shape
        return f"{type(self).__name__}(rows={rows}, channels={channels}, tensor_stride={self.tensor_stride})"

    # As in MinkowskiEngine, these three change the tensor itself.
    def float(self: AnyTensor) -> AnyTensor:
        self._features = self._features.float()
        return self

    def double(self: AnyTensor) -> AnyTensor:
        self._features = self._features.double()
        return self

    def detach(self: AnyTensor) -> AnyTensor:
        self._features = self._features.detach()
        return self

    def _with_features(self: AnyTensor, features: torch.Tensor) -> AnyTensor:
        """Other attributes stay behind, as in MinkowskiEngine. PyTorch 2.11 could not trace a copy of them all."""
        result = object.__new__(type(self))
        result._features, result._manager, result._key = features, self._manager, self._key
        result.quantization_mode, result._batch_rows = self.quantization_mode, self._batch_rows
        return result

    def _require_same_manager(self, other: Any) -> None:
        if not isinstance(other, Tensor):
            raise TypeError(f"the operand must be a {type(self).__name__}, not {type(other).__name__}")
        if other._manager is not self._manager:
            raise ValueError("the tensors must share a coordinate manager: give coordinate_manager= to the second")

    def _features_of(self, other: Any) -> torch.Tensor:
        """Those of a tensor that must have the same rows."""
        self._require_same_manager(other)
        if other._key != self._key:
            raise ValueError(f"the tensors must have the same coordinate map key, not {self._key} and {other._key}")
        features: torch.Tensor = other._features
        return features

    def _combined(self: AnyTensor, other: Any, function: Binary) -> AnyTensor:
        operand = other if isinstance(other, torch.Tensor) else self._features_of(other)
        return self._with_features(function(self._features, operand))

    def __add__(self: AnyTensor, other: Any) -> AnyTensor:
        return self._combined(other, operator.add)

    def __sub__(self: AnyTensor, other: Any) -> AnyTensor:
        return self._combined(other, operator.sub)

    def __mul__(self: AnyTensor, other: Any) -> AnyTensor:
        return self._combined(other, operator.mul)

    def __truediv__(self: AnyTensor, other: Any) -> AnyTensor:
        return self._combined(other, operator.truediv)

    def __iadd__(self: AnyTensor, other: Any) -> AnyTensor:
        self._features += self._features_of(other)
        return self

    def __isub__(self: AnyTensor, other: Any) -> AnyTensor:
        self._features -= self._features_of(other)
        return self

    def __imul__(self: AnyTensor, other: Any) -> AnyTensor:
        self._features *= self._features_of(other)
        return self


def require_input(value: object, kind: type[Tensor] = Tensor) -> None:
    if not isinstance(value, kind):
        expected = "SparseTensor or TensorField" if kind is Tensor else kind.__name__
        raise TypeError(f"input must be a MinkowskiEngine {expected}, not {type(value).__name__}")
