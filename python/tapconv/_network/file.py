"""A network's nodes, and the bytes of its file. docs/network-format.md has the format."""

import dataclasses
import os
import struct
import uuid
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAGIC = b"\x89TAP\r\n\x1a\n"
_VERSION = 1
_WORD = 8
_MAX_NAME = 1024
_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
ACTIVATIONS = "none", "relu", "leaky_relu", "silu", "gelu", "gelu_tanh"
REDUCTIONS = "sum", "mean", "max"


class Constant(NamedTuple):
    """Values in float64, which are rounded once, when they are written."""

    values: Tensor
    dtype: torch.dtype


class Maybe(NamedTuple):
    """A field that may be absent."""

    value: Any = None


class Capacity(NamedTuple):
    """The last field of a node that starts a level. Its value is chosen when the whole network is known."""

    example_rows: int


@dataclasses.dataclass(eq=False)
class Node:
    kind: str
    name: str
    fields: dict[str, Any]  # In the file's order. A tuple is a shape, and a list has no length of its own.
    place: object  # For messages: where the model made it.

    def sources(self) -> Iterator["Node"]:
        return (value for value in _flattened(list(self.fields.values())) if isinstance(value, Node))


class Program(NamedTuple):
    nodes: list[Node]  # Each after its sources.
    outputs: list[tuple[str, Node]]
    structure: str

    @property
    def levels(self) -> list[Node]:
        return [node for node in self.nodes if "capacity" in node.fields]


def encode_node(node: Node, indices: Mapping[Node, int], capacity: int = 0) -> bytes:
    parts = [_text(node.kind), _text(_name(node.name))]
    for value in _flattened(list(node.fields.values())):
        if isinstance(value, Node):
            parts.append(_integers(indices[value]))
        elif isinstance(value, Capacity):
            parts.append(_integers(capacity))
        elif isinstance(value, Constant):
            parts.append(_constant(value, node))
        elif isinstance(value, tuple):
            parts.append(_integers(len(value), *value))
        elif isinstance(value, float):
            parts.append(struct.pack("<d", value))
        else:
            parts.append(_integers(_DTYPES.index(value) if isinstance(value, torch.dtype) else value))
    return b"".join(parts)


def encode(program: Program, capacities: Sequence[int]) -> bytes:
    """`capacities` has one for each level."""
    indices = {node: index for index, node in enumerate(program.nodes)}
    by_node = dict(zip(program.levels, capacities, strict=True))
    body = b"".join(
        [
            _integers(len(program.nodes)),
            *(encode_node(node, indices, by_node.get(node, 0)) for node in program.nodes),
            _integers(len(program.outputs)),
            *(_text(_name(name)) + _integers(indices[node]) for name, node in program.outputs),
            _text(program.structure),
        ]
    )
    return MAGIC + struct.pack("<IIQ", _VERSION, zlib.crc32(body), len(body)) + body


def write_atomically(path: Path, contents: bytes) -> None:
    """A reader, and a crash, leave either the old file or the whole new one."""
    target = path.resolve()
    partial = target.parent / f".{uuid.uuid4().hex}.partial"
    try:
        with partial.open("xb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if partial.exists():
            partial.unlink()


def _flattened(value: Any) -> Iterator[Any]:
    if isinstance(value, Maybe):
        yield value.value is not None
        yield from () if value.value is None else [value.value]
    elif isinstance(value, list):
        for member in value:
            yield from _flattened(member)
    else:
        yield value


def _integers(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}q", *values)


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % _WORD)


def _name(name: str) -> str:
    return name.encode("unicode_escape").decode()[-_MAX_NAME:]


def _text(text: str) -> bytes:
    return _integers(len(text)) + _padded(text.encode("ascii"))


def _constant(constant: Constant, node: Node) -> bytes:
    values, dtype = constant
    rounded = values.to(dtype).contiguous()
    if (rounded.isinf() & values.isfinite()).any():
        raise ValueError(
            f"{node.name} has a weight of {values.abs().max():.3g}, "
            f"which {dtype} cannot hold: export the model in a wider dtype"
        )
    data = rounded.flatten().view(torch.uint8).numpy().tobytes()
    return _integers(_DTYPES.index(dtype), values.ndim, *values.shape) + _padded(data)
