"""
The C++ library, function for function: see include/tapconv/. Tensors must be contiguous.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch

# Generated from bindings/ by scripts/lint. Do not edit.
__version__: str

MAX_ROWS: int = 2147482624

MAX_CHANNELS: int = 1048576

def check_grid(grid: Sequence[int], batch_size: int | None) -> None:
    """`check_sites` without coordinates."""

def check_sites(coords: torch.Tensor, grid: Sequence[int], batch_size: int | None) -> int: ...

class SiteIndex:
    """Maps on the same sites can share it."""

    def __init__(self) -> None: ...

def own_sites(coords: torch.Tensor, grid: Sequence[int], batch_size: int | None) -> tuple[torch.Tensor, int, SiteIndex]:
    """
    `check_sites` on a GPU. Returns an int32 copy, the number of samples, and an index for the first map.
    """

def copy_coords(coords: torch.Tensor) -> torch.Tensor:
    """On a GPU it takes half the host's time of `clone`."""

def coords_range(coords: torch.Tensor) -> tuple[list[int], list[int]]:
    """
    The least and the greatest of each column, on a GPU, which it waits for.
    """

def same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    """For CPU tensors. It takes a fraction of the time of `torch.equal`."""

def reached_levels(
    coords: torch.Tensor,
    levels: Sequence[tuple[Sequence[int], tuple[Sequence[int], Sequence[int], Sequence[int], Sequence[int], bool]]],
    batch_size: int | None,
    check: bool,
    meanwhile: Callable[[], None] | None = None,
) -> list[torch.Tensor]:
    """
    A level is its input's grid and its geometry. `meanwhile` is called only before a wait.
    """

class Map:
    @property
    def input_rows(self) -> int: ...
    @property
    def output_rows(self) -> int: ...
    def transposed(self) -> Map: ...

def submanifold_map(
    coords: torch.Tensor,
    grid: Sequence[int],
    kernel: Sequence[int],
    dilation: Sequence[int],
    channelwise: bool,
    pair_products: int = 0,
    index: SiteIndex | None = None,
) -> Map: ...
def identity_map(features: torch.Tensor) -> Map:
    """The map of one tap, through which each row reads itself."""

def conv_map(
    input_coords: torch.Tensor,
    input_grid: Sequence[int],
    output_coords: torch.Tensor,
    output_grid: Sequence[int],
    geometry: tuple[Sequence[int], Sequence[int], Sequence[int], Sequence[int], bool],
    reversible: bool,
    channelwise: bool,
    pair_products: int = 0,
    index: SiteIndex | None = None,
    output_index: SiteIndex | None = None,
) -> Map: ...
def count_pairs(map: Map) -> int: ...

class Algorithm(enum.Enum):
    auto = 0

    implicit = 1

    masked = 2

    implicit_split_k = 3

    masked_split_k = 4

    explicit = 5

def check_conv_widths(in_channels: int, weight: Sequence[int], groups: int) -> None: ...
def conv(
    map: Map,
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    epilogue: tuple[str, float],
    options: tuple[int, Algorithm, bool, str, int],
) -> torch.Tensor:
    """
    Takes operands with any strides, casts the weight and the bias, and allocates the result.
    """

def conv_grads(
    map: Map,
    input: torch.Tensor | None,
    weight: torch.Tensor | None,
    output_grad: torch.Tensor,
    weight_spec: tuple[Sequence[int], torch.dtype] | None,
    bias_dtype: torch.dtype | None,
    options: tuple[int, Algorithm, bool, str, int],
    stored: tuple[Sequence[int], Sequence[int]] | None = None,
) -> tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]:
    """
    Takes operands as `conv` does, and returns the gradients of the input, the weight and the bias.

    On a GPU, `stored` may give another shape for the weight's, and its strides within that.
    """

