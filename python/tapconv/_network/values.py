"""What the nodes of a recorded graph stand for in a network, and the rules that say so."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tapconv._network.file import Node
from tapconv._network.record import Place


class Unsupported(Exception):
    """A call that a network cannot make, and why. That is an error only if an output depends on it."""


@dataclasses.dataclass(eq=False)
class Sites:
    """The input's grid and batch size are unknown until the model makes a sparse tensor of it."""

    node: Node
    grid: tuple[int, ...]
    batch_size: int
    samples: Tensor | None = None  # On the input's level, the example's sample indices.


class Columns(NamedTuple):
    """Integers with a row for each site."""

    sites: Sites
    # `[1]` or `[1, columns]`: which column of the coordinates each is, or `UNKNOWN`.
    sources: Tensor
    doubt: Exception | None = None  # Why any is unknown.


UNKNOWN = -1


class Array(NamedTuple):
    node: Node
    dtype: torch.dtype
    shape: tuple[int, ...]  # In the example.
    has_rows: bool  # Whether the first axis has a row for each site, and so varies.


class Call(NamedTuple):
    """A node of the graph, with values in place of its arguments' nodes."""

    name: str  # Of its module.
    target: Any
    result: Any  # In the example, without values.
    values: Tensor | None  # For new sites, the example's coordinates.
    is_only_reader: bool  # Of its first argument.


_Rule = TypeVar("_Rule", bound=Callable[..., Any])
RULES: dict[Any, Callable[..., Any]] = {}


def rule(*targets: Any) -> Callable[[_Rule], _Rule]:
    """A method is given by its name. The rule takes the network so far, the `Call`, and the call's arguments."""

    def register(function: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(targets, function))
        return function

    return register


class Builder:
    """The nodes so far, among which are some that no output will need."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.place = Place()  # Of the call that is being turned into nodes.
        self._shared: dict[Any, Any] = {}

    def add(self, kind: str, name: str, **fields: Any) -> Node:
        self.nodes.append(node := Node(kind, name or kind, fields, self.place))
        return node

    def find(self, *key: Any) -> Any:
        return self._shared.get(key)

    def share(self, key: tuple[Any, ...], make: Callable[[], Any]) -> Any:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]


def array(value: Any) -> Array:
    if not isinstance(value, Array):
        raise Unsupported("an operand is not an array of features that comes from the input")
    return value


def constant(value: Any) -> Tensor:
    """In float64."""
    if not isinstance(value, (Tensor, int, float)):
        raise Unsupported("an operand that must be a constant depends on the input")
    return torch.as_tensor(value, dtype=torch.float64, device="cpu")


def result_of(call: Call, node: Node, has_rows: bool) -> Array:
    return Array(node, call.result.dtype, tuple(call.result.shape), has_rows)
