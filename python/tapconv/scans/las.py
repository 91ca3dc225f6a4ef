"""LAS files, decoded by laspy."""

import io
import struct

import numpy as np

from tapconv.scans.records import Fields, ScanError, check_count, decoding, require

# The rest are flags and bookkeeping, or GPS times that float32 cannot hold.
_ATTRIBUTES = ("intensity", "return_number", "number_of_returns", "classification", "red", "green", "blue", "nir")

_SHORTEST_HEADER = 227
_LAYOUT = struct.Struct("<96xII")  # the offset of the points, and the number of variable-length records before them
_RECORD_HEADER = 54


def read(data: bytes) -> Fields:
    laspy = require("laspy", "LAS")
    _check_header(data)
    with decoding("LAS"):
        header = laspy.LasHeader.read_from(io.BytesIO(data))
        if header.are_points_compressed:
            raise ScanError("the points are compressed (LAZ): convert the file to LAS, for example with laszip")
        check_count(header.point_count, (len(data) - header.offset_to_point_data) // header.point_format.size)
        points = laspy.open(io.BytesIO(data), read_evlrs=False).read_points(header.point_count)

        standard = set(header.point_format.standard_dimension_names)
        extra = [dimension.name for dimension in header.point_format.extra_dimensions if dimension.num_elements == 1]
        names = [*"xyz", *(name for name in _ATTRIBUTES if name in standard), *extra]
        return {name: np.asarray(points[name]) for name in names}


def _check_header(data: bytes) -> None:
    if not data.startswith(b"LASF"):
        raise ScanError("not a LAS file: it does not start with LASF")
    offset, records = _LAYOUT.unpack_from(data) if len(data) >= _SHORTEST_HEADER else (_SHORTEST_HEADER, 0)
    if len(data) < max(offset, records * _RECORD_HEADER):
        raise ScanError("truncated: the file ends inside its header")