def rearranged(weight: torch.Tensor, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """
    A contiguous copy of `weight.contiguous().as_strided(shape, strides)` in this `dtype`.
    """

def conv_bias_grad(output_grad: torch.Tensor, bias_grad: torch.Tensor) -> None: ...

class DenseKind(enum.Enum):
    depthwise = 0

    grouped = 1

    pointwise = 2

    stem = 3

    general = 4

def dense_output_shape(
    input: Sequence[int],
    weight: Sequence[int],
    geometry: tuple[Sequence[int], Sequence[int], Sequence[int], Sequence[int], int],
) -> list[int]: ...
def dense_conv(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    output: torch.Tensor,
    geometry: tuple[Sequence[int], Sequence[int], Sequence[int], Sequence[int], int],
    epilogue: tuple[str, float],
    options: tuple[bool, str, int],
) -> None:
    """
    Features and weights may have their channels first or last. The residual must have the output's layout.
    """

def dense_conv_grads(
    input: torch.Tensor | None,
    weight: torch.Tensor | None,
    output_grad: torch.Tensor,
    input_grad: torch.Tensor | None,
    weight_grad: torch.Tensor | None,
    bias_grad: torch.Tensor | None,
    geometry: tuple[Sequence[int], Sequence[int], Sequence[int], Sequence[int], int],
    options: tuple[bool, str, int],
) -> None: ...
def plan_dense_conv(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    output: torch.Tensor,
    geometry: tuple[Sequence[int], Sequence[int], Sequence[int], Sequence[int], int],
    options: tuple[bool, str, int],
) -> tuple[DenseKind, str, int, int]: ...
def tiled_matmul(
    a: Sequence[Sequence[torch.Tensor]], b: Sequence[Sequence[torch.Tensor]], options: tuple[bool, str, int]
) -> list[list[torch.Tensor]]:
    """Tiles may have any strides."""

def tiled_matmul_out(
    a: Sequence[Sequence[torch.Tensor]],
    b: Sequence[Sequence[torch.Tensor]],
    out: Sequence[Sequence[torch.Tensor]],
    options: tuple[bool, str, int],
) -> None: ...
def batch_norm(
    input: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    norm: tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None, bool, float | None, float],
    epilogue: tuple[str, float],
    saves: bool,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Returns the output and, if it `saves` them, the statistics."""

def batch_norm_grads(
    input: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    output: torch.Tensor | None,
    statistics: torch.Tensor,
    output_grad: torch.Tensor,
    training: bool,
    epilogue: tuple[str, float],
    wanted: Sequence[bool],
) -> list[torch.Tensor | None]:
    """
    Returns the `wanted` gradients among those of the input, the weight, the bias and the residual.
    """

def layer_norm(
    input: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
    epilogue: tuple[str, float],
    dtype: torch.dtype,
    saves: bool,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Returns what `batch_norm` does."""

def layer_norm_grads(
    input: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    statistics: torch.Tensor,
    output_grad: torch.Tensor,
    epilogue: tuple[str, float],
    wanted: Sequence[bool],
) -> list[torch.Tensor | None]:
    """Returns what `batch_norm_grads` does."""

class Blocks:
    """See bindings/blocks.h."""

    def __init__(
        self,
        inputs: int,
        steps: Sequence[tuple[int, int | None, int, Algorithm, bool, float | None, float, tuple[str, float]]],
    ) -> None: ...
    def forward(
        self,
        maps: Sequence[Map | None],
        operands: tuple[Any, ...],
        buffers: list[Any],
        options: tuple[bool, str, int],
        saves: bool,
    ) -> tuple[torch.Tensor, list[Any]]: ...
    def backward(
        self,
        maps: Sequence[Map | None],
        saved: list[Any],
        output_grad: torch.Tensor,
        wanted: Sequence[bool],
        options: tuple[bool, str, int],
    ) -> list[Any]: ...

class Reduction(enum.Enum):
    sum = 0

    mean = 1

    max = 2

def reduce(
    links: tuple[torch.Tensor, torch.Tensor | None, bool] | Map,
    reduction: Reduction,
    operand: torch.Tensor,
    result: torch.Tensor,
    counts_or_argmax: torch.Tensor | None,
) -> None: ...
def reduce_grad(
    links: tuple[torch.Tensor, torch.Tensor | None, bool] | Map,
    reduction: Reduction,
    operand: torch.Tensor,
    result: torch.Tensor,
    counts_or_argmax: torch.Tensor | None,
) -> None: ...
def find_rows(
    coords: torch.Tensor,
    grid: Sequence[int],
    points: torch.Tensor,
    scale: Sequence[int],
    rows: torch.Tensor,
    batch_size: int | None,
) -> None: ...
def find_corners(
    coords: torch.Tensor,
    grid: Sequence[int],
    points: torch.Tensor,
    rows: torch.Tensor,
    weights: torch.Tensor,
    batch_size: int | None,
) -> None: ...
def prune_sites(coords: torch.Tensor, grid: Sequence[int], keep: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the coordinates that are kept, and the rows that they were."""

def to_dense(coords: torch.Tensor, features: torch.Tensor, dense: torch.Tensor) -> None: ...
def from_dense(coords: torch.Tensor, dense: torch.Tensor, features: torch.Tensor) -> None: ...
def nonzero_sites(dense: torch.Tensor) -> torch.Tensor: ...

class Curve(enum.Enum):
    z_order = 0

    hilbert = 1

def encode_sites(
    curve: Curve, coords: torch.Tensor, grid: Sequence[int], batch_size: int, codes: torch.Tensor
) -> None: ...
def decode_sites(curve: Curve, codes: torch.Tensor, coords: torch.Tensor, grid: Sequence[int]) -> None: ...
def voxelize(
    points: torch.Tensor, voxel_size: Sequence[float], bounds: tuple[Sequence[float], Sequence[float]] | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, list[int]]:
    """Returns the coordinates, the features, each point's row and the grid."""

class NodeInfo:
    @property
    def name(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def shape(self) -> list[int]: ...
    @property
    def level(self) -> int: ...
    @property
    def grid(self) -> list[int]: ...
    @property
    def batch_size(self) -> int: ...

class Network:
    @staticmethod
    def from_bytes(file: bytes, like: torch.Tensor, max_bytes: int | None) -> Network:
        """On the device of `like`."""

    @staticmethod
    def load(path: bytes, like: torch.Tensor, max_bytes: int | None) -> Network:
        """On the device of `like`."""

    @property
    def inputs(self) -> list[NodeInfo]: ...
    @property
    def nodes(self) -> list[NodeInfo]: ...
    @property
    def outputs(self) -> list[NodeInfo]: ...
    @property
    def output_structure(self) -> str: ...
    @property
    def weight_bytes(self) -> int: ...
    @property
    def workspace_bytes(self) -> int: ...
    def enqueue(
        self,
        workspace: torch.Tensor,
        inputs: Sequence[torch.Tensor],
        rows: torch.Tensor | None,
        allow_tf32: bool,
        after_node: Callable[[int], None] | None,
    ) -> None: ...
    def result(self, workspace: torch.Tensor) -> tuple[list[int], list[int]]:
        """
        Each output's offset in bytes, and each level's rows. An overflow raises `OverflowError`.
        """

def cuda_architectures() -> list[str]: ...
def kernel_names(gpu: int) -> list[str]:
    """`gpu` is a CUDA device's index, or -1 for the CPU."""

class CapturedGraph:
    @property
    def id(self) -> int: ...
    @property
    def expired(self) -> bool: ...

def captured_graph(gpu: int) -> CapturedGraph | None:
    """The graph that is capturing this GPU's current stream."""

def use_c_interfaces(enabled: bool) -> None:
    """For tests: with False, takes the paths that serve PyTorch before 2.10."""

def supports(device_type: str, operation: str) -> bool:
    """
    Whether this build runs the C++ function of this name on a `torch.device.type`. Starts no CUDA.
    """

def have_referents(containers: list[object], referents: list[object]) -> bool:
    """
    Whether `gc.get_referents(*containers)` would give these very objects. It touches none of them.
    """

def print_plans(enabled: bool) -> None:
    """With True, each kernel choice is printed to stderr."""
