"""Headerless `.bin` files are read rightly or refused."""

import contextlib

import numpy as np
import pytest

from tapconv.cli.sweep import generate_sweep
from tapconv.scans import ScanError

RANDOM = np.random.default_rng(0)
COUNT = 1680  # Its multiples are whole points of any common width.
STREET = generate_sweep().numpy()[::47, :3][:COUNT]
ROOM = RANDOM.uniform(0, [8, 6, 3], (COUNT, 3))
REFLECTANCE = RANDOM.integers(0, 100, (COUNT, 1)) / 100
RINGS = np.arange(COUNT)[:, None] % 32
COLOURS = RANDOM.integers(0, 256, (COUNT, 3))
NORMALS = STREET / np.linalg.norm(STREET, axis=1, keepdims=True)
LAYOUTS = {
    "kitti": [STREET, REFLECTANCE],
    "intensity": [ROOM, COLOURS[:, :1]],
    "decibels": [ROOM, -COLOURS[:, :1]],
    "nuscenes": [STREET, COLOURS[:, :1], RINGS],
    "scannet": [ROOM, COLOURS],
    "sunrgbd": [ROOM, COLOURS / 255],
    "waymo": [STREET, REFLECTANCE, REFLECTANCE[::-1], np.full((COUNT, 1), 1.5e15)],
    "labelled": [ROOM, COLOURS, RINGS],
    "painted": [STREET, REFLECTANCE, COLOURS, RINGS * 0],
    "normals": [ROOM, COLOURS, NORMALS],
}
ONES = np.ones((COUNT, 1))
DOUBTFUL = {
    "street": [STREET],
    "room": [ROOM],
    "pairs": [STREET, STREET + 0.01],
    "features": [ROOM, RANDOM.normal(size=(COUNT, 13))],
    "wide": [ROOM, RANDOM.random((COUNT, 65))],
    "wider": [STREET, RANDOM.normal(size=(COUNT, 93))],
    "cube": [RANDOM.random((COUNT, 3))],
    "even": [RANDOM.random((COUNT, 6))],
    "lattice": [np.indices((20, 21, 4)).reshape(3, -1).T],
    "two lasers": [np.where(RINGS % 2, STREET, STREET * [0.5, 0.5, 0] + [0, 0, 3.3])],
    "plane": [ROOM * [1, 1, 0]],
}
MULTIPLES = {
    "pcl": [ROOM - 3, ONES, NORMALS, 0 * ONES],
    "zero padding": [STREET, 0 * ONES, NORMALS, 0 * ONES],
    "colours": [ROOM, REFLECTANCE, COLOURS / 255, REFLECTANCE[::-1]],
    "pairs of four": [STREET, REFLECTANCE, STREET + 0.01, REFLECTANCE],
    "scaled": [STREET, ONES, STREET / 4, ONES],
    "ten": [STREET, REFLECTANCE, COLOURS[:, :1], NORMALS, REFLECTANCE, COLOURS[:, 1:2]],
    "twelve": [ROOM, ONES, ROOM[::-1], ONES, NORMALS, ONES],
}


@pytest.mark.parametrize("layout", MULTIPLES)
@pytest.mark.parametrize("count", [100, COUNT])
def test_a_wide_point_is_not_read_as_several(read, layout, count):
    points = np.hstack(MULTIPLES[layout]).astype(np.float32)[:count]
    with contextlib.suppress(ScanError):
        np.testing.assert_array_equal(read("scan.bin", points.tobytes()), points)
    np.testing.assert_array_equal(read("scan.bin", points.tobytes(), columns=points.shape[1]), points)


@pytest.mark.parametrize("layout", ["cube", "even", "street"])
def test_a_whole_file_of_another_width_is_not_called_truncated(read, layout):
    with pytest.raises(ScanError, match=r"bin: (?!truncated|the file is truncated).*columns=N"):
        read("scan.bin", DOUBTFUL[layout][0][:1001].astype(np.float32).tobytes())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["scan.bin", "scan.PCD.BIN"])
@pytest.mark.parametrize("stored", ["f4", "f8"])
def test_the_values_show_the_layout(read, layout, name, stored):
    points = np.hstack(LAYOUTS[layout]).astype(np.float32)
    np.testing.assert_array_equal(read(name, points.astype(stored).tobytes()), points)


@pytest.mark.parametrize("columns", [None, 6])
def test_float64_keeps_its_digits(read, columns):
    points = np.hstack([ROOM + 5e6, COLOURS])
    np.testing.assert_array_equal(read("scan.bin", points.tobytes(), np.float64, columns=columns), points)


@pytest.mark.parametrize("layout", LAYOUTS | DOUBTFUL)
@pytest.mark.parametrize("count", [8, 12, 20, 40, 100, 400, COUNT])
def test_no_guess_is_wrong_and_columns_settle_a_doubt(read, layout, count):
    points = np.hstack((LAYOUTS | DOUBTFUL)[layout]).astype(np.float32)[:count]
    for stored in ("f4", "f8"):
        data = points.astype(stored).tobytes()
        with contextlib.suppress(ScanError):
            np.testing.assert_array_equal(read("scan.bin", data), points)
        np.testing.assert_array_equal(read("scan.bin", data, columns=points.shape[1]), points)


@pytest.mark.parametrize(("layout", "name"), [("kitti", "a.bin"), ("nuscenes", "a.pcd.bin")])
@pytest.mark.parametrize("count", [1, 2, 3, 6, 15, 21, 60])
def test_the_smallest_crops_of_kitti_and_nuscenes_need_no_option(read, layout, name, count):
    points = np.hstack(LAYOUTS[layout]).astype(np.float32)[:count]
    np.testing.assert_array_equal(read(name, points.tobytes()), points)


@pytest.mark.parametrize(("name", "attributes"), [("a.bin", [COLOURS[:, :1]]), ("a.pcd.bin", [COLOURS[:, :1], RINGS])])
def test_lasers_that_fire_in_turn_do_not_widen_the_point(read, name, attributes):
    azimuths = np.linspace(0, 2 * np.pi, COUNT)
    sweep = np.column_stack([np.cos(azimuths), np.sin(azimuths), -0.1 * ONES]) * RANDOM.uniform(5, 20, (COUNT, 1))
    points = np.hstack([sweep + RINGS % 2 * np.array([0, 0, 3]), *attributes]).astype(np.float32)
    np.testing.assert_array_equal(read(name, points.tobytes()), points)


def test_a_doubt_names_the_way_out(read):
    with pytest.raises(ScanError, match="give their number of columns"):
        read("scan.bin", DOUBTFUL["even"][0].astype(np.float32).tobytes())


@pytest.mark.parametrize("layout", ["street", "kitti", "scannet"])
@pytest.mark.parametrize("stored", ["<f2", ">f4", "<i4", "<i2"])
def test_other_types_are_refused(read, layout, stored):
    with pytest.raises(ScanError):
        read("scan.bin", (np.hstack((LAYOUTS | DOUBTFUL)[layout]) * 10).astype(stored).tobytes())


def test_a_cut_inside_a_point_is_noticed_though_another_width_fits(read):
    with pytest.raises(ScanError, match="truncated"):
        read("scan.bin", np.hstack(LAYOUTS["scannet"]).astype(np.float32).tobytes()[:-16])
