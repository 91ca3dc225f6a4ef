"""Adds files to benchmarks/results, and generates the tables and the chart of docs/performance.md from there."""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.reports import manual, plot, runs
from benchmarks.reports.table import Table

DOCS = Path(__file__).parents[1] / "docs"
BLOCK = re.compile(r"(<!-- table (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def page(text: str, results: Sequence[runs.Run]) -> str:
    """`text`, with each table between its markers generated anew."""
    return BLOCK.sub(lambda block: f"{block[1]}{manual.TABLES[block[2]](Table(results))}\n{block[3]}", text)


def chart(results: Sequence[runs.Run]) -> tuple[str, plot.Series]:
    """The title and the bars, from the run that fills the submanifold table."""
    run, cases = Table(results).add(manual.submanifold_rows), workloads.SUBMANIFOLD
    series = {
        title: run.speedups(cases, figure) | {"geometric mean": run.mean(cases, figure)}
        for title, figure in {"forward": "forward_ms", "step": "step_ms"}.items()
    }
    rounded = {title: {name: round(value, 2) for name, value in bars.items()} for title, bars in series.items()}
    return f"tapconv on {run.setup['device']}, {run.setup['dtype']}", rounded


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help="the results.json of a run")
    added = {}
    for path in parser.parse_args(arguments).files:
        try:
            record = json.loads(path.read_bytes())
            added[_name(record)] = record
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"{path} is not the results.json of a run: {error!r}")
    for name, record in added.items():
        (runs.FOLDER / name).write_text(json.dumps(record, indent=1) + "\n")
        print(f"Added {runs.FOLDER / name}")

    results, path = runs.load(runs.FOLDER), DOCS / "performance.md"
    before = path.read_text(encoding="utf-8")
    path.write_text(after := page(before, results), encoding="utf-8")
    changed = [
        new[2] for old, new in zip(BLOCK.finditer(before), BLOCK.finditer(after), strict=True) if old[0] != new[0]
    ]
    print(f"Tables that changed: {', '.join(changed) or 'none'}. A table takes a run only if it has all its cases.")
    title, series = chart(results)
    charts = {"submanifold": (series, "Speed-up over the faster peer, in the same run")}
    plot.draw(title, charts, DOCS / "speedups.png", description=json.dumps([title, series]))


def _name(record: dict[str, Any]) -> str:
    setup = record["setup"]
    missing = [key for key in ("date", "device_type", *runs.SAME_RUN) if key not in setup]
    if missing:
        raise KeyError(*missing)
    suites = dict.fromkeys(case["suite"] for case in record["cases"].values())
    words = [re.sub(r"\D", "", str(setup["date"]))[:17], setup["device_type"], setup["dtype"], setup["kernel"], *suites]
    return "-".join(re.findall(r"\w+", " ".join(map(str, words)))) + ".json"


if __name__ == "__main__":
    main()
