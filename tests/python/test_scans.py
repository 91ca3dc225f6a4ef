import io
import struct
import sys

import numpy as np
import pytest
import torch

from tapconv import read_points
from tapconv.scans import ScanError

POINTS = np.array([[1.5, -2.25, 3, 7], [np.nan, np.nan, np.nan, 0], [-4, 5.5, -6, 9], [0, 1, 2, 200]], np.float32)
BILLIONS = 4_000_000_000
FACES = "element face 1\nproperty list uchar int vertex_indices\n"
VERTICES = "element vertex 2\nproperty float x\nproperty float y\nproperty float z\n"


def ply(encoding, points=POINTS, count=None, faces=()):
    pytest.importorskip("trimesh")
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
    pytest.importorskip("pypcd4")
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
    planes = b"".join(array.tobytes() for array in arrays)
    literals = b"".join(bytes([len(planes[i : i + 32]) - 1]) + planes[i : i + 32] for i in range(0, len(planes), 32))
    return header + struct.pack("<II", len(literals), len(planes)) + literals


def las(positions, point_format=0, **attributes):
    laspy = pytest.importorskip("laspy")
    header = laspy.LasHeader(point_format=point_format)
    header.scales, header.offsets = [0.001] * 3, np.floor(positions.min(axis=0))
    cloud = laspy.LasData(header)
    cloud.x, cloud.y, cloud.z = positions.T.astype(np.float64)
    for name, values in attributes.items():
        cloud[name] = values
    file = io.BytesIO()
    cloud.write(file)
    return file.getvalue()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def text(rows):
    return "".join(" ".join(map(str, row)) + "\n" for row in rows).encode()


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


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, data, **options):
        (tmp_path / name).write_bytes(data)
        points = read_points(tmp_path / name, **options)
        assert points.dtype == torch.float32
        assert points.is_contiguous()
        return points.numpy()

    return write_and_read


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("spell", [str.lower, str.upper])
@pytest.mark.parametrize("rows", [1, 4])
def test_formats_give_positions_then_attributes(read, name, spell, rows):
    np.testing.assert_array_equal(read(spell(name), FILES[name](points=POINTS[:rows])), POINTS[:rows])


@pytest.mark.parametrize("name", ["ascii.ply", "ascii.pcd"])
@pytest.mark.parametrize(
    "retype",
    [
        pytest.param(lambda data: data.replace(b"\n", b"\r\n"), id="crlf"),
        pytest.param(lambda data: data.replace(b"\n", b" \n\n"), id="blank-lines"),
        pytest.param(lambda data: data.replace(b" ", b" \t"), id="tabs"),
        pytest.param(lambda data: b"\xef\xbb\xbf" + data, id="byte-order-mark"),
        pytest.param(bytes.rstrip, id="no-final-newline"),
    ],
)
def test_text_files_may_be_typed_loosely(read, name, retype):
    np.testing.assert_array_equal(read(name, retype(FILES[name]())), POINTS)


@pytest.mark.parametrize("name", HEADED)
def test_content_outranks_the_name(read, name):
    np.testing.assert_array_equal(read("download.bin", FILES[name]()), POINTS)


@pytest.mark.parametrize("name", [*FILES, "survey.las"])
def test_a_file_cut_anywhere_is_refused(read, name):
    data = las(POINTS[2:, :3]) if name == "survey.las" else FILES[name]()
    for length in range(8, len(data) - len(b" 200.0\n")):
        if name == "kitti.bin" and length % 16 == 0:
            continue  # Without a header, this is simply a shorter scan.
        with pytest.raises(ScanError, match="truncated"):
            read(name, data[:length])


@pytest.mark.parametrize("name", HEADED)
def test_a_header_cannot_claim_billions_of_points(read, name):
    with pytest.raises(ScanError, match=r"promises 4,000,000,000 points, but the file holds 4$"):
        read(name, FILES[name](count=BILLIONS))


