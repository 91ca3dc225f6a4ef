"""LAS and LAZ files, decoded by laspy and lazrs."""

import io
import struct
from typing import Any

import numpy as np

from tapconv.scans.records import Field, ScanError, check_count, decoding, require

# The rest are flags, bookkeeping and GPS times.
_ATTRIBUTES = ("intensity", "return_number", "number_of_returns", "classification", "red", "green", "blue", "nir")

_SHORTEST_HEADER = 227
_LAYOUT = struct.Struct("<96xII")  # the offset of the points, and the number of variable-length records before them
_RECORD_HEADER = 54
_BATCH_BYTES = 1 << 24

_UNCHUNKED, _LAYERED = 1, 3  # LASzip's compressors
_LAYERS = {6: 9, 7: 10, 8: 11, 9: 10, 10: 12}  # for each point format, without one for each extra byte


def read(data: bytes) -> list[Field]:
    laspy = require("laspy", "LAS")
    _check_header(data)
    with decoding("LAS"):
        reader = laspy.open(io.BytesIO(data), read_evlrs=False, laz_backend=laspy.LazBackend.Lazrs)
        header = reader.header
        if header.are_points_compressed:
            records = _decompress(data, reader)
        else:
            check_count(header.point_count, _count_records(data, header))
            records = reader.read_points(header.point_count).array
        points = laspy.ScaleAwarePointRecord(records, header.point_format, header.scales, header.offsets)
        if not (np.isfinite([*header.scales, *header.offsets]).all() and header.scales.all()):
            raise ScanError("the header's scales must be finite and not zero, and its offsets finite")

        steps = dict(zip("xyz", header.scales, strict=True))
        steps |= {name: 0 for name in _ATTRIBUTES if name in set(header.point_format.standard_dimension_names)}
        for extra in header.point_format.extra_dimensions:
            if extra.num_elements == 1:
                steps[extra.name] = 0 if extra.scales is None else extra.scales[0]
        kept = np.asarray(points.withheld) == 0
        if not kept.any():
            raise ScanError("the file holds no points but withheld ones")
        return [Field(name, np.asarray(points[name])[kept], abs(float(step))) for name, step in steps.items()]


def _check_header(data: bytes) -> None:
    if not data.startswith(b"LASF"):
        raise ScanError("not a LAS file: it does not start with LASF")
    offset, records = _LAYOUT.unpack_from(data) if len(data) >= _SHORTEST_HEADER else (_SHORTEST_HEADER, 0)
    if len(data) < max(offset, records * _RECORD_HEADER):
        raise ScanError("truncated: the file ends inside its header")


def _count_records(data: bytes, header: Any) -> int:
    """How many points lie before the file's end, or before the waveforms or extended records that follow them."""
    start = header.offset_to_point_data
    ends = (len(data), header.start_of_waveform_data_packet_record, header.start_of_first_evlr)
    return int((min(end for end in ends if end >= start) - start) // header.point_format.size)


def _decompress(data: bytes, reader: Any) -> np.ndarray:
    """lazrs allocates whatever sizes it finds, and ends the process if that fails, so they are checked first."""
    lazrs = require("lazrs", "LAZ")
    header = reader.header
    claimed, size = header.point_count, header.point_format.size
    check_count(claimed, claimed)
    settings = header.vlrs.get("LasZipVlr")[0].record_data
    # The chunks' size may vary, but the items that make up a point must be those of its format.
    expected = lazrs.LazVlr.new_for_compression(header.point_format.id, header.point_format.num_extra_bytes)
    items = [[item[:2] for item in struct.iter_unpack("<3H", s[34:])] for s in (settings, expected.record_data())]
    if items[0] != items[1] or (settings[0] == _LAYERED) != (header.point_format.id in _LAYERS):
        raise ScanError("the compressed points do not have the header's point format")
    table = None if settings[0] == _UNCHUNKED else _check_chunks(data, header, lazrs.LazVlr(settings))

    batches = [batch.array for batch in reader.chunk_iterator(_BATCH_BYTES // size)]
    # The decoder has used up the last chunk only if the header's count is right.
    if table is not None and settings[0] != _LAYERED and reader.point_source.read_raw_bytes(8) != table:
        raise ScanError(f"the compressed points are damaged, or are not the {claimed:,} that the header promises")
    return np.concatenate(batches)


def _check_chunks(data: bytes, header: Any, settings: Any) -> bytes:
    """Holds the chunks to the file's length and the header's count. Returns the first bytes of their table."""
    start, size = header.offset_to_point_data, header.point_format.size
    table = int.from_bytes(data[start : start + 8], "little", signed=True)
    if table == -1:  # A writer that cannot seek puts the offset last.
        table = int.from_bytes(data[-8:], "little")
    if not start + 8 <= table <= len(data) - 8 or struct.unpack_from("<4xI", data, table)[0] > len(data) // size:
        raise ScanError("truncated: the table of compressed chunks is missing or damaged")
    file = io.BytesIO(data)
    file.seek(start)
    chunks = require("lazrs", "LAZ").read_chunk_table(file, settings)

    at, present = start + 8, 0
    for count, length in chunks:
        if header.point_format.id in _LAYERS and length:
            layers = _LAYERS[header.point_format.id] + header.point_format.num_extra_bytes
            stated, *lengths = struct.unpack_from(f"<{1 + layers}I", data, at + size)
            if size + 4 * (1 + layers) + sum(lengths) != length or (stated != count and at + length != table):
                raise ScanError("a compressed chunk is damaged")
            count = stated
        at, present = at + length, present + count
    if at > table:
        raise ScanError("truncated: the compressed chunks are longer than the file")
    if header.point_count > present or header.point_format.id in _LAYERS:  # Otherwise the last may be part full.
        check_count(header.point_count, present)
    return data[table : table + 8]
