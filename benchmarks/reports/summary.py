"""Speed-ups, and the results as Markdown.

`results["cases"][case]["measured"][library]` holds this run's figures, as `suites/measure.py` and `suites/dense.py`
define them, or a "failure".
`results["cases"][case]["recorded"][peer]` holds those of `--recorded`.
"""

import itertools
import statistics
from typing import Any

from benchmarks.internals import format_table

Results = dict[str, Any]
Cases = dict[str, dict[str, Any]]

SOURCES = ("measured", "recorded")
NAMES = {
    "flexgemm": "FlexGEMM",
    "spconv": "spconv",
    "spconv_triton": "spconv-triton",
    "pytorch": "plain PyTorch",
    "fallback": "tapconv's pytorch back end",
    "full": "tapconv's full convolution",
}
TIMES = {
    "forward_ms": "forward",
    "backward_ms": "backward",
    "input_grad_ms": "input gradient",
    "weight_grad_ms": "weight gradient",
    "map_ms": "map",
    "training_map_ms": "training map",
    "inference_ms": "inference",
    "fused_ms": "fused inference",
    "step_ms": "step",
    "step_kernels_ms": "step kernels",
    "forward_us": "default layout",
    "channels_last_us": "channels last",
    "backward_us": "gradients",
    "eager_us": "eager",
}
# The suites that are timed in microseconds, and the sizes of case and the figures that sum each up.
SUMMARIES = {
    "dense": [
        ("small", "forward_us"),
        ("small", "eager_us"),
        ("large", "forward_us"),
        ("all", "forward_us"),
        ("all", "channels_last_us"),
        ("all", "backward_us"),
    ],
    "tiled": [("large", "eager_us"), ("small", "eager_us"), ("all", "eager_us")],
}


def by_suite(results: Results) -> dict[str, Cases]:
    suites: dict[str, Cases] = {}
    for name, case in results["cases"].items():
        suites.setdefault(case["suite"], {})[name] = case
    return suites


def rival(suite: str, cases: Cases, source: str) -> str:
    if suite in SUMMARIES:
        return "PyTorch"
    peers = {library for case in cases.values() for library in case[source]} - {"tapconv"}
    return NAMES.get(peer := peers.pop(), peer) if len(peers) == 1 else "the faster peer"


def unit(suite: str) -> str:
    return "µs" if suite in SUMMARIES else "ms"


def ratios(cases: Cases, source: str, figure: str, peer: str | None = None) -> dict[str, float]:
    """The best peer's figure over tapconv's, for each case that has both."""
    found = {}
    their_figure = "inference_ms" if figure == "fused_ms" else figure
    for name, case in cases.items():
        ours = case["measured"]["tapconv"].get(figure)
        theirs = [
            figures[their_figure]
            for library, figures in case[source].items()
            if library != "tapconv" and peer in (None, library) and their_figure in figures
        ]
        if ours and theirs:
            found[name] = min(theirs) / ours
    return found


def comparison(cases: Cases, source: str) -> dict[str, dict[str, float]]:
    """Columns of ratios, each ending in its geometric mean. Above 1, tapconv is the better."""
    columns = {title: ratios(cases, source, figure) for figure, title in TIMES.items()}
    columns["FlexGEMM's memory"] = ratios(cases, source, "peak_mib", "flexgemm")
    columns["leaner peer's memory"] = ratios(cases, source, "peak_mib")
    return {
        title: {**column, "geometric mean": statistics.geometric_mean(column.values())}
        for title, column in columns.items()
        if column
    }


