"""The sites of a network's tensors, by key. A key has a tensor stride, in whose cells its `Sites` count."""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from tapconv import functional
from tapconv._arguments import per_axis
from tapconv._sites import Sites
from tapconv._tensor import rows_by_sample
from tapconv.compat._strided import in_cells, in_finest_units, pruned
from tapconv.functional._targets import floored


class MinkowskiAlgorithm(Enum):
    """It has no effect."""

    DEFAULT = 0
    MEMORY_EFFICIENT = 1
    SPEED_OPTIMIZED = 2


class CoordinateMapKey(NamedTuple):
    tensor_stride: tuple[int, ...]
    string_id: str = ""

    def get_tensor_stride(self) -> list[int]:
        return list(self.tensor_stride)

    def get_key(self) -> tuple[list[int], str]:
        return list(self.tensor_stride), self.string_id

    def get_coordinate_size(self) -> int:
        return 1 + len(self.tensor_stride)


class CoordinateManager:
    """Which key a layer's result gets follows MinkowskiEngine, because that decides the sites of later layers."""

    def __init__(self, D: int, *_: object, **__: object) -> None:
        """The other arguments choose MinkowskiEngine's threads, allocator and hash table."""
        self.D = D
        self._sites: dict[CoordinateMapKey, Sites] = {}
        self._fields: dict[CoordinateMapKey, Tensor] = {}
        self._inserted: list[Sites] = []
        self._origin: CoordinateMapKey | None = None

    def insert_and_map(
        self, coordinates: Tensor, tensor_stride: int | Sequence[int] = 1, string_id: str = ""
    ) -> tuple[CoordinateMapKey, tuple[Tensor, Tensor]]:
        """A new key for the distinct coordinates, the first row at each of them, and each row's place among them."""
        if coordinates.ndim != 2 or coordinates.shape[1] != 1 + self.D:
            raise ValueError(f"coordinates must be [N, {1 + self.D}], not {list(coordinates.shape)}")
        stride = per_axis(tensor_stride, self.D, "tensor_stride")
        sites, firsts, inverse = distinct_sites(in_cells(coordinates, stride))
        self._inserted.append(sites)
        self._origin = None  # There may be new samples.
        return self._add(sites, stride, string_id), (firsts, inverse)

    def insert_field(self, coordinates: Tensor, tensor_stride: int | Sequence[int] = 1) -> CoordinateMapKey:
        key = CoordinateMapKey(per_axis(tensor_stride, self.D, "tensor_stride"), f"field-{len(self._fields)}")
        self._fields[key] = coordinates
        return key

    def stride(self, key: CoordinateMapKey, stride: int | Sequence[int]) -> CoordinateMapKey:
        """The key of the floored sites. If it has sites already, those are used, wherever they came from."""
        steps = per_axis(stride, self.D, "stride")
        coarse = CoordinateMapKey(tuple(a * b for a, b in zip(key.tensor_stride, steps, strict=True)), key.string_id)
        if coarse not in self._sites:
            self._sites[coarse] = floored(self._sites_of(key), steps)
        return coarse

    def origin(self) -> CoordinateMapKey:
        """The key of global pooling's results: a site at zero for each sample that has any."""
        if self._origin is None:
            samples = torch.cat([sites._sample_indices() for sites in self._inserted]).unique()
            self._origin = self._add(Sites(torch.nn.functional.pad(samples[:, None], (0, self.D))), (0,) * self.D)
        return self._origin

    def origin_map(self, key: CoordinateMapKey) -> tuple[list[int], list[Tensor]]:
        """The sample indices, and each one's rows."""
        sites = self._sites_of(key)
        order, counts = rows_by_sample(sites._sample_indices(), sites.batch_size)
        return list(range(len(counts))), list(order.split(counts)) if counts else []

    def size(self, key: CoordinateMapKey) -> int:
        return len(self._sites_of(key))

    def get_coordinates(self, key: CoordinateMapKey) -> Tensor:
        return in_finest_units(self._sites_of(key), key.tensor_stride)

    def get_coordinate_field(self, key: CoordinateMapKey) -> Tensor:
        if key not in self._fields:
            raise ValueError(f"{key} is no field of this coordinate manager")
        return self._fields[key]

    def _sites_of(self, key: CoordinateMapKey) -> Sites:
        if (sites := self._sites.get(key)) is None:
            raise ValueError(f"{key} belongs to another coordinate manager")
        return sites

    def _add(self, sites: Sites, tensor_stride: tuple[int, ...], string_id: str = "") -> CoordinateMapKey:
        key = CoordinateMapKey(tensor_stride, string_id)
        return self._add_apart(sites, tensor_stride) if self._sites.setdefault(key, sites) is not sites else key

    def _add_apart(self, sites: Sites, tensor_stride: tuple[int, ...]) -> CoordinateMapKey:
        """Under a name that no other key has at any stride, so that strided layers start from these very sites."""
        key = CoordinateMapKey(tensor_stride, f"map-{len(self._sites)}")
        self._sites[key] = sites
        return key


def distinct_sites(coords: Tensor) -> tuple[Sites, Tensor, Tensor]:
    """The sites in the order of their first rows, those rows, and each row's place among them."""
    sites = Sites(coords)
    lowest = functional.find_rows(sites, coords).long()
    is_first = lowest == torch.arange(len(lowest), device=lowest.device)
    firsts = is_first.nonzero()[:, 0]
    if len(firsts) == len(lowest):
        return sites, firsts, lowest
    return pruned(sites, is_first), firsts, (is_first.cumsum(0) - 1)[lowest]
