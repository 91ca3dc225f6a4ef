"""A table of the manual: choosing the runs for its rows, and formatting its cells."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from benchmarks.reports.runs import Missing, Row, Run
from benchmarks.reports.summary import NAMES

Cells = list[list[str]]
Columns = dict[str, tuple[str, str | None]]  # By title: the figure, and the peer unless it is the best one.

TIMES_SIGN = "\N{MULTIPLICATION SIGN}"


class Table:
    """Gathers a table's rows, and names the runs that they came from below it."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs
        self._rows: Cells = []
        self._sources: dict[str, list[str]] = {}

    def add(self, build: Callable[[Run], Cells], beside: Iterable[str] = (), sparse: bool = True, **setup: str) -> Run:
        """Adds rows from the newest run with this setup. The peers of the cases in `beside` are named with it.

        The rows of a table that is not `sparse` do not depend on the run's geometry.
        """
        wanted = {"device_type": "cuda", "dtype": "fp16", "kernel": "", "splits": 0} | setup
        for run in self._runs:
            if all(run.setup[key] == value for key, value in wanted.items()):
                try:
                    rows = build(run)
                except Missing:
                    continue
                self._rows += rows
                self._sources.setdefault(_source(run, beside, sparse), []).append(rows[0][0])
                return run
        raise Missing(f"no run with {wanted} has all the figures of a table")

    def markdown(self, header: Sequence[str], labels: int = 1) -> str:
        rule = "|" + "".join("---|" if index < labels else "--:|" for index in range(len(header)))
        header_line, *lines = (
            "|" + "".join(f" {cell} |" if cell else " |" for cell in row) for row in [header, *self._rows]
        )
        if len(self._sources) == 1:
            sources = [f"Measured on {source}." for source in self._sources]
        else:
            sources = [f"- {'; '.join(parts)}: measured on {source}." for source, parts in self._sources.items()]
        return "\n".join([header_line, rule, *lines, "", *sources]).rstrip()


def _source(run: Run, cases: Iterable[str], sparse: bool) -> str:
    setup: dict[str, Any] = run.setup
    threads = f" with {setup['threads']} thread{'s' * (setup['threads'] != 1)}" if setup["device_type"] == "cpu" else ""
    beside = format_names({peer for name in cases for peer in run.row(name).peers})
    source = f"{setup['device']}{threads}: PyTorch {setup['torch']}, commit {setup['commit']}"
    return source + (f", {setup['geometry']}" if sparse else "") + (f", beside {beside}" if beside else "")


def format_names(libraries: set[str]) -> str:
    return ", ".join(sorted(NAMES.get(library, library) for library in libraries))


def format_ratio(value: float) -> str:
    return f"{value:.2f}{TIMES_SIGN}"


def format_shape(extents: Sequence[int]) -> str:
    return TIMES_SIGN.join(map(str, extents))


def format_sites(row: Row) -> str:
    return f"{row.figure('rows'):,}"


def format_cell(row: Row, figure: str, peer: str | None = None, decimals: int | None = None) -> str:
    value, speedup = row.figure(figure), row.speedup(figure, peer)
    if decimals is None:
        decimals = 0 if figure == "peak_mib" else 3 if value < 10 else 2
    return f"{value:.{decimals}f}" + (f" ({format_ratio(speedup)})" if speedup else "")


def format_cells(row: Row, columns: Columns) -> list[str]:
    return [format_cell(row, *column) for column in columns.values()]


def format_means(run: Run, cases: Iterable[str], columns: Columns) -> list[str]:
    return [f"**{format_ratio(run.mean(cases, *column))}**" for column in columns.values()]
