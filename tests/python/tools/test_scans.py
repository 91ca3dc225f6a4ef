import io
import struct
import sys

import numpy as np
import pytest

from scan_files import (
    BILLIONS,
    FACES,
    FILES,
    HEADED,
    POINTS,
    VERTICES,
    las,
    npy,
    npz,
    pcd_of,
    ply,
    ply_with_lists,
    text,
)
from tapconv import read_points
from tapconv.scans import ScanError

PLY_ENCODINGS = ["ascii", "binary_little_endian", "binary_big_endian"]
PCD_ENCODINGS = ["ascii", "binary", "binary_compressed"]
CLOUD = np.random.default_rng(0).integers(-9000, 9000, (50, 4)) / 8
UTM = np.array([[500_000 + i / 10, 5_400_000 + j / 10, 200] for i in range(10) for j in range(10)])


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
        pytest.param(lambda data: data.replace(b"\n", b"\r"), id="cr"),
        pytest.param(lambda data: data.decode().encode("utf-16"), id="utf-16"),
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


@pytest.mark.parametrize(("name", "module"), [("compressed.pcd", "lzf"), ("a.las", "laspy")])
def test_a_missing_library_names_the_extra(read, monkeypatch, name, module):
    data = FILES[name]() if name in FILES else b"anything"
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"tapconv\[scans\]"):
        read(name, data)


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


@pytest.mark.parametrize(
    ("word", "colour"),
    [
        ("4294934528", [255, 128, 0]),
        ("16744448", [255, 128, 0]),
        ("1.674444800e+07", [255, 128, 0]),
        ("-32768", [255, 128, 0]),
        ("2.34639693e-38", [255, 128, 0]),
        ("4.2108e+06", [128, 128, 224]),  # The float's bytes are 4a 80 80 e0.
        ("nan", [np.nan] * 3),
    ],
)
def test_an_ascii_pcd_colour_that_is_declared_a_float(read, word, colour):
    data = f"FIELDS x y z rgb\nSIZE 4 4 4 4\nTYPE F F F F\nPOINTS 2\nDATA ascii\n1 2 3 {word}\n4 5 6 0\n"
    np.testing.assert_array_equal(read("colour.pcd", data.encode()), [[1, 2, 3, *colour], [4, 5, 6, 0, 0, 0]])


def test_an_old_pcd_header_takes_defaults(read):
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
    np.testing.assert_allclose(read("tile.las", data, np.float64)[:, :3], local + origin, rtol=1e-15)
    np.testing.assert_allclose(read("tile.las", data, origin="corner")[:, :3], local, atol=1e-5)
    np.testing.assert_allclose(read("tile.las", data, origin=origin)[:, :3], local, atol=1e-5)


@pytest.mark.parametrize(
    "header",
    [
        "VERSION 0.7\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nPOINTS 2\nDATA ascii\n",
        f"ply\nformat ascii 1.0\n{VERTICES}end_header\n",
        f"ply\nformat ascii 1.0\n{FACES}{VERTICES}end_header\n3 0 1 1\n",
    ],
    ids=["pcd", "ply", "faces first"],
)
def test_text_keeps_its_digits_until_the_origin_is_subtracted(tmp_path, header):
    (tmp_path / "scan").write_text(header + "\n1 5000000.125 3\n \r\n1 5000000.375 4\n")
    assert read_points(tmp_path / "scan", origin="corner").tolist() == [[0, 0, 0], [0, 0.25, 1]]


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_numpy_fields_may_have_any_name(tmp_path):
    np.save(tmp_path / "scan.npy", np.array([(1, 2, 3, 4)], [(name, "f4") for name in ("x", "y", "z", "强度")]))
    assert read_points(tmp_path / "scan.npy").tolist() == [[1, 2, 3, 4]]


