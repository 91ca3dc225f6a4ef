"""How an operation's arguments cross the dispatcher, which takes only tensors, numbers, strings and lists of them.

A named tuple crosses as its fields. A map crosses as a `MapNode`.
"""

import inspect
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from tapconv import _core
from tapconv._backends.pytorch.pairs import PairMap


class MapNode(NamedTuple):
    """A map as a value in a graph. When the graph runs, the handle's storage owns the map, and so decides its life."""

    handle: Tensor | None
    input_rows: int
    output_rows: int


Map: TypeAlias = _core.Map | PairMap | MapNode
Axes: TypeAlias = Sequence[int]
NO_MAP = MapNode(None, 0, 0)

_TYPES: dict[Any, str] = {
    **{Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str", torch.dtype: "ScalarType"},
    **{Axes: "SymInt[]", tuple[int, ...]: "SymInt[]", Sequence[float]: "float[]", tuple[Tensor, ...]: "Tensor[]"},
}
_TYPES |= {kind | None: f"{name}?" for kind, name in _TYPES.items()}


def handle_for(map: _core.Map | PairMap, device: torch.device) -> Tensor:
    with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        handle = torch.empty(1, dtype=torch.uint8, device=device)
    vars(handle.untyped_storage())["map"] = map  # Autograd may save another tensor on the same storage.
    return handle


def map_in(node: MapNode) -> Map:
    """The node itself if its handle has no values."""
    map: Map = node if node.handle is None else vars(node.handle.untyped_storage()).get("map", node)
    return map


class Schema:
    """Read from a function's annotations. Any `*tensors` cross as one list."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._kinds = dict(function.__annotations__)
        result = self._kinds.pop("return")
        self.variadic = inspect.getfullargspec(function).varargs
        self.names = list(self._kinds)
        self.tensors = [index for index, kind in enumerate(self._kinds.values()) if kind in (Tensor, Tensor | None)]
        # The argument that has a `map` among its fields, if any has.
        self.mapped = next(
            (i for i, kind in enumerate(self._kinds.values()) if "map" in getattr(kind, "_fields", ())), None
        )
        if self.variadic:
            self._kinds[self.variadic] = tuple[Tensor, ...]

        parameters = ", ".join(field for name, kind in self._kinds.items() for field in _fields(name, kind, ""))
        several = typing.get_origin(result) is tuple and result not in _TYPES
        results = f"({', '.join(['Tensor'] * len(result.__args__))})" if several else _TYPES.get(result, "Tensor")
        self.text = f"({parameters}) -> {results}"

    def flatten(self, arguments: Sequence[Any], device: torch.device) -> list[Any]:
        if self.variadic:
            return [*_flattened(arguments[: self.tensors[0]], device), list(arguments[self.tensors[0] :])]
        return _flattened(arguments, device)

    def unflatten(self, values: Sequence[Any]) -> list[Any]:
        remaining = iter(values)
        arguments = [_taken(kind, remaining) for kind in self._kinds.values()]
        return [*arguments[:-1], *arguments[-1]] if self.variadic else arguments


def _fields(name: str, kind: Any, prefix: str) -> list[str]:
    """The fields of a structure within another take its name in front."""
    if kind in _TYPES:
        return [f"{_TYPES[kind]} {prefix.removeprefix('.')}{name}"]
    inner = f"{prefix}{name}_" if prefix else "."
    members = typing.get_type_hints(MapNode if kind == Map else kind)
    return [field for member, its_kind in members.items() for field in _fields(member, its_kind, inner)]


def _flattened(values: Sequence[Any], device: torch.device) -> list[Any]:
    flat = []
    for value in values:
        if isinstance(value, (_core.Map, PairMap)):
            flat += [handle_for(value, device), value.input_rows, value.output_rows]
        elif isinstance(value, tuple) and hasattr(value, "_fields"):
            flat += _flattened(value, device)
        else:
            flat.append(value)
    return flat


def _taken(kind: Any, values: Iterator[Any]) -> Any:
    if kind in _TYPES:
        return tuple(value) if isinstance(value := next(values), list) else value
    structure = MapNode if kind == Map else kind
    return structure(*[_taken(member, values) for member in structure.__annotations__.values()])


def replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    """An argument with each tensor and map in it replaced."""
    if isinstance(value, (Tensor, _core.Map, PairMap, MapNode)):
        return replace(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*[replaced(member, replace) for member in value])
    return value
