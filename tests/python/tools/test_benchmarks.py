import gc
import json
import re
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import geometry, peers, workloads
from benchmarks.__main__ import main
from benchmarks.geometry.voxels import Voxels
from benchmarks.peers import PEERS
from benchmarks.peers.base import Tapconv
from benchmarks.peers.pytorch import PlainTorch
from benchmarks.reports import runs, summary
from benchmarks.suites import cases, costs, networks, problems
from benchmarks.suites.deployed import deployed
from benchmarks.suites.measure import infer
from benchmarks.suites.model import Model
from benchmarks.workloads import Dense, Sparse
from problems import DEVICES, make_sites
from tapconv import functional

TABLES = {
    "SUBMANIFOLD": {"room-16": Sparse("room", 2, 16, 24)},
    "CPU_SUBMANIFOLD": {"room-16": Sparse("room", 2, 16, 24)},
    "STRIDED": {"down": Sparse("room", 2, 8, 16, (3, 3, 2), (2, 2, 2), (1, 1, 0))},
    "DENSE_SMALL": {"line": Dense((2, 40, 9), 8, 3, 2, 1, dtype="bf16")},
    "DENSE_LARGE": {"image": Dense((2, 8, 9, 6), 8, 3, 2, 1, groups=2, dtype="bf16")},
    "TILED": {"ragged": ([5, 7], [3], [4, 9])},
}


class Broken(PlainTorch):
    def tensor(self, features, sites):
        raise RuntimeError("no kernel image")


class Reversed(PlainTorch):
    """Creates its sites in another order, as spconv does."""

    def layer(self, *arguments):
        step = super().layer(*arguments)
        return lambda x, onto: (y := step(x, onto))._replace(features=y.features.flip(0), coords=y.coords.flip(0))


class Absent(PlainTorch):
    module = "a_library_that_is_not_installed"


