"""The Point Cloud Library's PCD files, ASCII, binary and compressed, decoded by pypcd4."""

import io
import struct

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

_LZF_BEST_RATIO = 88  # three bytes can stand for 264
_COLOUR_SHIFTS = {
    "rgb": {"red": 16, "green": 8, "blue": 0},
    "rgba": {"red": 16, "green": 8, "blue": 0, "alpha": 24},
}


def read(data: bytes) -> Fields:
    with decoding("PCD"):
        lines, body = split_header(data, "DATA")
        header = _complete({key: values for key, *values in lines})
        encoding, points = header["DATA"][0], int(header["POINTS"][0])
        counts = [int(count) for count in header["COUNT"]]
        record_size = sum(int(size) * count for size, count in zip(header["SIZE"], counts, strict=True))
        if encoding == "ascii":
            body = text_records(body, points, sum(counts))
            for index, name in enumerate(header["FIELDS"]):
                if name in ("x", "y", "z"):  # Text often has more digits than its declared type.
                    header["TYPE"][index], header["SIZE"][index] = "F", "8"
        elif encoding == "binary":
            body = binary_records(body, points, record_size)
        elif encoding == "binary_compressed":
            _check_compressed(body, points, record_size)
        else:
            raise ScanError(f"DATA must be ascii, binary or binary_compressed, not {encoding}")

        pypcd4 = require("pypcd4", "PCD")
        text = "".join(f"{key} {' '.join(values)}\n" for key, values in header.items())
        records = np.atleast_1d(pypcd4.PointCloud.from_fileobj(io.BytesIO(text.encode() + body)).pc_data)

    columns = (records[name] for name in records.dtype.names or ())
    fields: Fields = {}
    for name, count in zip(header["FIELDS"], counts, strict=True):
        parts = [next(columns) for _ in range(count)]
        if encoding == "binary_compressed":
            # PCL keeps one point's values of a field together, where pypcd4 expects a plane for each.
            parts = list(np.concatenate(parts).reshape(points, count).T)
        if name in _COLOUR_SHIFTS and count == 1 and parts[0].itemsize == 4:
            bits = np.ascontiguousarray(parts[0]).view(np.uint32)  # Often declared a float, but always four bytes.
            fields |= {colour: (bits >> shift) & 255 for colour, shift in _COLOUR_SHIFTS[name].items()}
        elif name != "_":  # padding
            fields |= {name if count == 1 else f"{name}[{index}]": part for index, part in enumerate(parts)}
    return fields


def _complete(header: dict[str, list[str]]) -> dict[str, list[str]]:
    """The entries that pypcd4 needs, with the defaults that older versions of the format leave out."""
    if missing := [key for key in ("FIELDS", "SIZE", "TYPE") if key not in header]:
        raise ScanError(f"the header has no {missing[0]} line")
    points = header.get("POINTS") or [str(int(header["WIDTH"][0]) * int(header.get("HEIGHT", ["1"])[0]))]
    layout = {key: header.get(key, ["1"] * len(header["FIELDS"])) for key in ("FIELDS", "SIZE", "TYPE", "COUNT")}
    if len({len(values) for values in layout.values()}) > 1:
        raise ScanError("the header's FIELDS, SIZE, TYPE and COUNT lines differ in length")
    return layout | {"WIDTH": points, "POINTS": points, "DATA": [header["DATA"][0].lower()]}


def _check_compressed(body: bytes, points: int, record_size: int) -> None:
    packed, unpacked = struct.unpack("<II", body[:8].ljust(8, b"\0"))
    if points > 0 and len(body) < 8 + packed:
        raise ScanError(f"truncated: the compressed points take {8 + packed:,} bytes, but only {len(body):,} are there")
    check_count(points, min(unpacked, packed * _LZF_BEST_RATIO) // record_size)
    if unpacked != points * record_size:
        raise ScanError(f"the points unpack to {unpacked:,} bytes, but the header describes {points * record_size:,}")
