"""The Point Cloud Library's PCD files: ASCII, binary and compressed."""

import itertools
import re
import struct
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tapconv.scans.records import (
    Field,
    ScanError,
    check_byte_order,
    check_count,
    check_end,
    decoding,
    parse_count,
    require,
    split_header,
)
from tapconv.scans.text import as_utf8, nonblank_lines, parse_points

_TYPES = ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")
_LZF_BEST_RATIO = 88  # three bytes can stand for 264
_COLOUR_SHIFTS = {"rgb": (16, 8, 0), "rgba": (16, 8, 0, 24)}
_ROUNDED = re.compile(r"-?\d(\.\d{1,5})?e\+\d+", re.IGNORECASE)  # too few digits for a packed integer


class _Declared(NamedTuple):
    name: str
    dtype: np.dtype[np.generic]
    items: int

    @property
    def size(self) -> int:
        return self.dtype.itemsize * self.items


def read(data: bytes) -> list[Field]:
    lines, body = split_header(as_utf8(data), "DATA")
    header = {key.upper(): values for key, *values in lines}
    layout, points = _parse_layout(header), _parse_points(header)
    encoding = "".join(header.get("DATA", [])[:1]).lower()
    if encoding == "ascii":
        counts = [declared.items for declared in layout]
        rows = nonblank_lines(body)
        parts = np.split(parse_points(rows, points, sum(counts)), np.cumsum(counts)[:-1], axis=1)
    elif encoding in ("binary", "binary_compressed"):
        split = _split_records if encoding == "binary" else _split_planes
        blocks = split(body, points, [declared.size for declared in layout])
        parts = [np.ascontiguousarray(block).view(d.dtype) for block, d in zip(blocks, layout, strict=True)]
    else:
        raise ScanError(f"DATA must be ascii, binary or binary_compressed, not {encoding[:40]!r}")

    fields = []
    for index, (declared, part) in enumerate(zip(layout, parts, strict=True)):
        if declared.name.lower() in _COLOUR_SHIFTS and declared.items == 1 and declared.size == 4:
            if encoding == "ascii" and declared.dtype.kind == "f":
                column = sum(counts[:index])
                fields.append(_unpack_written_colours(declared, part, (row.split()[column] for row in rows)))
            else:
                fields.append(_unpack_colours(declared, part))
        elif declared.name != "_":  # padding
            fields.append(Field(declared.name, part, "decimal" if encoding == "ascii" else 0.0))
    if encoding != "ascii":
        check_byte_order(fields)
    return fields


def _parse_layout(header: dict[str, list[str]]) -> list[_Declared]:
    if missing := [key for key in ("FIELDS", "SIZE", "TYPE") if not header.get(key)]:
        raise ScanError(f"the header has no {missing[0]} line")
    lines = [header["FIELDS"], header["TYPE"], header["SIZE"], header.get("COUNT", ["1"] * len(header["FIELDS"]))]
    if len(set(map(len, lines))) > 1:
        raise ScanError("the header's FIELDS, SIZE, TYPE and COUNT lines differ in length")
    layout = []
    for name, kind, size, count in zip(*lines, strict=True):
        if kind.lower() + size not in _TYPES:
            raise ScanError(f"the field {name[:40]!r} has TYPE {kind[:9]!r} and SIZE {size[:9]!r}, which is no number")
        if items := parse_count(count, "COUNT"):
            layout.append(_Declared(name, np.dtype(f"<{kind.lower()}{size}"), items))
    if not layout:
        raise ScanError("the COUNT of every field is 0")
    return layout


def _parse_points(header: dict[str, list[str]]) -> int:
    """Older versions of the format leave POINTS out."""
    if "POINTS" in header:
        return parse_count(" ".join(header["POINTS"]), "POINTS")
    if "WIDTH" not in header:
        raise ScanError("the header has no POINTS line")
    width, height = (parse_count(" ".join(header.get(key, ["1"])), key) for key in ("WIDTH", "HEIGHT"))
    return width * height


def _split_records(body: bytes, points: int, sizes: list[int]) -> list[np.ndarray]:
    """Each field's bytes, as uint8 `[points, size]`."""
    check_end(body[points * sum(sizes) :], points)
    check_count(points, min(points, len(body) // sum(sizes)))
    records = np.frombuffer(body, np.uint8, points * sum(sizes)).reshape(points, -1)
    return np.split(records, np.cumsum(sizes)[:-1], axis=1)


def _split_planes(body: bytes, points: int, sizes: list[int]) -> list[np.ndarray]:
    """The same from a compressed body, which holds one field after another."""
    packed, unpacked = struct.unpack("<II", body[:8].ljust(8, b"\0"))
    if points > 0 and len(body) < 8 + packed:
        raise ScanError(f"truncated: the compressed points take {8 + packed:,} bytes, but only {len(body):,} are there")
    check_count(points, min(unpacked, packed * _LZF_BEST_RATIO) // sum(sizes))
    if unpacked != points * sum(sizes):
        raise ScanError(f"the points unpack to {unpacked:,} bytes, but the header describes {points * sum(sizes):,}")
    lzf = require("lzf", "compressed PCD")
    with decoding("compressed PCD"):
        planes = np.frombuffer(lzf.decompress(body[8 : 8 + packed], unpacked), np.uint8, unpacked)
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [planes[start * points : end * points].reshape(points, -1) for start, end in bounds]


def _unpack_colours(declared: _Declared, packed: np.ndarray) -> Field:
    """A packed colour is often declared a float, but it is always four bytes."""
    if declared.dtype.kind == "f":
        bits = packed.astype("<f4", copy=False).view("<u4")
    elif _are_integers(packed):
        bits = packed.astype(np.int64)
    else:
        raise ScanError(f"{declared.name} is declared a packed 32-bit integer, but holds other numbers")
    shifts = np.array(_COLOUR_SHIFTS[declared.name.lower()], np.uint8)
    return Field(declared.name, ((bits >> shifts) & 255).astype(np.uint8))


def _unpack_written_colours(declared: _Declared, packed: np.ndarray, words: Iterable[str]) -> Field:
    """A float colour's bytes are written as an integer, as PCL does, or as the float, whose `nan` hides them."""
    lost = np.isnan(packed)
    packed = np.where(lost, 0, packed)
    if _are_integers(packed) and not all(_ROUNDED.fullmatch(word) for word in itertools.compress(words, packed[:, 0])):
        declared = declared._replace(dtype=np.dtype("<u4"))
    return Field(declared.name, np.where(lost, np.float32("nan"), _unpack_colours(declared, packed).values))


def _are_integers(packed: np.ndarray) -> bool:
    return bool(((packed % 1 == 0) & (packed >= -(2.0**31)) & (packed < 2.0**32)).all())
