"""The results files as runs, from which the manual's tables take their figures.

Files whose setups agree are one run, so a run may be made a suite, a case or a peer at a time. A speed-up is always
taken within one file, where both libraries ran in one process.

A file holds what `python -m benchmarks` saved, or a list of transcribed records. Those have no peers' times, so their
cases state "speedups" by peer or for the "fastest", and means that were taken before rounding are under "stated".
"""

import json
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.reports.summary import TIMES, ratios

FOLDER = Path(__file__).parents[1] / "results"
SAME_RUN = ("device", "torch", "commit", "geometry", "dtype", "kernel", "splits", "threads")


class Missing(Exception):
    """The run lacks a figure."""


@dataclass
class Row:
    """One case of a run."""

    figures: dict[str, Any] = field(default_factory=dict)  # tapconv's, and the case's "rows".
    speedups: dict[str, dict[str, float]] = field(default_factory=dict)  # By peer, then by figure.
    peers: set[str] = field(default_factory=set)

    def figure(self, name: str) -> float:
        if name not in self.figures:
            raise Missing(name)
        value: float = self.figures[name]
        return value

    def speedup(self, figure: str, peer: str | None = None) -> float | None:
        """Over one peer, or over the best of them at this figure."""
        found = [ours[figure] for name, ours in self.speedups.items() if peer in (None, name) and figure in ours]
        return min(found, default=None)


@dataclass
class Run:
    setup: dict[str, Any]
    cases: dict[str, Row] = field(default_factory=dict)
    costs: Row = field(default_factory=Row)
    stated: dict[str, float] = field(default_factory=dict)

    def row(self, case: str) -> Row:
        if case not in self.cases:
            raise Missing(case)
        return self.cases[case]

    def speedups(self, cases: Iterable[str], figure: str, peer: str | None = None) -> dict[str, float]:
        """Of all these cases, or `Missing`."""
        found = {}
        for case in cases:
            if (speedup := self.row(case).speedup(figure, peer)) is None:
                raise Missing(case)
            found[case] = speedup
        return found

    def mean(self, group: str, cases: Iterable[str], figure: str, peer: str | None = None) -> float:
        """The geometric mean of the speed-ups of a group of cases."""
        stated = self.stated.get(f"{group} {figure} {peer or 'fastest'} mean")
        return stated or statistics.geometric_mean(self.speedups(cases, figure, peer).values())

    def add(self, record: dict[str, Any]) -> None:
        """Figures that were measured before are replaced. A case that tapconv failed or got wrong gives none."""
        self.setup = record["setup"]
        self.costs.figures |= record.get("costs", {})
        self.stated |= record.get("stated", {})
        for name, case in record["cases"].items():
            if not case["measured"]["tapconv"]["correct"]:
                self.cases.pop(name, None)
                continue
            row = self.cases.setdefault(name, Row())
            row.figures |= case["measured"]["tapconv"] | ({"rows": case["rows"]} if "rows" in case else {})
            speedups = case["speedups"] if "speedups" in case else _speedups(case)
            for peer, found in speedups.items():
                row.speedups.setdefault(peer, {}).update(found)
            row.peers |= set(case.get("peers", speedups)) - {"fastest"}


def load(folder: Path = FOLDER) -> list[Run]:
    """The newest first."""
    contents = [json.loads(path.read_bytes()) for path in sorted(folder.glob("*.json"))]
    records = [record for content in contents for record in (content if isinstance(content, list) else [content])]
    runs: dict[tuple[Any, ...], Run] = {}
    for record in sorted(records, key=lambda record: record["setup"]["date"]):
        setup = record["setup"]
        key = *(setup[name] for name in SAME_RUN), "transcribed" in setup
        runs.setdefault(key, Run(setup)).add(record)
    return sorted(runs.values(), key=lambda run: run.setup["date"], reverse=True)


def _speedups(case: dict[str, Any]) -> dict[str, dict[str, float]]:
    return {
        peer: {
            figure: speedup
            for figure in (*TIMES, "peak_mib")
            for speedup in ratios({"": case}, "measured", figure, peer).values()
        }
        for peer, figures in case["measured"].items()
        if peer != "tapconv" and "failure" not in figures
    }
