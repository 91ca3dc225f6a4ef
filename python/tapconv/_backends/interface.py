"""What a back end offers. Its functions allocate their results, and refuse bad arguments with `ValueError`."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from tapconv._core import Algorithm, Curve, Reduction

if TYPE_CHECKING:
    from tapconv._backends.dense import ConvPlan, Tiles
    from tapconv._ops.dense_layer import Layer as DenseLayer

__all__ = [
    "Algorithm",
    "Backend",
    "Bounds",
    "Curve",
    "DenseBackend",
    "Form",
    "Geometry",
    "Gradients",
    "Layer",
    "Links",
    "Map",
    "Reduction",
    "RowTable",
]

# Each back end has a class of its own, with `input_rows`, `output_rows` and `transposed()`, and reads no other.
Map: TypeAlias = Any
Bounds: TypeAlias = tuple[Sequence[float], Sequence[float]]
Form: TypeAlias = tuple[Sequence[int], torch.dtype]  # A shape and a dtype.
Gradients: TypeAlias = tuple[Tensor | None, Tensor | None, Tensor | None]  # Of the input, the weight and the bias.


class Geometry(NamedTuple):
    """How a kernel joins two grids: `input = output * stride - padding + tap * dilation` on each axis.

    When `transposed`, input and output trade places in that rule.
    """

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool = False


class Layer(NamedTuple):
    """What the three passes of a convolution have in common."""

    map: Map
    groups: int = 1
    algorithm: Algorithm = Algorithm.auto


class RowTable(NamedTuple):
    """Each output's input rows, or -1, as contiguous int32. If it `scatters`, each input's output rows."""

    rows: Tensor
    weights: Tensor | None = None
    scatters: bool = False


Links: TypeAlias = Map | RowTable


class Backend(Hashable, Protocol):
    """The modules `native` and `portable`. include/tapconv/ defines the functions of the same names."""

    NAME: str

    def check_sites(self, coords: Tensor, grid: Sequence[int], batch_size: int | None) -> int:
        """Raises unless every site lies in the grid. Returns one more than the largest sample index."""

    def reached_sites(
        self, coords: Tensor, grid: Sequence[int], geometry: Geometry, batch_size: int | None
    ) -> tuple[Tensor, list[int]]:
        """Returns the coordinates and their grid."""

    def submanifold_map(
        self,
        coords: Tensor,
        grid: Sequence[int],
        kernel: tuple[int, ...],
        dilation: tuple[int, ...],
        channelwise: bool,
        /,
    ) -> Map: ...

    def conv_map(
        self,
        input_coords: Tensor,
        input_grid: Sequence[int],
        output_coords: Tensor,
        output_grid: Sequence[int],
        geometry: Geometry,
        reversible: bool,
        channelwise: bool,
        /,
    ) -> Map: ...

    def count_pairs(self, map: Map, /) -> int: ...

    def conv(self, layer: Layer, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The weight and bias are cast to the features' dtype."""

    def conv_grads(
        self,
        layer: Layer,
        features: Tensor | None,
        weight: Tensor | None,
        output_grad: Tensor,
        weight_form: Form | None = None,
        bias_dtype: torch.dtype | None = None,
    ) -> Gradients:
        """The gradients of the features, the weight and the bias, or None for each whose arguments are missing.

        The first takes `weight`, which is cast to the dtype of `output_grad`. The second takes `features` and
        `weight_form`, and the third `bias_dtype`.
        """

    def bias_grad(self, output_grad: Tensor, dtype: torch.dtype) -> Tensor:
        """The gradient of a bias that has this dtype."""

    def reduce(
        self, links: Links, reduction: Reduction, features: Tensor, rows: int, trace: Tensor | None = None
    ) -> Tensor:
        """Into `rows` rows. A `trace` receives what the gradient needs."""

    def reduce_grad(
        self, links: Links, reduction: Reduction, output_grad: Tensor, rows: int, trace: Tensor | None
    ) -> Tensor: ...

    def find_rows(
        self, coords: Tensor, grid: Sequence[int], batch_size: int | None, points: Tensor, scale: Sequence[int]
    ) -> RowTable: ...

    def find_corners(
        self, coords: Tensor, grid: Sequence[int], batch_size: int | None, points: Tensor, dtype: torch.dtype
    ) -> RowTable:
        """With weights for features of this dtype."""

    def prune_sites(self, coords: Tensor, grid: Sequence[int], keep: Tensor) -> tuple[Tensor, RowTable]:
        """Returns the coordinates that are kept, and the rows that they were."""

    def to_dense(self, coords: Tensor, features: Tensor, shape: Sequence[int]) -> Tensor: ...

    def from_dense(self, coords: Tensor, dense: Tensor) -> Tensor: ...

    def nonzero_sites(self, dense: Tensor) -> Tensor: ...

    def encode_sites(self, curve: Curve, coords: Tensor, grid: Sequence[int], batch_size: int) -> Tensor: ...

    def decode_sites(self, curve: Curve, codes: Tensor, grid: Sequence[int]) -> Tensor: ...

    def voxelize(
        self, points: Tensor, voxel_size: Sequence[float], bounds: Bounds | None
    ) -> tuple[Tensor, Tensor, Tensor, list[int]]:
        """Returns the coordinates, the mean features, each point's row and the grid. Integers count as float64."""


class DenseBackend(Protocol):
    """The modules `dense` and `portable.dense`."""

    def conv(self, layer: "DenseLayer", input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...

    def conv_grads(
        self,
        layer: "DenseLayer",
        input: Tensor | None,
        weight: Tensor | None,
        output_grad: Tensor,
        wanted: Sequence[bool],
    ) -> Gradients: ...

    def conv_plan(self, layer: "DenseLayer", input: Tensor, weight: Tensor, bias: Tensor | None) -> "ConvPlan": ...

    def tiled_matmul(self, a: "Tiles", b: "Tiles") -> list[list[Tensor]]: ...

    def tiled_matmul_out(self, a: "Tiles", b: "Tiles", out: "Tiles") -> None: ...