@pytest.fixture
def run_benchmark(tmp_path, monkeypatch):
    monkeypatch.setattr(costs, "NEW_SHAPES", [(100, 5, 24)])
    monkeypatch.setattr(costs, "MATMUL_SIDES", {"cpu": [64], "cuda": [64]})
    for name, table in TABLES.items():
        monkeypatch.setattr(workloads, name, table)
    for name in geometry.SCANS:
        Voxels(np.argwhere(np.random.default_rng(0).random((6, 7, 8)) < 0.3), (41, 32, 32)).write(tmp_path / name)

    def run(*options, cases=("room-16",)):
        status = main(["--voxels", str(tmp_path), "--output", str(tmp_path), "--cases", *cases, *options])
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
    assert ours["backward_tflops"] * ours["backward_ms"] == pytest.approx(
        2 * ours["forward_tflops"] * ours["forward_ms"]
    )
    assert min(results["costs"]["small_layer_us"], results["costs"]["matmul_tflops"]) > 0
    speedup = results["speedups"]["submanifold"]["measured"]["step"]["geometric mean"]
    assert speedup == pytest.approx(theirs["step_ms"] / ours["step_ms"])
    assert f"{speedup:.2f}x" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "speedups.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_needs_no_files_and_says_what_it_ran_on(tmp_path, monkeypatch):
    monkeypatch.setattr(costs, "NEW_SHAPES", [(100, 5, 24)])
    monkeypatch.setattr(costs, "MATMUL_SIDES", {"cpu": [64]})
    monkeypatch.chdir(tmp_path)
    assert main(["--device", "cpu", "--cases", "lidar-16", "--peers", "none", "--commit", "abc1234"]) == 0
    (run,) = runs.load(tmp_path / "build/benchmark")
    expected = {"commit": "abc1234", "geometry": "generated geometry", "torch": torch.__version__, "device_type": "cpu"}
    assert run.setup.items() >= expected.items()
    assert run.row("lidar-16").figure("rows") == len(geometry.load("lidar").positions)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--voxels", "."], r"lidar\.npz must be a NumPy archive"),
        (["--recorded", "absent.json"], r"cannot read absent\.json"),
        (["--recorded", "list.json"], 'with a "device"'),
        (["--recorded", "times.json"], "in fp16 on a GPU"),
        (["--cases", "abacus"], "no case matches"),
    ],
)
def test_bad_options_are_refused_before_any_work(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("list.json").write_text("[]")
    Path("times.json").write_text('{"device": "GPU"}')
    with pytest.raises(SystemExit):
        main(["--device", "cpu", *options])
    assert re.search(message, capsys.readouterr().err)
    assert not Path("build").exists()


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU and a build with CUDA")
def test_recorded_times_are_compared_but_not_published(run_benchmark, tmp_path):
    (path := tmp_path / "times").write_text('{"device": "GPU", "submanifold": {"room-16": {"spconv": {"step_ms": 7}}}}')
    _, results = run_benchmark("--peers", "none", "--recorded", str(path))
    ours = results["cases"]["room-16"]["measured"]["tapconv"]["step_ms"]
    assert results["speedups"]["submanifold"]["recorded"]["step"]["room-16"] == pytest.approx(7 / ours)
    assert runs.load(tmp_path)[0].row("room-16").speedup("step_ms") is None


def test_the_default_peers_are_those_installed(monkeypatch):
    for name in "flexgemm", "spconv", "spconv_triton":
        monkeypatch.setitem(PEERS, name, Absent)
    assert peers.default_peers("cuda") == ["pytorch"]
    monkeypatch.setitem(PEERS, "spconv", PlainTorch)
    assert (peers.default_peers("cuda"), peers.default_peers("cpu")) == (["spconv"], ["pytorch"])


def test_only_one_file_uses_private_modules():
    private = re.compile(r"tapconv\.(_|backends)|from tapconv import .*\b(_|backends)|\.sites\._")
    sources = Path(workloads.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if private.search(path.read_text(encoding="utf-8"))] == ["internals.py"]


def test_several_suites_share_the_output_files(run_benchmark, tmp_path):
    options = "--suites", *cases.SUITES[1:4], "--peers", "pytorch", "--passes", "all"
    status, results = run_benchmark(*options, cases=["down", "depthwise-object256-64", "lidar-encoder"])
    assert status == 0
    strided, depthwise, network = (suite["measured"].keys() for suite in results["speedups"].values())
    assert strided >= {"map", "training map", "backward", "step"}
    assert depthwise == {"forward", "input gradient", "weight gradient"}
    assert network >= {"inference", "step"}
    assert all(f"## {suite.capitalize()}" in (tmp_path / "results.md").read_text() for suite in cases.SUITES[1:4])


def test_the_scaling_suite_gives_the_growth_for_ten_times_the_sites(run_benchmark, tmp_path):
    status, results = run_benchmark("--suites", "scaling", "--peers", "none", "--device", "cpu", cases=["*"])
    few, many = (case["measured"]["tapconv"]["forward_ms"] / case["rows"] for case in results["cases"].values())
    assert status == 0
    assert f"{10 * many / few:.1f}x" in (tmp_path / "results.md").read_text().partition("Growth")[2]


def test_dense_and_tiled_suites_race_pytorch(run_benchmark, tmp_path, device):
    options = "--suites", "dense", "tiled", "--passes", "all", "--device", device
    status, results = run_benchmark(*options, cases=["*"])
    assert (status, results["notes"]) == (0, [])
    ours, theirs = results["cases"]["image"]["measured"].values()
    assert list(ours["errors"]) == ["output", "input_grad", "weight_grad", "bias_grad", "channels-last output"]
    assert ours["plan"]["kind"] == "grouped"
    assert ("kernels" in ours) == (device == "cuda")
    assert f"image {theirs['forward_us'] / ours['forward_us']:.2f}x" in (tmp_path / "results.md").read_text()
    ours, *others = (figures["eager_us"] for figures in results["cases"]["ragged"]["measured"].values())
    assert results["speedups"]["tiled"]["measured"]["eager"]["ragged"] == pytest.approx(min(others) / ours)


def test_a_wrong_dense_result_fails_the_run(run_benchmark, monkeypatch):
    monkeypatch.setattr(functional, "conv1d", lambda *arguments: torch.conv1d(*arguments).flip(0))
    status, results = run_benchmark("--peers", "none", "--suites", "dense", cases=["line"])
    assert status == 1
    assert "WRONG" in summary.markdown(results)


def test_a_peer_may_create_sites_in_any_order(run_benchmark, monkeypatch):
    monkeypatch.setitem(PEERS, "reversed", Reversed)
    _, results = run_benchmark(
        "--suites", "strided", "--peers", "reversed", "--passes", "all", "--dtype", "fp32", cases=["down"]
    )
    assert results["cases"]["down"]["measured"]["reversed"]["correct"]


@pytest.mark.parametrize(
    ("network", "convolutions"),
    [
        (networks.lidar_encoder(), 21),
        (networks.segmentation_unet(), 60),
        (networks.shape_decoder((8, 8, 4, 4, 2)), 40 + 64),
        (networks.convolutions_of(networks.shape_decoder((8, 8, 4, 4, 2))), 40),
    ],
    ids=["encoder", "unet", "decoder with 32 MLPs", "decoder's convolutions"],
)
def test_networks_agree_with_plain_pytorch(network, convolutions, device):
    coords, _ = make_sites(60)
    sites = problems.Sites((coords * torch.tensor([1, 9, 5, 1]).int()).to(device), (41, 32, 32), 2)
    models = [Model(network, library, sites, torch.float64) for library in (Tapconv(), PlainTorch())]
    ours, theirs = map(infer, models)
    assert models[0].convolutions == convolutions
    assert torch.equal(ours.coords, theirs.coords)
    assert theirs.features.any()
    torch.testing.assert_close(ours.features, theirs.features, rtol=1e-10, atol=1e-10)
    with torch.no_grad():
        fused = deployed(models[0])()
    assert torch.equal(fused.coords, theirs.coords)
    torch.testing.assert_close(fused.features, theirs.features, rtol=1e-10, atol=1e-10)


def test_failing_peers_are_reported_and_the_run_goes_on(run_benchmark, monkeypatch):
    monkeypatch.setitem(PEERS, "broken", Broken)
    monkeypatch.setitem(PEERS, "absent", Absent)
    status, results = run_benchmark("--peers", "broken", "absent", "pytorch")
    assert status == 0
    assert [note.split()[0] for note in results["notes"] if "error of" not in note] == ["absent", "broken"]
    assert results["speedups"]["submanifold"]["measured"]["forward"]["room-16"] > 0


def test_a_peer_that_runs_out_of_memory_leaves_none_held(run_benchmark, monkeypatch):
    held = []

    class Greedy(PlainTorch):
        def tensor(self, features, sites):
            self.cycle, self.workspace = self, features.clone()
            held.append(weakref.ref(self.workspace))
            raise torch.OutOfMemoryError("out of memory")

    class Next(PlainTorch):
        def __init__(self):
            assert held[0]() is None

    monkeypatch.setitem(PEERS, "greedy", Greedy)
    monkeypatch.setitem(PEERS, "next", Next)
    gc.disable()
    try:
        status, results = run_benchmark("--peers", "greedy", "next", "--dtype", "fp32")
    finally:
        gc.enable()
    assert status == 0
    assert results["notes"] == ["greedy on room-16 failed: OutOfMemoryError('out of memory')"]
    assert results["cases"]["room-16"]["measured"]["next"]["correct"]


def test_the_training_map_is_timed_only_with_the_backward_pass(run_benchmark):
    forward, both = (
        run_benchmark("--peers", "none", "--passes", passes)[1]["cases"]["room-16"]["measured"]["tapconv"]
        for passes in ("forward", "all")
    )
    assert "training_map_ms" not in forward
    assert both["training_map_ms"] > 0


def test_the_training_map_is_compared_with_the_recorded_one():
    case = {
        "measured": {"tapconv": {"map_ms": 1, "training_map_ms": 2}},
        "recorded": {"flexgemm": {"map_ms": 4, "training_map_ms": 6}, "spconv_triton": {}},
    }
    columns = summary.comparison({"a": case}, "recorded")
    assert (columns["map"]["a"], columns["training map"]["a"]) == (4, 3)


@pytest.mark.parametrize(("suite", "case"), [("submanifold", "room-16"), ("networks", "lidar-encoder")])
def test_a_wrong_result_fails_the_run(suite, case, run_benchmark, monkeypatch):
    tensor = Tapconv.tensor
    monkeypatch.setattr(Tapconv, "tensor", lambda self, rows, sites: tensor(self, rows.roll(1, 0), sites))
    status, results = run_benchmark("--peers", "none", "--suites", suite, cases=[case])
    assert status == 1
    assert "WRONG" in summary.markdown(results)


def test_fused_inference_is_compared_with_the_peers_plain_inference():
    cases = {"a": {"measured": {"tapconv": {"inference_ms": 3, "fused_ms": 2}, "spconv": {"inference_ms": 6}}}}
    columns = summary.comparison(cases, "measured")
    assert (columns["inference"]["a"], columns["fused inference"]["a"]) == (2, 3)


def test_speedups_take_the_faster_peer_of_each_case_and_keep_recorded_times_apart():
    def case(flexgemm, spconv):
        measured = {"tapconv": {"step_ms": 1}, "flexgemm": {"step_ms": flexgemm}, "spconv": {"step_ms": spconv}}
        return {"measured": measured, "recorded": {"flexgemm": {"step_ms": 0.5}}}

    results = {"a": case(2, 3), "b": case(9, 8)}
    assert summary.comparison(results, "measured") == {"step": {"a": 2, "b": 8, "geometric mean": pytest.approx(4)}}
    assert summary.comparison(results, "recorded")["step"]["geometric mean"] == pytest.approx(0.5)
