"""`tapconv run` and the benchmark time the Metal kernels beside the fallback."""

import json

import numpy as np
import pytest
import torch

import tapconv
from benchmarks import geometry, workloads
from benchmarks.__main__ import main as benchmark
from benchmarks.geometry.voxels import Voxels
from benchmarks.suites import costs
from metal_support import DEVICE
from tapconv._backends.metal import conv
from tapconv._ops.conv import conv as operation
from tapconv._testing import measure
from tapconv.cli import main

pytestmark = pytest.mark.under("address")


@pytest.fixture
def timed(monkeypatch):
    """Which back ends ran a layer within each timing. A batch is one call."""
    timings, running = [], set()

    def spy(owner, name, label):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: running.add(label) or function(*arguments))

    def batch_ms(work, device, calls=1):
        running.clear()
        work()
        timings.append(frozenset(running))
        return 1e3

    spy(conv, "output", "metal")
    spy(operation, "_pytorch", "pytorch")
    monkeypatch.setattr(measure, "batch_ms", batch_ms)
    return timings


@pytest.mark.long
def test_run(timed, capsys, tmp_path):
    np.save(scan := tmp_path / "scan.npy", np.random.default_rng(0).normal(size=(30, 3)))
    assert main(["run", str(scan), "--device", DEVICE, "--voxel-size", "1"]) == 0
    metal, fallback = capsys.readouterr().out.split("Those times are of the Metal kernels.")
    assert metal.count("| submanifold ") == fallback.count("| submanifold ") == 5
    assert "passed" in fallback
    half = len(timed) // 2
    assert (set().union(*timed[:half]), set().union(*timed[half:])) == ({"metal"}, {"pytorch"})
    assert tapconv.conv_backend(DEVICE) == "native"


def test_run_says_what_fell_back(first_use, timed, capsys, tmp_path, monkeypatch):
    def refuse(source):
        raise SyntaxError("no such type")

    monkeypatch.setattr(torch.mps, "compile_shader", refuse)
    tapconv.set_conv_backend("auto")
    np.save(scan := tmp_path / "scan.npy", np.random.default_rng(0).normal(size=(30, 3)))
    with pytest.warns(UserWarning, match="falls back"):
        assert main(["run", str(scan), "--device", DEVICE, "--voxel-size", "1"]) == 0
    assert "Those times are of the Metal kernels, but of the fallback for maps, " in capsys.readouterr().out


@pytest.mark.long
def test_benchmark(timed, tmp_path, monkeypatch):
    monkeypatch.setattr(costs, "NEW_SHAPES", [(100, 5, 24)])
    monkeypatch.setattr(costs, "MATMUL_SIDES", {DEVICE: [64]})
    monkeypatch.setattr(costs, "GRID", (5, 5, 5))
    monkeypatch.setattr(workloads, "CPU_SUBMANIFOLD", {"room": workloads.Sparse("room", 1, 16, 24)})
    for name in geometry.SCANS:
        Voxels(np.argwhere(np.random.default_rng(0).random((6, 7, 8)) < 0.3), (8, 8, 8)).write(tmp_path / name)
    folders = "--voxels", str(tmp_path), "--output", str(tmp_path)
    assert benchmark([*folders, "--device", DEVICE, "--peers", "fallback", "--passes", "all"]) == 0
    measured = json.loads((tmp_path / "results.json").read_text())["cases"]["room"]["measured"]
    assert {name: figures["correct"] for name, figures in measured.items()} == {"tapconv": True, "fallback": True}
    assert set(filter(None, timed)) == {frozenset(["metal"]), frozenset(["pytorch"])}
