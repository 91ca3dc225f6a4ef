"""A model's result as a list of named arrays and the structure that holds them, and back."""

import importlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tapconv import _core
from tapconv._tensor import SparseTensor
from tapconv.compat._indexed import IndexedTensor

_ADAPTERS = {"spconv": "tapconv.compat.spconv.pytorch", "mx_driving": "tapconv.compat.mx_driving.spconv"}


def flatten(value: Any, name: str, arrays: list[tuple[str, Tensor]]) -> Any:
    """Appends to `arrays`, and returns the structure, which JSON can hold."""

    def inner(member: Any, key: object) -> Any:
        return flatten(member, f"{name}.{key}" if name else str(key), arrays)

    if isinstance(value, Tensor):
        arrays.append((name or "output", value))
        return {"array": len(arrays) - 1}
    if isinstance(value, (SparseTensor, IndexedTensor)):
        x = value if isinstance(value, SparseTensor) else value._native()
        if any(x.origin):
            raise ValueError(f"cannot export the result {name!r}, whose open grid starts at {x.origin} and not at zero")
        modules = [kind.__module__ for kind in type(value).__mro__]
        library = next((key for key, path in _ADAPTERS.items() if any(m.startswith(path) for m in modules)), "tapconv")
        return {"sparse": [library, inner(x.features, "features"), inner(x.sites._grid_coords, "coords")]}
    if isinstance(value, Mapping) and all(isinstance(key, (str, int)) for key in value):
        return {"dict": [[key, inner(member, key)] for key, member in value.items()]}
    if isinstance(value, (list, tuple)):
        return {"list" if isinstance(value, list) else "tuple": [inner(member, i) for i, member in enumerate(value)]}
    if value is None or isinstance(value, (bool, int, float, str)):
        return {"constant": value}
    raise ValueError(
        f"cannot export the result {name!r}, a {type(value).__name__}: a network returns tensors, sparse tensors and "
        "numbers, in tuples, lists and dicts"
    )


def parse(text: str, infos: Sequence[_core.NodeInfo]) -> Any:
    """A file's structure, once it has been tried on outputs without rows."""
    try:
        structure = json.loads(text)
        unflatten(structure, [torch.empty(0, info.shape[1], dtype=info.dtype, device="cpu") for info in infos], infos)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise ValueError("the structure of its outputs is invalid") from None
    return structure


def unflatten(structure: Any, arrays: Sequence[Tensor], infos: Sequence[_core.NodeInfo]) -> Any:
    [(kind, contents)] = structure.items()
    if kind == "array":
        return arrays[contents]
    if kind == "sparse":
        library, features, coords = contents[0], contents[1]["array"], contents[2]["array"]
        arguments = arrays[features], arrays[coords], infos[coords].grid, infos[coords].batch_size
        if library == "tapconv":
            return SparseTensor(*arguments, check=False)
        return importlib.import_module(_ADAPTERS[library]).SparseConvTensor(*arguments)
    if kind == "dict":
        return {key: unflatten(member, arrays, infos) for key, member in contents}
    if kind == "constant":
        return contents
    return {"list": list, "tuple": tuple}[kind](unflatten(member, arrays, infos) for member in contents)
