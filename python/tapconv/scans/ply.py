"""PLY files, ASCII and binary in either byte order."""

from typing import NamedTuple

import numpy as np

from tapconv.scans.records import Field, ScanError, check_byte_order, check_count, check_end, parse_count, split_header
from tapconv.scans.text import as_utf8, nonblank_lines, parse_points

_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_TYPES = {
    **{"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"},
    **{"half": "f2", "float": "f4", "double": "f8"},
    **{np.dtype(code).name: code for code in ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8")},
}


class _Property(NamedTuple):
    name: str
    dtype: np.dtype[np.generic]
    length: np.dtype[np.generic] | None  # the type of a list's length


class _Element(NamedTuple):
    name: str
    records: int
    properties: list[_Property]

    @property
    def scalars(self) -> list[_Property]:
        return [property for property in self.properties if property.length is None]


def read(data: bytes) -> list[Field]:
    lines, body = split_header(as_utf8(data), "end_header")
    encoding = next((words[1].lower() for words in lines if words[0].lower() == "format" and words[1:]), None)
    if encoding not in _BYTE_ORDERS:
        raise ScanError(f"the PLY format must be one of {', '.join(_BYTE_ORDERS)}, not {encoding}")
    elements = _parse_elements(lines, _BYTE_ORDERS[encoding])
    vertices = [element for element in elements if element.name == "vertex"]
    if len(vertices) != 1 or not vertices[0].scalars:
        raise ScanError("the file must have one vertex element, with the properties x, y and z")
    return (_read_ascii if encoding == "ascii" else _read_binary)(body, elements, vertices[0])


def _parse_elements(lines: list[list[str]], byte_order: str) -> list[_Element]:
    def dtype(name: str) -> np.dtype[np.generic]:
        if name.lower() not in _TYPES:
            raise ScanError(f"the header has a property of the unknown type {name[:40]!r}")
        return np.dtype(byte_order + _TYPES[name.lower()])

    elements: list[_Element] = []
    for keyword, *words in lines:
        match keyword.lower(), words:
            case "element", [name, count]:
                elements.append(_Element(name.lower(), parse_count(count, f"the count of {name[:40]!r}"), []))
            case "property", ["list", length, item, name] if elements and dtype(length).kind != "f":
                elements[-1].properties.append(_Property(name, dtype(item), dtype(length)))
            case "property", [item, *name_words] if elements and name_words and item != "list":
                elements[-1].properties.append(_Property(" ".join(name_words), dtype(item), None))
            case "element" | "property", _:
                raise ScanError(f"the header line {' '.join([keyword, *words])[:80]!r} is malformed or out of place")
    return [element for element in elements if element.properties]


def _read_ascii(body: bytes, elements: list[_Element], vertex: _Element) -> list[Field]:
    lines = nonblank_lines(body)
    others = sum(element.records for element in elements if element is not vertex)
    if others and len(lines) != others + vertex.records:
        raise ScanError(
            f"{'truncated: ' * (len(lines) < others + vertex.records)}the header promises {vertex.records:,} points "
            f"and {others:,} faces or other records, but the file holds {len(lines):,} lines"
        )
    start = sum(element.records for element in elements[: elements.index(vertex)])
    lines = lines[start : start + len(lines) - others]
    if vertex.scalars != vertex.properties:
        lines = [_without_lists(line, vertex) for line in lines]
    table = parse_points(lines, vertex.records, len(vertex.scalars))
    return [Field(scalar.name, column, "decimal") for scalar, column in zip(vertex.scalars, table.T, strict=True)]


def _without_lists(line: str, vertex: _Element) -> str:
    words = line.split()
    kept, at = [], 0
    for property in vertex.properties:
        if at < len(words) and property.length is not None:
            at += parse_count(words[at], "a list's length")
        else:
            kept += words[at : at + 1]
        at += 1
    if at != len(words):
        raise ScanError(f"the vertex {line[:80]!r} does not have the values that the header lists")
    return " ".join(kept)


def _read_binary(body: bytes, elements: list[_Element], vertex: _Element) -> list[Field]:
    """Walks the faces too, since only ending with the file shows that the header is true."""
    at, fields = 0, []
    for element in elements:
        scalars, at = _read_element(body, at, element)
        if element is vertex:
            offsets = np.cumsum([scalar.dtype.itemsize for scalar in vertex.scalars])[:-1]
            for scalar, part in zip(vertex.scalars, np.split(scalars, offsets, axis=1), strict=True):
                fields.append(Field(scalar.name, np.ascontiguousarray(part).view(scalar.dtype)[:, 0]))
    check_end(body[at:], vertex.records)
    check_count(vertex.records, vertex.records)
    check_byte_order(fields)
    return fields


def _read_element(body: bytes, start: int, element: _Element) -> tuple[np.ndarray, int]:
    """The bytes of each record's scalars, as uint8 `[records, size]`, and where the element ends."""
    count = element.records
    width = sum(scalar.dtype.itemsize for scalar in element.scalars)
    least = sum((p.dtype if p.length is None else p.length).itemsize for p in element.properties)
    if count * least > len(body) - start:
        raise _truncated(element, (len(body) - start) // least)
    if count == 0:
        return np.empty((0, width), np.uint8), start

    # If every list is as long as in the first record, the records are the rows of an array.
    kept, lengths, end = _walk_record(body, start, element)
    if start + count * (end - start) <= len(body):
        rows = np.frombuffer(body, np.uint8, count * (end - start), start).reshape(count, -1)
        if all((rows[:, a - start : b - start] == rows[0, a - start : b - start]).all() for a, b in lengths):
            parts = [rows[:, a - start : b - start] for a, b in kept]
            return np.hstack([rows[:, :0], *parts]) if lengths else rows, start + rows.size

    scalars, end = bytearray(), start
    for record in range(count):
        kept, _, end = _walk_record(body, end, element)
        if end > len(body):
            raise _truncated(element, record)
        for a, b in kept:
            scalars += body[a:b]
    return np.frombuffer(scalars, np.uint8).reshape(count, width), end


def _walk_record(body: bytes, at: int, element: _Element) -> tuple[list[tuple[int, int]], list[tuple[int, int]], int]:
    """The ranges of a record's scalars and of its lists' lengths, and its end."""
    scalars, lengths = [], []
    for _, dtype, length in element.properties:
        if length is None:
            scalars.append((at, at + dtype.itemsize))
            at += dtype.itemsize
        else:
            lengths.append((at, at + length.itemsize))
            items = int.from_bytes(body[at : at + length.itemsize], "big" if length.str[0] == ">" else "little")
            at += length.itemsize + items * dtype.itemsize
    return scalars, lengths, at


def _truncated(element: _Element, present: int) -> ScanError:
    what = "points" if element.name == "vertex" else f"{element.name[:40]!r} records"
    return ScanError(f"truncated: the header promises {element.records:,} {what}, but the file holds {present:,}")