def markdown(results: Results) -> str:
    setup = results["setup"]
    sections = [
        f"# tapconv: {setup['device']}, {setup['dtype']}",
        f"Commit {setup['commit']}, {setup['geometry']}, PyTorch {setup['torch']}, {setup['threads']} threads, "
        f"kernel: {setup['kernel'] or 'automatic'}.",
    ]
    for suite, cases in by_suite(results).items():
        sections += [f"## {suite.capitalize()}", f"### Times in {unit(suite)}", _figures_table(cases)]
        if suite == "scaling":
            sections += ["### Growth for ten times the sites", _growth_table(cases)]
        titles = {
            "measured": f"Against {rival(suite, cases, 'measured')}, measured in this run",
            "recorded": f"Against times recorded earlier on {setup['recorded_device']}, not in this run",
        }
        for source, title in titles.items():
            if columns := comparison(cases, source):
                sections += [f"### {title}", "Above 1, tapconv is the better.", _ratios_table(cases, columns)]
                if suite in SUMMARIES:
                    sections.append(_summary_table(suite, cases, source))
    if "costs" in results:
        sections += ["## Fixed costs", *_costs(results["costs"])]
    if results["notes"]:
        sections += ["## Notes", "\n".join(f"- {note}" for note in results["notes"])]
    return "\n\n".join(sections) + "\n"


def _ratios_table(cases: Cases, columns: dict[str, dict[str, float]]) -> str:
    rows = [
        [name, *(_number(column.get(name), "{:.2f}x") for column in columns.values())]
        for name in [*cases, "geometric mean"]
    ]
    return format_table(["case", *columns], rows)


def _summary_table(suite: str, cases: Cases, source: str) -> str:
    rows = []
    for size, figure in SUMMARIES[suite]:
        if found := ratios(
            {name: case for name, case in cases.items() if size in ("all", case["size"])}, source, figure
        ):
            worst = min(found, key=found.__getitem__)
            mean = statistics.geometric_mean(found.values())
            rows.append([f"{size} ({len(found)})", TIMES[figure], f"{mean:.2f}x", f"{worst} {found[worst]:.2f}x"])
    return format_table(["cases", "measure", "geometric mean", "worst case"], rows, labels=2)


def _figures_table(cases: Cases) -> str:
    runs = [(name, library, run) for name, case in cases.items() for library, run in case["measured"].items()]
    columns = {figure: (title, "{:.1f}" if figure.endswith("_us") else "{:.3f}") for figure, title in TIMES.items()} | {
        "forward_tflops": ("forward TFLOP/s", "{:.3g}"),
        "backward_tflops": ("backward TFLOP/s", "{:.3g}"),
        "peak_mib": ("peak MiB", "{:.0f}"),
        "first_call_ms": ("first call", "{:.1f}"),
    }
    shown = {key: column for key, column in columns.items() if any(key in figures for _, _, figures in runs)}
    rows = [
        [name, library, *(_number(figures.get(key), form) for key, (_, form) in shown.items()), _verdict(figures)]
        for name, library, figures in runs
    ]
    return format_table(["case", "library", *(title for title, _ in shown.values()), "error"], rows, labels=2)


def _growth_table(cases: Cases) -> str:
    titles = TIMES | {"peak_mib": "peak memory"}
    runs = [(case["rows"], case["measured"]["tapconv"]) for case in cases.values()]
    shown = [key for key in titles if all(key in figures for _, figures in runs)]
    rows = [
        [f"{few} to {many}", *(f"{10 * (large[key] / many) / (small[key] / few):.1f}x" for key in shown)]
        for (few, small), (many, large) in itertools.pairwise(runs)
    ]
    return format_table(["sites", *(titles[key] for key in shown)], rows)


def _verdict(figures: dict[str, Any]) -> str:
    if "failure" in figures:
        return "FAILED"
    return f"{max(figures['errors'].values()):.1e}" if figures["correct"] else "WRONG"


def _costs(costs: dict[str, Any]) -> list[str]:
    rows = [
        [f"{s['rows']} rows, {s['c_in']} to {s['c_out']} channels", f"{s['first_ms']:.2f}", f"{s['second_ms']:.2f}"]
        for s in costs["new_shapes"]
    ]
    return [
        f"With the device started, the process's first convolution took {costs['first_convolution_ms']:.1f} ms, "
        f"and its first training step {costs['first_step_ms']:.1f} ms.",
        format_table(["new shape", "first step, ms", "second step, ms"], rows),
        f"A small layer on a built map took {costs['small_layer_us']:.1f} µs without gradients.",
        f"A square `torch.mm` reached {costs['matmul_tflops']:.3g} TFLOP/s.",
    ]


def _number(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)
