import subprocess
import sys

import numpy as np
import pytest
import torch

import tapconv
from tapconv import _core
from tapconv._backends import native
from tapconv._testing import measure
from tapconv.cli import main
from tapconv.cli.voxel_size import choose_voxel_size


def sphere(radius, count=3000):
    directions = np.random.default_rng(0).normal(size=(count, 3))
    return (radius * directions / np.linalg.norm(directions, axis=1, keepdims=True)).astype(np.float32)


@pytest.fixture
def save(tmp_path):
    def save_points(points):
        np.save(tmp_path / "scan.npy", points)
        return str(tmp_path / "scan.npy")

    return save_points


def test_info_names_the_instruction_set_and_architectures():
    command = [sys.executable, "-m", "tapconv.cli", "info"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for fact in (tapconv.__version__, native.kernel_names(torch.device("cpu"))[0], *_core.cuda_architectures()):
        assert fact in output


def test_run_without_a_file_uses_a_generated_sweep(capsys):
    assert main(["run", "--voxel-size", "0.5"]) == 0
    output = capsys.readouterr().out
    assert "generated LiDAR sweep" in output
    assert [output.count(f"| {kind} ") for kind in ("submanifold", "strided", "inverse")] == [5, 2, 2]
    assert "passed" in output


@pytest.mark.parametrize("dtype", measure.PRECISIONS)
def test_run_takes_invalid_points_and_attributes_in_its_stride(capsys, save, dtype):
    points = np.concatenate([sphere(1), np.full((3000, 1), 1e9)], axis=1)
    points[:5, 0], points[7, 3] = np.nan, np.inf
    assert main(["run", save(points), "--dtype", dtype]) == 0
    assert "3,000 points of 4 values, 5 without a position" in capsys.readouterr().out


def test_run_finds_the_columns_of_a_bin_file_and_refuses_wrong_ones(capsys, tmp_path):
    colours = np.random.default_rng(0).integers(0, 256, (3000, 3))
    np.hstack([sphere(1) + 2, colours]).astype(np.float32).tofile(path := str(tmp_path / "room.bin"))
    assert main(["run", path]) == 0
    assert "3,000 points of 6 values" in capsys.readouterr().out
    assert main(["run", path, "--columns", "4"]) == 1
    output = capsys.readouterr()
    assert "every 6 columns" in output.err
    assert "passed" not in output.out


@pytest.mark.parametrize("strays", [0, 1])
def test_run_keeps_survey_points_apart(capsys, save, strays):
    lattice = np.indices((30, 30, 1)).reshape(3, -1).T / 10 + [500_000, 5_400_000, 0]
    points = np.vstack([lattice, np.zeros((strays, 3))])
    times = 1.7e9 + np.arange(len(points)) / 1000
    assert main(["run", save(np.column_stack([points, times])), "--voxel-size", "0.07"]) == 0
    assert f": {900 + strays} sites" in capsys.readouterr().out


def test_run_accepts_a_single_point(capsys, save):
    assert main(["run", save(np.ones((1, 3)))]) == 0
    assert "grid 1 x 1 x 1" in capsys.readouterr().out


@pytest.mark.parametrize("radius", [0.01, 1, 100])
def test_the_voxel_size_follows_the_scale_and_ignores_strays(radius):
    points = sphere(radius)
    points[0] *= 1000
    assert choose_voxel_size(torch.from_numpy(points)) == pytest.approx(0.05 * radius)


@pytest.mark.parametrize(
    ("points", "options", "message"),
    [
        (np.zeros((0, 3)), [], "holds no points"),
        (np.full((2, 3), np.nan), [], "no point has a finite position"),
        (np.random.default_rng(0).integers(0, 2**32, (99, 3), np.uint32).view("f4"), [], "the file is damaged"),
        (sphere(1), ["--device", "tpu"], "must be cpu, mps, cuda or cuda:N"),
        (sphere(1), ["--device", "cuda:99"], "cannot use cuda:99"),
        (sphere(1), ["--voxel-size", "1e-12"], "voxel"),
    ],
)
def test_errors_are_one_line(capsys, save, points, options, message):
    assert main(["run", save(points), *options]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("tapconv: ")
    assert message in line


def test_mps_is_refused_without_an_apple_gpu(capsys, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert main(["run", "--device", "mps"]) == 1
    assert capsys.readouterr().err == "tapconv: cannot use mps: PyTorch sees no Apple GPU\n"


def test_a_missing_file_is_named(capsys, tmp_path):
    assert main(["run", str(tmp_path / "absent.bin")]) == 1
    assert capsys.readouterr().err == f"tapconv: {tmp_path / 'absent.bin'}: No such file or directory\n"


@pytest.mark.parametrize("size", ["0", "-1", "nan", "0,05"])
def test_a_bad_voxel_size_is_refused(capsys, size):
    with pytest.raises(SystemExit, match="2"):
        main(["run", "--voxel-size", size])
    assert "expected a positive number" in capsys.readouterr().err


def test_one_wrong_element_fails_the_check(capsys, save, monkeypatch):
    reference_results = measure.reference_results

    def disagree(*arguments):
        results = reference_results(*arguments)
        results[0][-1, -1] += 1
        return results

    monkeypatch.setattr(measure, "reference_results", disagree)
    assert main(["run", save(sphere(1))]) == 1
    assert "check failed: output differs" in capsys.readouterr().err
