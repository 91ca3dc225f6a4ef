import json

import pytest

from benchmarks import libraries, report, startup
from benchmarks.__main__ import main

WORKLOADS = """
from types import SimpleNamespace

import numpy as np

SUBMANIFOLD = {"room-16": SimpleNamespace(geometry="room", batch=2, c_in=16, c_out=24, kernel=(3, 3, 3))}


def coordinates(geometry, batch):
    occupied = np.random.default_rng(0).random((batch, 6, 7, 8)) < 0.5
    return np.ascontiguousarray(np.argwhere(occupied), dtype=np.int32), (6, 7, 8)
"""


class Broken(libraries.PlainTorch):
    def from_coordinates(self):
        raise RuntimeError("no kernel image")


class Absent(libraries.PlainTorch):
    module = "a_library_that_is_not_installed"


@pytest.fixture
def run_benchmark(tmp_path, monkeypatch):
    monkeypatch.setattr(startup, "NEW_SHAPES", [(100, 5, 24)])
    (tmp_path / "workloads.py").write_text(WORKLOADS)

    def run(*options):
        status = main([str(tmp_path), "--output", str(tmp_path), "--cases", "room-16", *options])
        return status, json.loads((tmp_path / "results.json").read_text())

    return run


def test_a_run_checks_times_and_saves_each_library(run_benchmark, tmp_path):
    pytest.importorskip("matplotlib")
    status, results = run_benchmark("--peers", "pytorch", "--passes", "all", "--dtype", "fp32")
    ours, theirs = results["cases"]["room-16"]["measured"].values()
    assert status == 0
    assert ours["correct"]
    assert theirs["correct"]
    assert list(ours["errors"]) == ["output", "input_grad", "weight_grad", "bias_grad"]
    speedup = results["speedups"]["measured"]["step"]["geometric mean"]
    assert speedup == pytest.approx(theirs["step_ms"] / ours["step_ms"])
    assert f"{speedup:.2f}x" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "speedups.png").read_bytes().startswith(b"\x89PNG")


def test_failing_peers_are_reported_and_the_run_goes_on(run_benchmark, monkeypatch):
    monkeypatch.setitem(libraries.PEERS, "broken", Broken)
    monkeypatch.setitem(libraries.PEERS, "absent", Absent)
    status, results = run_benchmark("--peers", "broken", "absent", "pytorch")
    assert status == 0
    assert [note.split()[0] for note in results["notes"] if "error of" not in note] == ["absent", "broken"]
    assert results["speedups"]["measured"]["forward"]["room-16"] > 0


def test_a_wrong_result_fails_the_run(run_benchmark, monkeypatch):
    monkeypatch.setattr(libraries.Tapconv, "from_coordinates", lambda self: self.with_map()().roll(1, 0))
    status, results = run_benchmark("--peers", "none")
    assert status == 1
    assert "WRONG" in report.markdown(results)


def test_speedups_take_the_faster_peer_of_each_case_and_keep_recorded_times_apart():
    def case(flexgemm, spconv):
        measured = {"tapconv": {"step_ms": 1}, "flexgemm": {"step_ms": flexgemm}, "spconv": {"step_ms": spconv}}
        return {"measured": measured, "recorded": {"flexgemm": {"step_ms": 0.5}}}

    results = {"cases": {"a": case(2, 3), "b": case(9, 8)}}
    assert report.comparison(results, "measured") == {"step": {"a": 2, "b": 8, "geometric mean": pytest.approx(4)}}
    assert report.comparison(results, "recorded")["step"]["geometric mean"] == pytest.approx(0.5)