def test_a_numpy_header_cannot_claim_billions_of_points(read):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (BILLIONS, 4)})
    with pytest.raises(ScanError, match=r"promises 4,000,000,000 points, but the file holds 4$"):
        read("huge.npy", file.getvalue() + POINTS.tobytes())


@pytest.mark.parametrize(("offset", "message"), [(107, "promises 4,000,000,000 points"), (100, "inside its header")])
def test_a_las_header_cannot_claim_billions_of_points_or_records(read, offset, message):
    data = bytearray(las(POINTS[2:, :3]))
    struct.pack_into("<I", data, offset, BILLIONS)
    with pytest.raises(ScanError, match=message):
        read("huge.las", data)


@pytest.mark.parametrize("name", [*HEADED, "float64.npy"])
def test_a_file_without_points_is_refused(read, name):
    with pytest.raises(ScanError, match="holds no points"):
        read(name, FILES[name](points=POINTS[:0]))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("empty.ply", b"", "empty.ply: the file is empty"),
        ("cloud.e57", b"ASTM-E57", "cloud.e57: unknown format: expected .bin"),
        ("page.bin", b"<html>not found." * 8, "do not look like x, y, z and intensity"),
        ("page.npy", b"<html>not found.", "not a valid NumPy file"),
        ("flat.npy", npy(np.zeros(12)), r"shape \[N, 3 or more\], but found float64 \[12\]"),
        ("pickle.npy", npy(np.full((2, 3), None)), "but found object"),
        ("sideways.npy", npy(np.zeros((3, 100))), "looks transposed"),
        ("plane.npy", npy(np.zeros(2, [("x", "f4"), ("y", "f4")])), "no z field, only x, y"),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value and " " not in value else "",
)
def test_unreadable_files_name_the_cause(read, name, data, message):
    with pytest.raises(ScanError, match=message):
        read(name, data)


@pytest.mark.parametrize("name", ["ascii.ply", "ascii.pcd"])
@pytest.mark.parametrize(("value", "message"), [(b"5,5", "point 3 is not all numbers"), (b"", "point 3 has 3 values")])
def test_a_bad_line_is_named(read, name, value, message):
    with pytest.raises(ScanError, match=message):
        read(name, FILES[name]().replace(b"5.5", value))


@pytest.mark.parametrize(
    ("name", "module"), [("ascii.ply", "trimesh.exchange.ply"), ("ascii.pcd", "pypcd4"), ("a.las", "laspy")]
)
def test_a_missing_library_names_the_extra(read, monkeypatch, name, module):
    data = FILES[name]() if name in FILES else b"anything"
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"tapconv\[scans\]"):
        read(name, data)


def test_nuscenes_files_have_five_columns_and_a_renamed_one_is_noticed(read):
    points = np.random.default_rng(0).uniform([-50, -50, -2, 0, 0], [50, 50, 2, 255, 31], (400, 5)).astype(np.float32)
    np.testing.assert_array_equal(read("sweep.PCD.BIN", points.tobytes()), points)
    with pytest.raises(ScanError, match="give their number of columns"):
        read("sweep.bin", points.tobytes())
    np.testing.assert_array_equal(read("sweep.bin", points.tobytes(), columns=5), points)


def test_numpy_records_are_read_by_name(read):
    records = np.array([(9, 3, 2, 1, "a")], [("ring", "u1"), ("z", "f8"), ("y", "f4"), ("x", "i4"), ("tag", "U1")])
    np.testing.assert_array_equal(read("records.npy", npy(records)), [[1, 2, 3, 9]])


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
def test_a_mesh_of_mixed_polygons_gives_its_vertices(read, encoding):
    np.testing.assert_array_equal(read("mesh.ply", ply(encoding, faces=[(0, 2, 3), (0, 1, 2, 3)])), POINTS)


