"""The speed-ups as a bar chart."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.report import Results, comparison


def plot(results: Results, path: Path) -> None:
    """Draws speed-ups over this run's peers, else over recorded ones, else tapconv's own throughput."""
    series, label = _series(results)
    names = list(dict.fromkeys(name for column in series.values() for name in column))
    figure = Figure(figsize=(8, 1.6 + 0.45 * len(names)), layout="constrained")
    axes = figure.subplots()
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
    axes.set_title(f"tapconv on {results['setup']['device']}, {results['setup']['dtype']}")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=130)


def _series(results: Results) -> tuple[dict[str, dict[str, float]], str]:
    for source, when in (("measured", "in the same run"), ("recorded", "as recorded earlier")):
        if columns := comparison(results, source):
            series = {title: column for title, column in columns.items() if title in {"forward", "step"}}
            return series, f"Speed-up over the faster peer, {when}"
    ours = {name: case["measured"]["tapconv"].get("forward_tflops", 0) for name, case in results["cases"].items()}
    return {"forward": ours}, "Useful TFLOP/s"
