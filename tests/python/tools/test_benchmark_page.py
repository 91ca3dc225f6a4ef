"""docs/performance.md and its chart, which are generated from benchmarks/results."""

import json
import shutil

import pytest

pytest.importorskip("matplotlib")

from PIL import Image

from benchmarks import publish, workloads
from benchmarks.reports import manual, runs, summary
from benchmarks.reports.table import Table
from benchmarks.suites.cases import SUITES, cases_of

STALE = "run python -m benchmarks.publish"
X = "\N{MULTIPLICATION SIGN}"


def test_the_page_matches_the_results():
    text = (publish.DOCS / "performance.md").read_text(encoding="utf-8")
    assert sorted(block[2] for block in publish.BLOCK.finditer(text)) == sorted(manual.TABLES)
    assert publish.page(text, runs.load()) == text, STALE


def test_the_chart_matches_the_results():
    with Image.open(publish.DOCS / "speedups.png") as image:
        assert tuple(json.loads(image.info["Description"])) == publish.chart(runs.load()), STALE


def record(second, suite, ours=1.0, peers=None, cases=None, device_type="cuda", **setup):
    """As a run saves it. All the figures of a library have one value."""
    figures = [*summary.TIMES, "peak_mib", "forward_tflops", "backward_tflops"]
    times = {"tapconv": ours, **(peers or {})}
    measured = {library: dict.fromkeys(figures, value) | {"correct": True} for library, value in times.items()}
    usual = {"device": "GPU", "torch": "9", "commit": "new", "geometry": "generated geometry", "dtype": "fp16"}
    usual |= {"kernel": "", "splits": 0, "threads": 4, "device_type": device_type}
    costs = dict.fromkeys(["first_convolution_ms", "new_shape_extra_ms", "small_layer_us", "matmul_tflops"], ours)
    return {
        "setup": usual | setup | {"date": f"2999-01-01T00:00:{second:02}.000+00:00"},
        "cases": {
            name: {"suite": suite, "rows": 5, "measured": measured} for name in cases or cases_of(suite, device_type)
        },
        "costs": costs,
    }


@pytest.fixture
def results(tmp_path):
    return shutil.copytree(runs.FOLDER, tmp_path / "results")


def table(name, folder, *records):
    for earlier in folder.glob("new-*.json"):
        earlier.unlink()
    for index, content in enumerate(records):
        (folder / f"new-{index}.json").write_text(json.dumps(content))
    return manual.TABLES[name](Table(runs.load(folder)))


def test_a_newer_suite_replaces_its_own_table_once_it_has_every_case(results):
    first, *rest = workloads.STRIDED
    before = {name: table(name, results) for name in ("strided", "dense")}
    some = record(0, "strided", 1, {"spconv": 3}, rest)
    assert table("strided", results, some) == before["strided"]
    assert (
        table("strided", results, some, record(1, "strided", 1, {"spconv": 3}, [first], commit="other"))
        == before["strided"]
    )
    records = some, record(1, "strided", 2, {"spconv": 6}, [first])
    assert f"2.000 (3.00{X})" in (after := table("strided", results, *records))
    assert after.endswith("commit new, generated geometry, beside spconv.")
    assert table("dense", results, *records) == before["dense"]


def test_speedups_are_taken_within_a_file_and_the_faster_peer_across_files(results):
    records = record(0, "strided", 1, {"flexgemm": 2}), record(1, "strided", 4, {"spconv": 12})
    assert f"**2.00{X}**" in table("strided", results, *records)


@pytest.mark.parametrize("suite", ["submanifold", "strided", "networks", "dense", "tiled"])
def test_a_run_without_peers_replaces_no_ratios(suite, results):
    assert table(suite, results, record(0, suite)) == table(suite, results)


def test_a_wrong_result_is_not_published(results):
    wrong = record(0, "strided", 1, {"spconv": 3})
    wrong["cases"]["bev-16"]["measured"]["tapconv"]["correct"] = False
    assert table("strided", results, wrong) == table("strided", results)


def test_one_set_of_runs_can_fill_every_table(tmp_path):
    peers = dict.fromkeys(["flexgemm", "spconv", "spconv_triton", "pytorch", "full"], 2)
    records = [record(0, suite, 1, peers) for suite in SUITES]
    records += [record(1, suite, 1, peers, device_type="cpu", device="CPU", dtype="fp32") for suite in SUITES]
    records += [record(2, "submanifold", 1, peers, dtype=dtype) for dtype in ("bf16", "tf32", "fp32")]
    records += [record(3, "submanifold", 1, peers, kernel="sm80")]
    for name in manual.TABLES.keys() - {"geometry", "whole_programs"}:
        assert "commit new" in table(name, tmp_path, *records)


def test_publishing_adds_a_file_and_rewrites_the_page_and_the_chart(results, tmp_path, monkeypatch):
    shutil.copy(publish.DOCS / "performance.md", tmp_path)
    monkeypatch.setattr(publish, "DOCS", tmp_path)
    monkeypatch.setattr(runs, "FOLDER", results)
    (path := tmp_path / "results.json").write_text(json.dumps(record(0, "submanifold", 1, {"flexgemm": 7})))
    publish.main([str(path)])
    assert (results / "29990101000000000-cuda-fp16-submanifold.json").exists()
    assert f"| lidar-16 | 5 | 1.000 (7.00{X})" in (tmp_path / "performance.md").read_text(encoding="utf-8")
    with Image.open(tmp_path / "speedups.png") as image:
        assert json.loads(image.info["Description"])[1]["step"]["geometric mean"] == 7

    path.write_text("{}")
    with pytest.raises(SystemExit):
        publish.main([str(path)])
