"""Speed-ups, and the results as Markdown.

`results["cases"][case]["measured"][library]` holds this run's figures, as `measure.py` defines them, or a "failure".
`results["cases"][case]["recorded"][peer]` holds those of the workloads folder.
"""

import statistics
from typing import Any

from tapconv._table import format_table

Results = dict[str, Any]

SOURCES = ("measured", "recorded")
TIMES = {
    "forward_ms": "forward",
    "backward_ms": "backward",
    "map_ms": "map",
    "step_ms": "step",
    "step_kernels_ms": "step kernels",
}


def ratios(results: Results, source: str, figure: str, peer: str | None = None) -> dict[str, float]:
    """The best peer's figure over tapconv's, for each case that has both."""
    found = {}
    for name, case in results["cases"].items():
        ours = case["measured"]["tapconv"].get(figure)
        theirs = [
            figures[figure]
            for library, figures in case[source].items()
            if library != "tapconv" and peer in (None, library) and figure in figures
        ]
        if ours and theirs:
            found[name] = min(theirs) / ours
    return found


def comparison(results: Results, source: str) -> dict[str, dict[str, float]]:
    """Columns of ratios, each ending in its geometric mean. Above 1, tapconv is the better."""
    columns = {title: ratios(results, source, figure) for figure, title in TIMES.items()}
    columns["FlexGEMM's memory"] = ratios(results, source, "peak_mib", "flexgemm")
    return {
        title: {**column, "geometric mean": statistics.geometric_mean(column.values())}
        for title, column in columns.items()
        if column
    }


def markdown(results: Results) -> str:
    setup = results["setup"]
    titles = {
        "measured": "Against the faster peer, measured in this run",
        "recorded": f"Against times recorded earlier on {setup['recorded_device']}, not in this run",
    }
    sections = [
        f"# Submanifold convolution: {setup['device']}, {setup['dtype']}",
        f"PyTorch {setup['torch']}, {setup['threads']} threads, kernel: {setup['kernel'] or 'automatic'}.",
        "## Times in ms",
        _figures_table(results),
    ]
    for source, title in titles.items():
        if columns := comparison(results, source):
            rows = [
                [name, *(_number(column.get(name), "{:.2f}x") for column in columns.values())]
                for name in [*results["cases"], "geometric mean"]
            ]
            sections += [f"## {title}", "The peer's figure over tapconv's.", format_table(["case", *columns], rows)]
    sections += ["## First calls", *_startup(results["startup"])]
    if results["notes"]:
        sections += ["## Notes", "\n".join(f"- {note}" for note in results["notes"])]
    return "\n\n".join(sections) + "\n"


def _figures_table(results: Results) -> str:
    runs = [(name, *run) for name, case in results["cases"].items() for run in case["measured"].items()]
    columns = {figure: (title, "{:.3f}") for figure, title in TIMES.items()} | {
        "forward_tflops": ("forward TFLOP/s", "{:.3g}"),
        "peak_mib": ("peak MiB", "{:.0f}"),
        "first_call_ms": ("first call", "{:.1f}"),
    }
    shown = {key: column for key, column in columns.items() if any(key in figures for _, _, figures in runs)}
    rows = [
        [name, library, *(_number(figures.get(key), form) for key, (_, form) in shown.items()), _verdict(figures)]
        for name, library, figures in runs
    ]
    return format_table(["case", "library", *(title for title, _ in shown.values()), "error"], rows, labels=2)


def _verdict(figures: dict[str, Any]) -> str:
    if "failure" in figures:
        return "FAILED"
    return f"{max(figures['errors'].values()):.1e}" if figures["correct"] else "WRONG"


def _startup(startup: dict[str, Any]) -> list[str]:
    rows = [
        [f"{s['rows']} rows, {s['c_in']} to {s['c_out']} channels", f"{s['first_ms']:.2f}", f"{s['second_ms']:.2f}"]
        for s in startup["new_shapes"]
    ]
    return [
        f"With the device started, the process's first convolution took {startup['first_convolution_ms']:.1f} ms, "
        f"and its first training step {startup['first_step_ms']:.1f} ms.",
        format_table(["new shape", "first step, ms", "second step, ms"], rows),
    ]


def _number(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)