@pytest.mark.parametrize("encoding", PLY_ENCODINGS)
@pytest.mark.parametrize("lengths", [(3, 2, 4, 3), (0, 5, 1, 0), (9, 1, 1, 1), (2, 2, 2, 2)])
@pytest.mark.parametrize("after", ["", "element face 0\n"])
def test_ply_vertices_may_have_lists(read, encoding, lengths, after):
    np.testing.assert_array_equal(read("lists.ply", ply_with_lists(encoding, lengths, after)), POINTS)


@pytest.mark.parametrize("name", HEADED)
def test_points_beyond_the_headers_count_are_not_dropped(read, name):
    with pytest.raises(ScanError, match="20 points"):
        read(name, FILES[name](points=np.abs(CLOUD) % 256, count=20))


@pytest.mark.parametrize("encoding", PLY_ENCODINGS)
@pytest.mark.parametrize("count", [3, 5])
def test_faces_and_vertices_are_not_mistaken_for_each_other(read, encoding, count):
    with pytest.raises(ScanError, match="header"):
        read("mesh.ply", ply(encoding, count=count, faces=[(0, 1, 2)] * 3))


@pytest.mark.parametrize(("point_format", "compress"), [(0, False), (6, False), (0, True), (6, True)])
@pytest.mark.parametrize("count", [20, 60, BILLIONS])
def test_a_las_count_must_be_true(read, point_format, compress, count):
    data = bytearray(las(CLOUD[:, :3], point_format, compress))
    struct.pack_into("<I", data, 247 if point_format == 6 else 107, count)
    with pytest.raises(ScanError, match=f"{count:,}" if count != 60 else "60|truncated"):
        read("tile.las", data)


def test_appended_numpy_arrays_are_not_dropped(read):
    with pytest.raises(ScanError, match="bytes follow the 4 points"):
        read("twice.npy", npy(POINTS) * 2)


@pytest.mark.parametrize("encoding", ["binary", "binary_compressed"])
def test_doubles_declared_as_floats_are_refused(read, encoding):
    data = pcd_of(encoding, dict(zip("xyz", CLOUD.T, strict=False)))
    with pytest.raises(ScanError, match="header"):
        read("doubles.pcd", data.replace(b"SIZE 8 8 8", b"SIZE 4 4 4"))


@pytest.mark.parametrize(
    ("true", "stated", "message"), [(b"double", b"float", "types are wrong"), (b"_little", b"_big", "byte order")]
)
def test_a_ply_header_that_misstates_its_types_is_refused(read, true, stated, message):
    with pytest.raises(ScanError, match=message):
        read("wrong.ply", ply("binary_little_endian").replace(true, stated))


def test_pcl_pads_its_files_with_zeros(read):
    np.testing.assert_array_equal(read("padded.pcd", FILES["binary.pcd"]() + bytes(3900)), POINTS)


@pytest.mark.parametrize("encoding", PCD_ENCODINGS)
def test_pcd_headers_may_differ_in_case_and_use_any_name(read, encoding):
    data = pcd_of(encoding, dict(zip(["X", "Y", "Z", "Amplitude_[dB]"], POINTS.T, strict=True)))
    np.testing.assert_array_equal(read("loose.pcd", data.replace(b"F F F F", b"f f f f")), POINTS)


@pytest.mark.parametrize("name", ["ascii.ply", "ascii.pcd"])
@pytest.mark.parametrize("nan", [b"-nan(ind)", b"1.#QNAN", b"-1.#IND00", b"NaN"])
def test_every_spelling_of_nan_is_read(read, name, nan):
    np.testing.assert_array_equal(read(name, FILES[name]().replace(b"nan", nan)), POINTS)


def test_text_is_not_wrapped_to_its_declared_type(read):
    data = f"ply\nformat ascii 1.0\n{VERTICES}property uchar red\nend_header\n1 2 3 0.5\n4 5 6 300\n".encode()
    assert read("colour.ply", data)[:, 3].tolist() == [0.5, 300]


