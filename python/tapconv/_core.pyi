"""The C++ library, function for function: see include/tapconv/. Tensors must be contiguous."""

import enum
from collections.abc import Sequence
from typing import TypeAlias, final

import torch
from torch import Tensor

__version__: str
MAX_ROWS: int
MAX_CHANNELS: int

@final
class Map:
    @property
    def input_rows(self) -> int: ...
    @property
    def output_rows(self) -> int: ...
    def transposed(self) -> Map: ...

class Algorithm(enum.Enum):
    auto = 0
    implicit = 1
    masked = 2
    implicit_split_k = 3
    masked_split_k = 4
    explicit = 5

_Extents: TypeAlias = Sequence[int]
# The fields of the C++ structures, in order.
_Geometry: TypeAlias = tuple[_Extents, _Extents, _Extents, _Extents, bool]
_ConvOptions: TypeAlias = tuple[int, Algorithm, bool, str, int]

def check_grid(grid: _Extents, batch_size: int | None) -> None:
    """`check_sites` without coordinates."""

def check_sites(coords: Tensor, grid: _Extents, batch_size: int | None) -> int: ...
def same_bytes(first: Tensor, second: Tensor, /) -> bool:
    """For CPU tensors. It takes a fraction of the time of `torch.equal`."""

def reached_sites(
    coords: Tensor, grid: _Extents, geometry: _Geometry, batch_size: int | None
) -> tuple[Tensor, list[int]]:
    """Returns the coordinates and their grid."""

def submanifold_map(
    coords: Tensor, grid: _Extents, kernel: _Extents, dilation: _Extents, channelwise: bool, /
) -> Map: ...
def conv_map(
    input_coords: Tensor,
    input_grid: _Extents,
    output_coords: Tensor,
    output_grid: _Extents,
    geometry: _Geometry,
    reversible: bool,
    channelwise: bool,
    /,
) -> Map: ...
def count_pairs(map: Map, /) -> int: ...
def check_conv_widths(in_channels: int, weight: _Extents, groups: int, /) -> None: ...

# These two take operands with any strides, cast the weight and the bias, and allocate their results.
def conv(
    map: Map,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    options: _ConvOptions,
    residual: Tensor | None,
    relu: bool,
) -> Tensor: ...
def conv_grads(
    map: Map,
    input: Tensor | None,
    weight: Tensor | None,
    output_grad: Tensor,
    weight_form: tuple[_Extents, torch.dtype] | None,
    bias_dtype: torch.dtype | None,
    options: _ConvOptions,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]: ...
def conv_bias_grad(output_grad: Tensor, bias_grad: Tensor, /) -> None: ...
def voxelize(
    points: Tensor, voxel_size: Sequence[float], bounds: tuple[Sequence[float], Sequence[float]] | None
) -> tuple[Tensor, Tensor, Tensor, list[int]]:
    """Returns the coordinates, the features, each point's row and the grid."""

def cuda_architectures() -> list[str]: ...
def kernel_names(gpu: int, /) -> list[str]:
    """`gpu` is a CUDA device's index, or -1 for the CPU."""

@final
class CapturedGraph:
    @property
    def id(self) -> int: ...
    @property
    def expired(self) -> bool: ...

def captured_graph(gpu: int, /) -> CapturedGraph | None:
    """The graph that is capturing this GPU's current stream."""

def use_c_interfaces(enabled: bool, /) -> None:
    """For tests: with False, takes the paths that serve PyTorch before 2.10."""

class DenseKind(enum.Enum):
    depthwise = 0
    grouped = 1
    pointwise = 2
    stem = 3
    general = 4

_DenseGeometry: TypeAlias = tuple[_Extents, _Extents, _Extents, _Extents, int]
_KernelOptions: TypeAlias = tuple[bool, str, int]
_Tiles: TypeAlias = Sequence[Sequence[Tensor]]

# Dense features and weights may also have their channels last, and tiles any strides.
def dense_output_shape(input: _Extents, weight: _Extents, geometry: _DenseGeometry, /) -> list[int]: ...
def dense_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    output: Tensor,
    geometry: _DenseGeometry,
    options: _KernelOptions,
) -> None: ...
def dense_conv_grads(
    input: Tensor | None,
    weight: Tensor | None,
    output_grad: Tensor,
    input_grad: Tensor | None,
    weight_grad: Tensor | None,
    bias_grad: Tensor | None,
    geometry: _DenseGeometry,
    options: _KernelOptions,
) -> None: ...
def plan_dense_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    output: Tensor,
    geometry: _DenseGeometry,
    options: _KernelOptions,
) -> tuple[DenseKind, str, int, int]: ...
def tiled_matmul(a: _Tiles, b: _Tiles, options: _KernelOptions, /) -> list[list[Tensor]]: ...
def tiled_matmul_out(a: _Tiles, b: _Tiles, out: _Tiles, options: _KernelOptions, /) -> None: ...

class Reduction(enum.Enum):
    sum = 0
    mean = 1
    max = 2

class Curve(enum.Enum):
    z_order = 0
    hilbert = 1

# A map, or a table's rows, its weights and whether it scatters.
_Links: TypeAlias = Map | tuple[Tensor, Tensor | None, bool]

def reduce(links: _Links, reduction: Reduction, operand: Tensor, result: Tensor, trace: Tensor | None) -> None: ...
def reduce_grad(links: _Links, reduction: Reduction, operand: Tensor, result: Tensor, trace: Tensor | None) -> None: ...
def find_rows(
    coords: Tensor, grid: Sequence[int], points: Tensor, scale: Sequence[int], rows: Tensor, batch_size: int | None
) -> None: ...
def find_corners(
    coords: Tensor, grid: Sequence[int], points: Tensor, rows: Tensor, weights: Tensor, batch_size: int | None
) -> None: ...
def prune_sites(coords: Tensor, grid: Sequence[int], keep: Tensor, /) -> tuple[Tensor, Tensor]:
    """Returns the coordinates that are kept, and the rows that they were."""

def to_dense(coords: Tensor, features: Tensor, dense: Tensor, /) -> None: ...
def from_dense(coords: Tensor, dense: Tensor, features: Tensor, /) -> None: ...
def nonzero_sites(dense: Tensor, /) -> Tensor: ...
def encode_sites(curve: Curve, coords: Tensor, grid: Sequence[int], batch_size: int, codes: Tensor, /) -> None: ...
def decode_sites(curve: Curve, codes: Tensor, coords: Tensor, grid: Sequence[int], /) -> None: ...
