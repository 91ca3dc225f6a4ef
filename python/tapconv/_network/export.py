"""`export`: from a model to a file that runs without Python."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tapconv import _core
from tapconv._arguments import positive_int, require_tensor
from tapconv._network import file
from tapconv._network.capacities import choose_capacities
from tapconv._tensor import SparseTensor
from tapconv.compat._indexed import IndexedTensor
from tapconv.nn._hooks import FeatureHooks

_FLOATING = torch.float16, torch.bfloat16, torch.float32, torch.float64
_MAX_ROWS = 2**31 - 1024


def export(
    model: Callable[..., Any],
    example: Sequence[Tensor] | SparseTensor | IndexedTensor,
    path: str | os.PathLike[str],
    max_sites: int | Sequence[int] | None = None,
) -> None:
    """Writes a model's inference to a file, for `load` and for `tapconv::Network` in C++.

    The model is called on the example and on a second scan that is made from it. Batch norms are folded into the
    weights, unless float16 would lose digits by it. What a network cannot do raises `ValueError`, which names the
    operation and the model's line, and leaves any file at `path` as it was.

    Args:
        model: A module in eval mode, or a function that calls one. It may be native or on the adapters, and may return
            tensors, sparse tensors and numbers in tuples, lists and dicts.
        example: The model's arguments for a typical frame: `(features, coords)`, or `(points,)` if it voxelises. For a
            model that takes a sparse tensor, that tensor: the network then takes its features and coordinates.
        path: The file, whose name should end in `.tap`. It is replaced atomically.
        max_sites: The capacities, which no frame may exceed. By default each level of sites takes twice the example's
            rows. One number is the input's capacity, and the others follow in proportion, with a quarter to spare. A
            list has one for each level.
    """
    from tapconv._network.record import require_eval  # The passes import much that other programs do not need.
    from tapconv._network.trace import trace

    if not callable(model) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"model must be a torch.nn.Module written in Python or a function, not {type(model).__name__}")
    if isinstance(model, torch.nn.Module):
        require_eval(model)
    if (
        isinstance(example, (tuple, list))
        and len(example) == 1
        and isinstance(example[0], (SparseTensor, IndexedTensor))
    ):
        example = example[0]
    if isinstance(example, (SparseTensor, IndexedTensor)):
        model, example = _on_arrays(model, example)
    _check_example(example)
    path, max_sites = Path(path), checked_max_sites(max_sites)
    try:
        program = trace(model, example)
    except TypeError as error:
        if isinstance(model, FeatureHooks):
            raise TypeError(f"{error}. If the model takes a sparse tensor, give one as the example") from error
        raise
    save(program, choose_capacities(program, max_sites), path)


def _on_arrays(model: Callable[..., Any], x: SparseTensor | IndexedTensor) -> tuple[Callable[..., Any], list[Tensor]]:
    """A model of one sparse tensor as one of its features and coordinates, and those of `x`."""
    native = x if isinstance(x, SparseTensor) else x._native()
    if native.sites._grid.is_open:
        raise ValueError(
            "cannot export sites on an open grid: give the example a spatial_shape, or voxelize its bounds"
        )
    grid = native.spatial_shape, native.batch_size
    return lambda features, coords: model(type(x)(features, coords, *grid)), [native.features, native.coords]


def save(program: file.Program, capacities: Sequence[int], path: Path) -> None:
    contents = file.encode(program, capacities)
    try:
        _core.Network.from_bytes(contents, torch.empty(0, device="meta"), 2**62)
    except ValueError as error:
        raise ValueError(f"cannot export the model: {error}") from None
    file.write_atomically(path, contents)


def checked_max_sites(max_sites: int | Sequence[int] | None) -> int | list[int] | None:
    if isinstance(max_sites, Sequence):
        return [positive_int(rows, "max_sites", _MAX_ROWS) for rows in max_sites]
    return None if max_sites is None else positive_int(max_sites, "max_sites", _MAX_ROWS)


def _check_example(example: Sequence[Tensor]) -> None:
    if not isinstance(example, (tuple, list)) or len(example) not in (1, 2):
        raise TypeError("example must be (features, coords), a sparse tensor, or (points,) for a model that voxelises")
    names = ("features", "coords") if len(example) == 2 else ("points",)
    for name, tensor in zip(names, example, strict=True):
        require_tensor(tensor, name)
        if tensor.dtype not in ((torch.int32, torch.int64) if name == "coords" else _FLOATING):
            raise TypeError(
                f"{name} must be {'int32 or int64' if name == 'coords' else 'floating'}, not {tensor.dtype}"
            )
        if tensor.ndim != 2 or not tensor.numel() or len(tensor) != len(example[0]):
            raise ValueError(
                f"the example's {name} must be a matrix with a row for each site, not {list(tensor.shape)}"
            )
        if tensor.is_meta:
            raise ValueError(f"the example's {name} are on the meta device, but export needs their values")
