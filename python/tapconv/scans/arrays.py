"""NumPy's `.npy` and `.npz` files."""

import io
import math
import zipfile
from typing import Literal

import numpy as np

from tapconv.scans.records import Field, ScanError, check_count, check_end, decoding, unnamed_fields

_POSITIONS = ("points", "xyz", "positions", "pos", "coords", "coord", "vertices")
_DEFLATE_BEST_RATIO = 1032


def read_npy(data: bytes) -> list[Field]:
    return _fields_of(_load(data))


def read_npz(data: bytes) -> list[Field]:
    arrays = {}
    with decoding("NumPy .npz"), zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        if (size := sum(member.file_size for member in members)) > _DEFLATE_BEST_RATIO * len(data):
            raise ScanError(f"the archive promises {size:,} bytes, which its {len(data):,} cannot hold")
        for member in members:
            array = _load(archive.read(member))
            if array.ndim in (1, 2) and (array.dtype.names or array.dtype.kind in "fiub"):
                arrays[member.filename.removesuffix(".npy")] = array

    tables = [name for name, array in arrays.items() if array.dtype.names or (array.ndim == 2 and array.shape[1] >= 3)]
    named = [name for name in tables if name.lower() in _POSITIONS]
    if axes := [array for name, array in arrays.items() if name in ("x", "X") and name not in tables]:
        fields, count = [], len(axes[0])
        check_count(count, count)
    elif len(named or tables) == 1:
        fields = _fields_of(arrays.pop((named or tables)[0]))
        count = len(fields[0].values)
    else:
        found = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items()) or "no NumPy tables"
        raise ScanError(f"expected one array [N, 3 or more] named points, or x, y and z, but found {found[:200]}")
    return fields + [Field(name, a) for name, a in arrays.items() if len(a) == count and not a.dtype.names]


def _load(data: bytes) -> np.ndarray:
    """A view of the file's array. Pickled objects are not loaded: an empty array stands for them."""
    with decoding("NumPy"):
        file = io.BytesIO(data)
        major, _ = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read_header(file)
        if dtype.hasobject:
            return np.empty(0, object)
        size = math.prod(shape) * dtype.itemsize
        if size > len(data) - file.tell() and shape:
            check_count(shape[0], (len(data) - file.tell()) // (size // shape[0]))
        check_end(data[file.tell() + size :], shape[0] if shape else 1)
        order: Literal["F", "C"] = "F" if fortran_order else "C"
        return np.frombuffer(data, dtype, math.prod(shape), file.tell()).reshape(shape, order=order)


def _fields_of(array: np.ndarray) -> list[Field]:
    dtype, shape = array.dtype, array.shape
    if not (len(shape) == 1 if dtype.names else len(shape) == 2 and shape[1] >= 3 and dtype.kind in "fiu"):
        raise ScanError(f"expected numbers of shape [N, 3 or more], but found {dtype} {list(shape)}")
    check_count(len(array), len(array))
    if dtype.names:
        fields = [Field(name, array[name]) for name in dtype.names if array[name].dtype.kind in "fiub"]
        if fields := [field for field in fields if field.values.ndim <= 2]:
            return fields
        raise ScanError("the records have no numeric fields")
    if 3 <= shape[0] <= 9 and shape[1] > 16:
        raise ScanError(f"the shape {list(shape)} looks transposed: each point must be a row")
    return unnamed_fields(array)
