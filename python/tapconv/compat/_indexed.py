"""What spconv and mx_driving share: a tensor whose `indices` are writable, and maps that travel under keys."""

import math
from collections.abc import Hashable, Iterable
from typing import Any, ClassVar, NamedTuple, SupportsInt, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tapconv import functional
from tapconv._arguments import as_ints
from tapconv._backends.choice import is_capturing
from tapconv._grid import from_zero
from tapconv._holder import FeatureHolder
from tapconv._ops.indices import NO_VERSION, are_unchanged, follow_indices, indices_from, version_of
from tapconv._sites import Sites
from tapconv._tensor import SparseTensor
from tapconv._tracing import traced_only_in_models
from tapconv.compat._tables import blank_at, blank_of, blank_on, inverted, neighbor_rows, pair_lists, tap_offsets

_Self = TypeVar("_Self", bound="IndexedTensor")


class Placement(NamedTuple):
    """A client's `indices`, and the sites that they were at one version. The two never share memory."""

    indices: Tensor
    version: int
    blank: SparseTensor

    @staticmethod
    def of(x: SparseTensor) -> "Placement":
        indices = indices_from(x._sites._grid_coords)
        return Placement(indices, version_of(indices), blank_of(x))

    def holds(self, x: "IndexedTensor") -> bool:
        """Whether these are still the sites of `x`."""
        return self.was_of(x) and are_unchanged(self.indices, self.version, self.blank._sites._coords)

    def was_of(self, x: "IndexedTensor") -> bool:
        """As `holds`, but for any writes to the indices."""
        sites = self.blank._sites
        return (
            self.indices is x.indices
            and sites._grid.shape == tuple(x.spatial_shape)
            and sites._batch_size == x.batch_size
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Placement, (self.indices, NO_VERSION, self.blank)  # A copy of the indices counts its versions anew.


class IndiceData(NamedTuple):
    """What a layer leaves under its `indice_key`."""

    input: Placement
    output: Placement
    reached: SparseTensor  # The output's rows, in the grid that the geometry gives. See `strided_conv`.
    ksize: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    is_subm: bool = False
    transposed: bool = False

    @property
    def indices(self) -> Tensor:
        return self.input.indices

    @property
    def out_indices(self) -> Tensor:
        return self.output.indices

    @property
    def spatial_shape(self) -> list[int]:
        return list(self.input.blank.spatial_shape)

    @property
    def out_spatial_shape(self) -> list[int]:
        return list(self.output.blank.spatial_shape)

    @property
    def indice_pairs(self) -> Tensor:
        """int32 `[2, taps, input rows]`: each tap's input rows and their output rows, then -1. Built on each read."""
        pairs = pair_lists(self._table(), len(self.input.blank.sites))
        return pairs.flip(0) if self.transposed else pairs

    @property
    def indice_pair_num(self) -> Tensor:
        """int32 `[taps]`. As in spconv, a submanifold layer counts only the taps before the centre."""
        counts = (self._table() >= 0).sum(dim=0, dtype=torch.int32)
        if self.is_subm:
            counts[len(counts) // 2 :] = 0
        return counts

    @property
    def pair_fwd(self) -> Tensor:
        """int32 `[taps, output rows]`: the input row that each tap reads, or -1."""
        return (inverted(self._table(), len(self.reached.sites)) if self.transposed else self._table()).T.contiguous()

    @property
    def pair_bwd(self) -> Tensor:
        """int32 `[taps, input rows]`: the output row that each tap writes, or -1."""
        return (self._table() if self.transposed else inverted(self._table(), len(self.indices))).T.contiguous()

    def _table(self) -> Tensor:
        """Each output's input rows, or in a transposed layer each input's output rows."""
        source = self.input.blank
        origins, searched = (source, self.reached) if self.transposed else (self.reached, source)
        scaled = origins.sites._grid_coords * origins.sites._grid_coords.new_tensor([1, *self.stride])
        table = neighbor_rows(searched, scaled, tap_offsets(self.ksize, self.dilation, self.padding))
        if self.is_subm:
            table[:, table.shape[1] // 2] = torch.arange(len(table), device=table.device)
        return table

    def require_fit(self, x: "IndexedTensor", key: Hashable, **geometry: list[int]) -> None:
        """Raises unless `x` can be this layer's output. As in spconv, the coordinates are not compared."""
        facts: dict[str, tuple[object, object]]
        facts = {name: (getattr(self, name), value) for name, value in geometry.items()}
        facts["spatial_shape"] = self.out_spatial_shape, list(x.spatial_shape)
        facts["number of rows"] = self.output.indices.shape[0], x.indices.shape[0]
        for name, (expected, actual) in facts.items():
            if expected != actual:
                raise ValueError(f"layers that share indice_key {key!r} differ in {name}: {expected} and {actual}")


class IndiceDict(dict[Hashable, IndiceData]):
    """Also remembers the latest sites, so that layers without a key share maps too.

    A tensor that is constructed without one starts afresh, even if its `indices` were refilled out of PyTorch's sight.
    """

    placement: Placement | None = None
    _remembers_sites = True  # `tapconv.compile` lets a checkpointed function set the placement.

    def __reduce__(self) -> tuple[Any, ...]:
        return IndiceDict, (dict(self),)


torch.serialization.add_safe_globals([IndiceData, IndiceDict, Placement])


class _Attributes:
    """All that an `IndexedTensor` has besides its features, in a form that PyTorch does not walk into."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values


class IndexedTensor(FeatureHolder):
    _class_names: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._class_names = tuple(dir(cls))

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Iterable[SupportsInt],
        batch_size: SupportsInt,
        grid: Tensor | None = None,
        indice_dict: dict[Hashable, IndiceData] | None = None,
    ) -> None:
        self._features = features
        self.indices = indices
        self.spatial_shape = as_ints(spatial_shape)
        self.batch_size = int(batch_size)
        self.grid = grid
        self.indice_dict = IndiceDict() if indice_dict is None else indice_dict
        if indices.ndim != 2 or indices.shape[1] != 1 + len(self.spatial_shape):
            raise ValueError(
                f"indices must be [N, {1 + len(self.spatial_shape)}], the sample's index and then a position in "
                f"{self.spatial_shape}, not {list(indices.shape)}"
            )

    @property
    def _sites(self) -> _Attributes:
        return _Attributes({name: value for name, value in self.__dict__.items() if name != "_features"})

    @_sites.setter
    def _sites(self, sites: _Attributes) -> None:
        self.__dict__.update(sites.values)

    def _restore(self, features: Any, sites: Any) -> None:
        self._features = features
        if isinstance(sites, _Attributes):
            self._sites = sites
            self.spatial_shape = list(self.spatial_shape)
            if isinstance(features, Tensor) and features.device != self.indices.device:
                self.indices, self.indice_dict = self.indices.to(features.device), IndiceDict()

    def pin_memory(self: _Self) -> _Self:
        """For `DataLoader`."""
        result = self.replace_feature(self._features.pin_memory())
        result.indices = self.indices.pin_memory()
        return result

    @property
    def spatial_size(self) -> int:
        return math.prod(self.spatial_shape)

    def find_indice_pair(self, key: Hashable) -> IndiceData | None:
        return None if key is None else self.indice_dict.get(key)

    def replace_feature(self: _Self, feature: Tensor) -> _Self:
        """As in the libraries themselves, attributes that a client has added are left behind."""
        result = object.__new__(type(self))
        result._features = feature
        result.indices = self.indices
        result.spatial_shape = list(self.spatial_shape)
        result.batch_size = self.batch_size
        result.grid = self.grid
        result.indice_dict = self.indice_dict
        return result

    def dense(self, channels_first: bool = True) -> Tensor:
        dense = self._native().dense()
        return dense if channels_first else dense.movedim(1, -1).contiguous()

    def __dir__(self) -> list[str]:
        """OpenPCDet looks here after every layer. The default is slow, and cannot be traced."""
        return list(self._class_names) if is_dynamo_compiling() else [*self._class_names, *self.__dict__]

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self._features.shape}]"

    @traced_only_in_models
    def _native(self) -> SparseTensor:
        return self._placement().blank.with_features(self._features)

    def _placement(self) -> Placement:
        """The sites of the present `indices`. New ones are checked, which waits for the GPU once."""
        indices = self.indices
        known: Placement | None = getattr(self.indice_dict, "placement", None)
        if known is not None and known.holds(self):
            return known
        if is_dynamo_compiling():  # Whether the indices have been written to is known only when the graph runs.
            earlier = (
                (known.blank._sites._coords, known.version) if known is not None and known.was_of(self) else (None, 0)
            )
            coords = follow_indices(indices, tuple(self.spatial_shape), self.batch_size, True, *earlier)
            blank = blank_on(Sites._on(from_zero(self.spatial_shape), coords, self.batch_size))
        else:
            blank = blank_at(indices, self.spatial_shape, self.batch_size, not is_capturing(indices.device))
        counts = is_dynamo_compiling() or not indices.is_inference()
        known = Placement(indices, version_of(indices), blank) if counts else Placement.of(blank)
        if isinstance(self.indice_dict, IndiceDict):
            self.indice_dict.placement = known
        return known

    def _moved(self: _Self, features: Tensor, placement: Placement) -> _Self:
        """A layer's output, with its own copy of the keys."""
        result = self.replace_feature(features)
        result.indices = placement.indices
        result.spatial_shape = list(placement.blank.spatial_shape)
        result.indice_dict = keys = IndiceDict(self.indice_dict)
        keys.placement = placement
        return result

    def _created(self: _Self, features: Tensor, data: IndiceData, key: Hashable) -> _Self:
        """The output of a layer that found its sites itself, and may leave them under a key."""
        result = self._moved(features, data.output)
        if key is not None:
            result.indice_dict[key] = data
        return result


def submanifold_conv(
    x: _Self, features: Tensor, weight: Tensor, bias: Tensor | None, dilation: list[int], key: Hashable
) -> _Self:
    kernel = list(weight.shape[1:-1])
    data = x.find_indice_pair(key)
    if data is None or not (
        data.is_subm and data.ksize == kernel and data.dilation == dilation and data.output.holds(x)
    ):
        if data is not None and not data.is_subm:
            raise AssertionError(f"indice_key {key!r} belongs to a layer that is not submanifold")
        if data is not None:
            data.require_fit(x, key, ksize=kernel, dilation=dilation)
        placement = x._placement()  # spconv would use the key's map, even on other indices.
        padding = [k // 2 * d for k, d in zip(kernel, dilation, strict=True)]
        data = IndiceData(placement, placement, placement.blank, kernel, [1] * len(kernel), padding, dilation, True)
    y = functional.submanifold_conv(data.reached.with_features(features), weight, bias, tuple(dilation))
    return x._created(y._features, data, key)


def inverse_conv(x: _Self, features: Tensor, weight: Tensor, bias: Tensor | None, key: Hashable) -> _Self:
    data = x.find_indice_pair(key)
    if data is None or data.is_subm:
        raise AssertionError(f"an inverse layer needs an earlier strided or pooling layer with indice_key {key!r}")
    data.require_fit(x, key, ksize=list(weight.shape[1:-1]))
    convolve = functional.sparse_conv if data.transposed else functional.sparse_conv_transpose
    y = convolve(
        data.reached.with_features(features),
        weight,
        bias,
        data.stride,
        data.padding,
        data.dilation,
        1,
        data.input.blank,
    )
    return x._moved(y.features, data.input)


def strided_conv(
    x: _Self,
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: tuple[list[int], list[int], list[int]],
    key: Hashable,
    transposed: bool = False,
    box: tuple[list[int], list[int]] | None = None,
) -> _Self:
    """`geometry` is the stride, the padding and the dilation.

    Some layers have another grid than their geometry gives. `box` is then its corner in that one, and its shape.
    """
    source = x._placement()
    convolve = functional.sparse_conv_transpose if transposed else functional.sparse_conv
    stride, padding, dilation = map(tuple, geometry)
    y = convolve(source.blank.with_features(features), weight, bias, stride, padding, dilation)
    if box is None:
        target = Placement.of(y)
        reached = target.blank
    else:
        y, target = _cropped(y, *box)
        reached = blank_of(y)
    data = IndiceData(source, target, reached, list(weight.shape[1:-1]), *geometry, transposed=transposed)
    return x._created(y.features, data, key)


def _cropped(y: SparseTensor, corner: list[int], spatial_shape: list[int]) -> tuple[SparseTensor, Placement]:
    """The rows of `y` in a box, and their place in it."""
    start = y.sites._grid_coords.new_tensor([0, *corner])
    positions = (y.sites._grid_coords - start)[:, 1:]
    kept = functional.prune(y, ((positions >= 0) & (positions < positions.new_tensor(spatial_shape))).all(dim=1))
    return kept, Placement.of(blank_at(kept.sites._grid_coords - start, spatial_shape, y.batch_size, check=False))
