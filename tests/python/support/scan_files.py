"""Writers of scan files, independent of the readers."""

import io
import struct

import numpy as np
import pytest

POINTS = np.array([[1.5, -2.25, 3, 7], [np.nan, np.nan, np.nan, 0], [-4, 5.5, -6, 9], [0, 1, 2, 200]], np.float32)
BILLIONS = 4_000_000_000
FACES = "element face 1\nproperty list uchar int vertex_indices\n"
VERTICES = "element vertex 2\nproperty float x\nproperty float y\nproperty float z\n"


def ply(encoding, points=POINTS, count=None, faces=()):
    header = (
        f"ply\nformat {encoding} 1.0\ncomment made by a test\nelement vertex {count or len(points)}\n"
        "property uchar intensity\nproperty float x\nproperty double y\nproperty float32 z\n"
        f"element face {len(faces)}\nproperty list uchar int vertex_indices\nend_header\n"
    ).encode()
    rows = [(int(intensity), x, y, z) for x, y, z, intensity in points]
    if encoding == "ascii":
        return header + text([*rows, *((len(face), *face) for face in faces)])
    order = "<" if encoding == "binary_little_endian" else ">"
    vertices = b"".join(struct.pack(f"{order}Bfdf", *row) for row in rows)
    return header + vertices + b"".join(struct.pack(f"{order}B{len(face)}i", len(face), *face) for face in faces)


def pcd(encoding, points=POINTS, count=None):
    return pcd_of(encoding, dict(zip(["x", "y", "z", "intensity"], points.T, strict=True)), count)


def pcd_of(encoding, fields, count=None):
    arrays = [array.reshape(len(array), array.size // max(len(array), 1) or 1) for array in fields.values()]
    count = count or len(arrays[0])
    header = (
        f"# .PCD v0.7\nVERSION 0.7\nFIELDS {' '.join(fields)}\nSIZE {' '.join(str(a.itemsize) for a in arrays)}\n"
        f"TYPE {' '.join(a.dtype.kind.upper() for a in arrays)}\nCOUNT {' '.join(str(a.shape[1]) for a in arrays)}\n"
        f"WIDTH {count}\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS {count}\nDATA {encoding}\n"
    ).encode()
    rows = list(zip(*arrays, strict=True))
    if encoding == "ascii":
        return header + text([value for part in row for value in part] for row in rows)
    if encoding == "binary":
        return header + b"".join(part.tobytes() for row in rows for part in row)
    pytest.importorskip("lzf")
    planes = b"".join(array.tobytes() for array in arrays)
    literals = b"".join(bytes([len(planes[i : i + 32]) - 1]) + planes[i : i + 32] for i in range(0, len(planes), 32))
    return header + struct.pack("<II", len(literals), len(planes)) + literals


def las(positions, point_format=0, compress=False, **attributes):
    laspy = pytest.importorskip("laspy")
    if compress:
        pytest.importorskip("lazrs")
    header = laspy.LasHeader(point_format=point_format)
    header.scales, header.offsets = [0.001] * 3, np.floor(positions.min(axis=0))
    cloud = laspy.LasData(header)
    cloud.x, cloud.y, cloud.z = positions.T.astype(np.float64)
    for name, values in attributes.items():
        cloud[name] = values
    file = io.BytesIO()
    cloud.write(file, do_compress=compress, laz_backend=laspy.LazBackend.Lazrs)
    return file.getvalue()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def npz(save=np.savez, **arrays):
    file = io.BytesIO()
    save(file, **arrays)
    return file.getvalue()


def ply_with_lists(encoding, lengths, after=""):
    """Vertices with a list between their y and z, as PoissonRecon writes, or of one length, as PCL does."""
    header = (
        f"ply\nformat {encoding} 1.0\nelement vertex {len(POINTS)}\nproperty float x\nproperty float y\n"
        f"property list uint float items\nproperty float z\nproperty float intensity\n{after}end_header\n"
    ).encode()
    rows = [(x, y, n, *range(n), z, i) for (x, y, z, i), n in zip(POINTS, lengths, strict=True)]
    if encoding == "ascii":
        return header + text(rows)
    order = "<" if encoding == "binary_little_endian" else ">"
    return header + b"".join(struct.pack(f"{order}ffI{row[2] + 2}f", *row) for row in rows)


def text(rows, delimiter=" "):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows).encode()


HEADED = {
    "ascii.ply": lambda **options: ply("ascii", **options),
    "little.ply": lambda **options: ply("binary_little_endian", **options),
    "big.ply": lambda **options: ply("binary_big_endian", **options),
    "ascii.pcd": lambda **options: pcd("ascii", **options),
    "binary.pcd": lambda **options: pcd("binary", **options),
    "compressed.pcd": lambda **options: pcd("binary_compressed", **options),
}
FILES = HEADED | {
    "kitti.bin": lambda points=POINTS: points.tobytes(),
    "float64.npy": lambda points=POINTS: npy(np.asfortranarray(points, ">f8")),
}