def test_ply_vertices_need_not_come_first(read):
    data = ply("ascii").replace(b"element vertex", b"element camera 1\nproperty float focal\nelement vertex")
    np.testing.assert_array_equal(read("camera.ply", data.replace(b"end_header\n", b"end_header\n35\n")), POINTS)


@pytest.mark.parametrize(
    ("encoding", "declared"), [("ascii", "u4"), ("binary", "f4"), ("binary", "u4"), ("binary_compressed", "f4")]
)
def test_pcd_colours_are_unpacked_arrays_spread_and_padding_dropped(read, encoding, declared):
    x, y, z = POINTS[2:, :3].T
    colours = np.array([0xFF801020, 0x00010203], np.uint32).view(declared)  # As a float, the first is a NaN.
    pairs = np.array([[1, 2], [3, 4]], np.int16)
    fields = {"x": x, "y": y, "z": z, "_": np.zeros((2, 4), np.uint8), "rgb": colours, "pair": pairs}
    expected = [[-4, 5.5, -6, 128, 16, 32, 1, 2], [0, 1, 2, 1, 2, 3, 3, 4]]
    np.testing.assert_array_equal(read("colour.pcd", pcd_of(encoding, fields)), expected)


def test_an_old_pcd_header_takes_defaults(read):
    pytest.importorskip("pypcd4")
    data = b"VERSION .5\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nWIDTH 1\nHEIGHT 2\nDATA ascii\n1 2 3\n4 5 6\n"
    np.testing.assert_array_equal(read("old.pcd", data), [[1, 2, 3], [4, 5, 6]])


@pytest.mark.parametrize("point_format", [2, 7])
def test_las_attributes_follow_the_scaled_positions(read, point_format):
    data = las(POINTS[2:, :3], point_format, intensity=[10, 20], classification=[2, 6], blue=[300, 400])
    expected = [[-4, 5.5, -6, 10, 0, 0, 2, 0, 0, 300], [0, 1, 2, 20, 0, 0, 6, 0, 0, 400]]
    np.testing.assert_array_equal(read("tile.LAS", data), expected)


def test_survey_coordinates_keep_their_millimetres_given_an_origin(read):
    local = np.array([[0, 0, 0], [10.001, 20.102, 3.003]])
    origin = (500_000, 5_400_000, 200)
    data = las(local + origin)
    with pytest.warns(UserWarning, match="float32 moves points by up to 0.1 "):
        np.testing.assert_allclose(read("tile.las", data)[:, :3], local + origin, rtol=1e-7)
    np.testing.assert_allclose(read("tile.las", data, origin="corner")[:, :3], local, atol=1e-5)
    np.testing.assert_allclose(read("tile.las", data, origin=origin)[:, :3], local, atol=1e-5)


@pytest.mark.parametrize(
    ("library", "header"),
    [
        ("pypcd4", "VERSION 0.7\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nPOINTS 2\nDATA ascii\n"),
        ("trimesh", f"ply\nformat ascii 1.0\n{VERTICES}end_header\n"),
        ("trimesh", f"ply\nformat ascii 1.0\n{FACES}{VERTICES}end_header\n3 0 1 1\n"),
    ],
    ids=["pcd", "ply", "faces first"],
)
def test_text_keeps_its_digits_until_the_origin_is_subtracted(tmp_path, library, header):
    pytest.importorskip(library)
    (tmp_path / "scan").write_text(header + "\n1 5000000.125 3\n \r\n1 5000000.375 4\n")
    assert read_points(tmp_path / "scan", origin="corner").tolist() == [[0, 0, 0], [0, 0.25, 1]]


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_numpy_fields_may_have_any_name(tmp_path):
    np.save(tmp_path / "scan.npy", np.array([(1, 2, 3, 4)], [(name, "f4") for name in ("x", "y", "z", "强度")]))
    assert read_points(tmp_path / "scan.npy").tolist() == [[1, 2, 3, 4]]
