"""Plain arrays of points: headerless `.bin` files and NumPy's `.npy`."""

import io
import math

import numpy as np

from tapconv.scans.records import Fields, ScanError, check_count, decoding

KITTI_COLUMNS = 4  # x y z reflectance
NUSCENES_COLUMNS = 5  # x y z intensity ring


def read_bin(data: bytes, columns: int | None, nuscenes: bool) -> Fields:
    if columns is not None and columns < 3:
        raise ValueError(f"columns must be 3 or more, not {columns}")
    width = columns or (NUSCENES_COLUMNS if nuscenes else KITTI_COLUMNS)
    advice = f"if its points are not {width} float32 values each, give their number of columns"
    if len(data) % (4 * width):
        raise ScanError(f"truncated: {len(data):,} bytes are not a whole number of points; {advice}")
    table = np.frombuffer(data, "<f4").reshape(-1, width)

    # With no header to go by, only the values can reveal a wrong guess: other types turn into astronomical floats,
    # and another width rotates coordinates into the intensity column, which no sensor makes negative.
    with np.errstate(invalid="ignore"):
        implausible = (np.isfinite(table[:, :3]) & (np.abs(table[:, :3]) > 1e12)).any(axis=1)
        if columns is None and np.mean(implausible | (table[:, 3] < 0)) > 0.1:
            raise ScanError(f"the values do not look like x, y, z and intensity; {advice}")
    return _fields_of(table)


def read_npy(data: bytes) -> Fields:
    with decoding("NumPy"):
        file = io.BytesIO(data)
        major, _ = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        try:
            shape, _, dtype = read_header(file)
        except ValueError as error:
            if str(error).startswith("EOF"):
                raise ScanError("truncated: the file ends inside its header") from error
            raise
        if not (len(shape) == 1 if dtype.names else len(shape) == 2 and shape[1] >= 3 and dtype.kind in "fiu"):
            raise ScanError(f"expected numbers of shape [N, 3 or more], but found {dtype} {list(shape)}")
        check_count(shape[0], (len(data) - file.tell()) // (math.prod(shape[1:]) * dtype.itemsize))
        array = np.load(io.BytesIO(data), allow_pickle=False)

    if array.dtype.names:
        return {name: array[name] for name in array.dtype.names if array.dtype[name].kind in "fiub"}
    if 3 <= len(array) <= 8 and array.shape[1] > 64:
        raise ScanError(f"the shape {list(shape)} looks transposed: each point must be a row")
    return _fields_of(array)


def _fields_of(table: np.ndarray) -> Fields:
    return dict(zip([*"xyz", *map(str, range(3, table.shape[1]))], table.T, strict=True))