@pytest.mark.parametrize("encoding", PCD_ENCODINGS)
@pytest.mark.parametrize("attribute", [np.full(4, 1.7e9 + 0.001), np.full(4, 2**24 + 1, np.uint32), np.full(4, 1e300)])
def test_an_attribute_that_float32_cannot_hold_gives_float64(read, encoding, attribute):
    data = pcd_of(encoding, dict(zip("xyzt", [*POINTS.T[:3], attribute], strict=True)))
    np.testing.assert_array_equal(read("wide.pcd", data, np.float64), np.column_stack([POINTS[:, :3], attribute]))


@pytest.mark.parametrize("origin", [None, "corner"])
@pytest.mark.parametrize(
    ("name", "write"),
    [("a.npy", npy), ("a.xyz", text), ("a.pcd", lambda a: pcd_of("binary", dict(zip("xyz", a.T, strict=True))))],
)
def test_a_stray_at_zero_does_not_blur_a_survey(read, name, write, origin):
    points = np.vstack([UTM, [0, 0, 0]])
    np.testing.assert_array_equal(read(name, write(points), np.float64, origin=origin), points)


@pytest.mark.parametrize("style", ["%.3f", "%g", "%.7g", "%.9g", "%.6f", "%.12f", "%.18e"])
def test_float32_printed_in_any_style_stays_float32(read, style):
    points = np.random.default_rng(0).normal(0, 30, (2000, 3)).astype(np.float32)
    printed = np.char.mod(style, points.astype(np.float64))
    np.testing.assert_array_equal(read("scan.xyz", text(printed)), printed.astype(np.float64).astype(np.float32))


@pytest.mark.parametrize("number", ["100.000001", "0.123456789012", "500000.1", "16777217", "1e-60"])
def test_digits_that_float32_would_lose_give_float64(read, number):
    assert read("scan.xyz", f"1 2 {number}\n".encode(), np.float64).tolist() == [[1, 2, float(number)]]


@pytest.mark.parametrize("point_format", [0, 3, 7])
@pytest.mark.parametrize("compress", [False, True])
def test_las_and_laz_leave_withheld_points_out(read, point_format, compress):
    withheld = np.arange(50) % 3 == 0
    points = read("tile.laz", las(CLOUD[:, :3] + 0.001, point_format, compress, withheld=withheld))
    np.testing.assert_array_equal(points[:, :3], (CLOUD[~withheld, :3] + 0.001).astype(np.float32))


@pytest.mark.parametrize("point_format", [0, 6])
def test_laz_of_several_chunks(read, point_format):
    positions = np.tile(CLOUD[:, :3], (1100, 1))
    np.testing.assert_array_equal(read("tile.laz", las(positions, point_format, True))[:, :3], positions)


@pytest.mark.parametrize(
    "arrays",
    [
        {"arr_0": POINTS},
        {"intensity": POINTS[:, 3], "points": POINTS[:, :3], "pose": np.eye(3), "note": np.array({"a": 1})},
        dict(zip("izyx", POINTS.T[::-1], strict=True)),
    ],
)
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_archives(read, arrays, save):
    np.testing.assert_array_equal(read("scan.npz", npz(save, **arrays)), POINTS)


def test_an_npz_archive_must_say_which_array_holds_the_positions(read):
    with pytest.raises(ScanError, match=r"named points, or x, y and z, but found a \[4, 4\], b \[4, 4\]"):
        read("scan.npz", npz(a=POINTS, b=POINTS))


@pytest.mark.parametrize("cut", [2, 3, 4, 5])
@pytest.mark.parametrize("name", ["scan.xyz", "scan.csv", "scan.ply"])
def test_a_cut_inside_the_last_number_is_noticed_among_fixed_decimals(read, name, cut):
    data = text(np.char.mod("%.3f", CLOUD[:, :3]), "," if name == "scan.csv" else " ")
    if name == "scan.ply":
        data = f"ply\nformat ascii 1.0\n{VERTICES.replace('2', '50')}end_header\n".encode() + data
    np.testing.assert_array_equal(read(name, data[:-1]), CLOUD[:, :3])
    with pytest.raises(ScanError, match="truncated"):
        read(name, data[:-cut])
