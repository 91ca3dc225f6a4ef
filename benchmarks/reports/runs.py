"""The results files as runs, from which the manual's tables take their figures.

Files whose setups agree are one run, so a run may be made a suite, a case or a peer at a time. A speed-up is always
taken within one file, where both libraries ran in one process.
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

    @property
    def peers(self) -> set[str]:
        return set(self.speedups)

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

    def mean(self, cases: Iterable[str], figure: str, peer: str | None = None) -> float:
        """The geometric mean of these cases' speed-ups."""
        return statistics.geometric_mean(self.speedups(cases, figure, peer).values())

    def add(self, record: dict[str, Any]) -> None:
        """Figures that were measured before are replaced. A case that tapconv failed or got wrong gives none."""
        self.setup = record["setup"]
        self.costs.figures |= record.get("costs", {})
        for name, case in record["cases"].items():
            if not case["measured"]["tapconv"]["correct"]:
                self.cases.pop(name, None)
                continue
            row = self.cases.setdefault(name, Row())
            row.figures |= case["measured"]["tapconv"] | ({"rows": case["rows"]} if "rows" in case else {})
            for peer, found in _speedups(case).items():
                row.speedups.setdefault(peer, {}).update(found)


def load(folder: Path = FOLDER) -> list[Run]:
    """The newest first."""
    records = [json.loads(path.read_bytes()) for path in sorted(folder.glob("*.json"))]
    runs: dict[tuple[Any, ...], Run] = {}
    for record in sorted(records, key=lambda record: record["setup"]["date"]):
        setup = record["setup"]
        runs.setdefault(tuple(setup[name] for name in SAME_RUN), Run(setup)).add(record)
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
