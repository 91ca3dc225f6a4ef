"""The C++ library, function for function: see include/tapconv/. Tensors must be contiguous."""

import enum
from collections.abc import Sequence
from typing import final

from torch import Tensor

__version__: str

@final
class Map: ...

class Algorithm(enum.Enum):
    auto = 0
    implicit = 1
    masked = 2
    implicit_split_k = 3
    masked_split_k = 4
    explicit = 5

def check_sites(coords: Tensor, grid: Sequence[int], batch_size: int | None) -> int: ...
def submanifold_map(coords: Tensor, grid: Sequence[int], kernel: Sequence[int], dilation: Sequence[int], /) -> Map: ...
def count_pairs(map: Map, /) -> int: ...
def conv(
    map: Map,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    output: Tensor,
    algorithm: Algorithm,
    allow_tf32: bool,
    kernel: str,
    splits: int,
) -> None: ...
def conv_input_grad(
    map: Map,
    output_grad: Tensor,
    weight: Tensor,
    input_grad: Tensor,
    algorithm: Algorithm,
    allow_tf32: bool,
    kernel: str,
    splits: int,
    /,
) -> None: ...
def conv_weight_grad(
    map: Map,
    input: Tensor,
    output_grad: Tensor,
    weight_grad: Tensor,
    algorithm: Algorithm,
    allow_tf32: bool,
    kernel: str,
    splits: int,
    /,
) -> None: ...
def conv_bias_grad(output_grad: Tensor, bias_grad: Tensor, /) -> None: ...
def voxelize(
    points: Tensor, voxel_size: Sequence[float], bounds: tuple[Sequence[float], Sequence[float]] | None
) -> tuple[Tensor, Tensor, Tensor, list[int]]:
    """Returns the coordinates, the features, each point's row and the grid."""

def cuda_architectures() -> list[str]: ...
def kernel_names(gpu: int, /) -> list[str]:
    """`gpu` is a CUDA device's index, or -1 for the CPU."""

def use_c_interfaces(enabled: bool, /) -> None:
    """For tests: with False, takes the paths that serve PyTorch before 2.10."""
