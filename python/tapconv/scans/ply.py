"""PLY files, ASCII and binary in either byte order, decoded by trimesh."""

import io
import re

import numpy as np

from tapconv.scans.records import (
    Fields,
    ScanError,
    binary_records,
    check_count,
    decoding,
    require,
    split_header,
    text_records,
)

_ENCODINGS = ("ascii", "binary_little_endian", "binary_big_endian")
_TYPE_BYTES = {"char": 1, "short": 2, "int": 4, "float": 4, "double": 8}


def read(data: bytes) -> Fields:
    with decoding("PLY"):
        lines, body = split_header(data, "end_header")
        encoding = next((line[1] for line in lines if line[0] == "format"), None)
        if encoding not in _ENCODINGS:
            raise ScanError(f"the PLY format must be one of {', '.join(_ENCODINGS)}, not {encoding}")
        elements = _elements(lines)
        if "vertex" not in elements:
            raise ScanError("the file has no vertex element")
        (_, _, claimed), *properties = elements["vertex"]
        count = int(claimed)
        names = [words[2] for words in properties if words[1] != "list"]
        if not {"x", "y", "z"} <= set(names):
            raise ScanError(f"the vertices need x, y and z, but have {', '.join(names)}")

        # Faces are cut off wherever the vertices' end is known: they are slow, and trimesh refuses mixed polygons.
        if next(iter(elements)) == "vertex" and len(names) == len(properties):
            elements = {"vertex": elements["vertex"]}
            if encoding == "ascii":
                body = text_records(body, count, len(names))
            else:
                body = binary_records(body, count, sum(_type_bytes(words[1]) for words in properties))

        if encoding == "ascii":
            body = re.sub(rb"(?m)^\s*\n", b"", body)
            for words in properties:
                if words[2] in ("x", "y", "z"):
                    words[1] = "double"  # Text often has more digits than its declared type.

        trimesh_ply = require("trimesh.exchange.ply", "PLY")  # Only now: it takes seconds, and a refusal must not.
        declarations = (" ".join(words) for element in elements.values() for words in element)
        header = "\n".join(["ply", f"format {encoding} 1.0", *declarations, "end_header", ""])
        mesh = trimesh_ply.load_ply(io.BytesIO(header.encode() + body), fix_texture=False, skip_materials=True)
        check_count(count, len(mesh.get("vertices", ())))
        vertices = mesh["metadata"]["_ply_raw"]["vertex"]["data"]
        return {name: np.ravel(vertices[name]) for name in names}


def _elements(lines: list[list[str]]) -> dict[str, list[list[str]]]:
    """Each element's own line, followed by those of its properties."""
    elements: dict[str, list[list[str]]] = {}
    current: list[list[str]] = []
    for words in lines:
        if words[0] == "element":
            current = elements[words[1]] = [words]
        elif words[0] == "property":
            current.append(words)
    return elements


def _type_bytes(name: str) -> int:
    bits = re.search(r"\d+$", name)
    return int(bits[0]) // 8 if bits else _TYPE_BYTES[name.removeprefix("u")]
