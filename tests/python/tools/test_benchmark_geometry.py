"""The benchmark's generated geometry, and the derivation of its real scans."""

import itertools
import json

import numpy as np
import pytest

from benchmarks import geometry
from benchmarks.geometry import density, derive, surfaces
from benchmarks.geometry.voxels import Voxels

SAVED = json.loads(density.SAVED.read_bytes())


@pytest.mark.parametrize("name", ["lidar", "lidar_sweeps", "room", "object256"])
def test_generated_geometry_is_as_the_manual_says(name):
    voxels = geometry.load(name)
    found = density.measure(voxels)
    assert found["rows"][0] == len(voxels.positions)  # No site repeats.
    for figure, values in found.items():  # Another CPU's sines may move a point into the next voxel.
        assert values == pytest.approx(SAVED[name]["generated"][figure], rel=0.005)


@pytest.mark.parametrize("name", geometry.SCANS)
def test_generated_geometry_is_about_as_dense_as_the_real_scan(name):
    generated, real = SAVED[name]["generated"], SAVED[name]["real"]
    for figure in "rows", "taps":
        assert generated[figure][0] == pytest.approx(real[figure][0], rel=0.05)
        assert generated[figure] == pytest.approx(real[figure], rel=0.2)


def test_the_density_of_a_cube():
    found = density.measure(Voxels(np.argwhere(np.ones((4, 4, 4))), (4, 4, 4)))
    assert found == {"rows": [64, 8, 1, 1], "taps": [round(2.5**3, 2), 8, 1, 1]}


def test_samples_are_mirror_images():
    coords = geometry.coordinates(Voxels(np.array([[0, 1, 2]]), (5, 6, 7)), 4)
    assert coords.dtype == np.int32
    assert coords.tolist() == [[0, 0, 1, 2], [1, 0, 4, 2], [2, 0, 1, 4], [3, 0, 4, 4]]


def test_coordinates_lie_row_by_row_as_the_peers_require():
    assert geometry.coordinates(geometry.load("shell16"), 1).flags.c_contiguous


def touches(polygon, cell):
    """Whether anything is left of the polygon once each face of the cell has clipped it."""
    for axis, (sign, face) in itertools.product(range(3), [(1, 0), (-1, 1)]):
        clipped = []
        for start, end in itertools.pairwise(polygon + polygon[:1]):
            first, second = (sign * (point[axis] - cell[axis] - face) for point in (start, end))
            clipped += [start] if first >= 0 else []
            clipped += [start + (end - start) * first / (first - second)] if first * second < 0 else []
        polygon = clipped
    return bool(polygon)


def test_a_triangle_gives_the_voxels_that_it_touches():
    triangle = np.array([[0, 0.13, 0.21], [1, 0.37, 0.79], [0.41, 0.87, 0.33]])  # Its bounds are centred already.
    (voxels,) = surfaces.rasterize(triangle[None], [8])
    expected = [list(cell) for cell in np.ndindex(8, 8, 8) if touches(list(8 * triangle), cell)]
    assert len(expected) > 30
    assert voxels.positions.tolist() == expected


def test_fusion_finds_a_wall_at_the_mean_of_its_readings():
    intrinsics = np.array([[400, 0, 20], [0, 400, 20], [0, 0, 1]], dtype=np.float32)
    frames = [surfaces.Frame(np.full((40, 40), depth, np.float32), np.eye(4, dtype=np.float32)) for depth in (1, 1.006)]
    points = surfaces.fuse(frames, intrinsics)
    assert len(points) == pytest.approx(100, rel=0.2)  # The wall is 10 cm square.
    assert points[:, 2] == pytest.approx(1.003, abs=1e-4)


def test_deriving_writes_what_it_has_a_source_for_and_says_how_to_fetch_the_rest(tmp_path, capsys):
    (scan := tmp_path / "my clones/patchwork-plusplus/data/000000.bin").parent.mkdir(parents=True)
    np.array([[1, 2, 0.1, 9], [-53.99, 0.01, -4.9, 9], [1.01, 2, 0.1, 9], [0, 0, 3.1, 9]], np.float32).tofile(scan)
    assert derive.main([str(tmp_path / "my clones"), str(tmp_path)]) == 1
    voxels = geometry.load("lidar", tmp_path)
    assert (voxels.positions.tolist(), voxels.grid) == ([[25, 746, 733], [0, 720, 0]], (41, 1440, 1440))
    assert "KITTI" in (tmp_path / "lidar.txt").read_text()
    assert f"odedstein/meshes '{tmp_path}/my clones/meshes'" in capsys.readouterr().err
