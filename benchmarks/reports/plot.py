"""The speed-ups as a bar chart for each suite."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.reports.summary import TIMES, Cases, Results, by_suite, comparison, rival, unit

DRAWN = {"forward", "input gradient", "weight gradient", "inference", "step", "default layout", "gradients", "eager"}


Series = dict[str, dict[str, float]]  # By figure, then by case.


def plot(results: Results, path: Path) -> None:
    charts = {suite: _series(suite, cases) for suite, cases in by_suite(results).items()}
    draw(f"tapconv on {results['setup']['device']}, {results['setup']['dtype']}", charts, path)


def draw(title: str, charts: dict[str, tuple[Series, str]], path: Path, description: str | None = None) -> None:
    """Each suite's chart is its series and their axis's label. The description goes into the file's metadata."""
    heights = [1.5 + 0.4 * max(map(len, series.values()), default=0) for series, _ in charts.values()]
    figure = Figure(figsize=(8, 0.4 + sum(heights)), layout="constrained")
    figure.suptitle(title)
    for axes, suite in zip(
        figure.subplots(len(charts), squeeze=False, height_ratios=heights).flat, charts, strict=True
    ):
        _draw(axes, suite, *charts[suite])
    figure.savefig(path, dpi=130, metadata={"Description": description})


def _draw(axes: Axes, suite: str, series: Series, label: str) -> None:
    names = list(dict.fromkeys(name for column in series.values() for name in column))
    for index, (title, column) in enumerate(series.items()):
        height = 0.8 / len(series)
        places = [names.index(name) - 0.4 + (index + 0.5) * height for name in column]
        axes.bar_label(axes.barh(places, list(column.values()), height, label=title), fmt="%.2f", padding=3)
    if label.startswith("Speed-up"):
        axes.axvline(1, color="0.3", linewidth=1, linestyle="--")
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(label)
    axes.set_title(suite.capitalize(), loc="left")
    if series:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, borderaxespad=0)


def _series(suite: str, cases: Cases) -> tuple[Series, str]:
    """Speed-ups over this run's peers, else over recorded ones, else tapconv's own times."""
    for source, when in (("measured", "in the same run"), ("recorded", "as recorded earlier")):
        if series := {title: column for title, column in comparison(cases, source).items() if title in DRAWN}:
            return series, f"Speed-up over {rival(suite, cases, source)}, {when}"
    ours = {name: case["measured"]["tapconv"] for name, case in cases.items()}
    times = {
        title: {name: figures[key] for name, figures in ours.items() if key in figures}
        for key, title in TIMES.items()
        if title in DRAWN
    }
    return {title: column for title, column in times.items() if column}, f"Time in {unit(suite)}"
