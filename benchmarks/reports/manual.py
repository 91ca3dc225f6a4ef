"""The tables of docs/performance.md. Each part of one comes from the newest run that has all of that part's figures."""

import functools
import itertools
import json
from collections.abc import Callable, Iterable, Sequence

from benchmarks import programs, workloads
from benchmarks.geometry import density
from benchmarks.reports.runs import Missing, Row, Run
from benchmarks.reports.summary import NAMES
from benchmarks.reports.table import (
    TIMES_SIGN,
    Cells,
    Columns,
    Table,
    format_cell,
    format_cells,
    format_means,
    format_names,
    format_ratio,
    format_shape,
    format_sites,
)

LIBRARIES = ("flexgemm", "spconv_triton", "spconv")
DENSE = workloads.DENSE_SMALL | workloads.DENSE_LARGE
NETWORK_TITLES = {
    "lidar_encoder": "BEVFusion's LiDAR encoder",
    "segmentation_unet": "Pointcept's SpUNet",
    "shape_decoder": "TRELLIS.2's shape decoder",
    "decoder_convolutions": "That decoder's convolutions alone",
}
SUBMANIFOLD_COLUMNS: Columns = {
    "Forward, ms": ("forward_ms", None),
    "Backward, ms": ("backward_ms", None),
    "Map, ms": ("training_map_ms", "flexgemm"),
    "Step, ms": ("step_ms", None),
    "Peak, MiB": ("peak_mib", "flexgemm"),
}
PRECISION_CASES = ("lidar-64", "room-32", "object256-256")


def submanifold(table: Table) -> str:
    table.add(submanifold_rows, workloads.SUBMANIFOLD)
    return table.markdown(["Case", "Sites", *SUBMANIFOLD_COLUMNS])


def submanifold_rows(run: Run) -> Cells:
    cases, columns = workloads.SUBMANIFOLD, SUBMANIFOLD_COLUMNS
    rows = [[name, format_sites(run.row(name)), *format_cells(run.row(name), columns)] for name in cases]
    return [*rows, ["**Mean**", "", *format_means(run, cases, columns)]]


def peers(table: Table) -> str:
    figures = {"Forward": "forward_ms", "Backward": "backward_ms", "Step": "step_ms", "Peak": "peak_mib"}

    def rows(run: Run, peer: str) -> Cells:
        means = (run.mean(workloads.SUBMANIFOLD, figure, peer) for figure in figures.values())
        return [[NAMES[peer], *map(format_ratio, means)]]

    for peer in LIBRARIES:
        table.add(functools.partial(rows, peer=peer))
    return table.markdown(["Peer", *figures])


def sm80(table: Table) -> str:
    cases = workloads.SUBMANIFOLD

    def rows(run: Run) -> Cells:
        each = [[name, format_ratio(speedup)] for name, speedup in run.speedups(cases, "forward_ms").items()]
        return [*each, ["**Mean**", *format_means(run, cases, {"": ("forward_ms", None)})]]

    table.add(rows, cases, kernel="sm80")
    return table.markdown(["Case", "Forward"])


def precisions(table: Table) -> str:
    def cell(row: Row) -> str:
        text = format_cell(row, "step_ms")
        return f"{text[:-1]}, {format_names(row.peers)} alone)" if len(row.peers) == 1 else text

    def rows(run: Run, title: str) -> Cells:
        return [[title, *(cell(run.row(name)) for name in PRECISION_CASES)]]

    for title in "bf16", "TF32", "fp32":
        table.add(functools.partial(rows, title=title), PRECISION_CASES, dtype=title.lower())
    return table.markdown(["Precision", *PRECISION_CASES])


def costs(table: Table) -> str:
    lines = {
        "A process's first convolution, once CUDA is started": ("first_convolution_ms", "{:.0f} ms"),
        "The first step on a new shape, above the second: the worst of five": ("new_shape_extra_ms", "{:.1f} ms"),
        "The host's time for a small `nn.SubmanifoldConv3d` on a built map, without gradients": (
            "small_layer_us",
            "{:.1f} µs",
        ),
    }
    table.add(
        lambda run: [[title, form.format(run.costs.figure(key))] for title, (key, form) in lines.items()], sparse=False
    )
    return table.markdown(["Fixed cost", "Time"])


def scaling(table: Table) -> str:
    figures = {
        "Forward": "forward_ms",
        "Backward": "backward_ms",
        "Map": "training_map_ms",
        "Step": "step_ms",
        "Peak": "peak_mib",
    }
    steps = dict(zip(("0.2 to 2 million", "2 to 20 million"), itertools.pairwise(workloads.SCALING), strict=True))
    table.add(
        lambda run: [[title, *(_growth(run, *pair, f) for f in figures.values())] for title, pair in steps.items()]
    )
    return table.markdown(["Sites", *figures])


def strided(table: Table) -> str:
    columns: Columns = {"Step, ms": ("step_ms", None), "Peak, MiB": ("peak_mib", None)}

    def rows(run: Run) -> Cells:
        found = []
        for name, layer in workloads.STRIDED.items():
            kernel = f"{layer.kernel[0]}³" if len(set(layer.kernel)) == 1 else format_shape(layer.kernel)
            row = run.row(name)
            found.append(
                [name, f"{layer.c_in} → {layer.c_out}, {kernel}", format_sites(row), *format_cells(row, columns)]
            )
        return [*found, ["**Mean**", "", "", *format_means(run, workloads.STRIDED, columns)]]

    table.add(rows, workloads.STRIDED)
    return table.markdown(["Case", "Channels, kernel", "Sites", *columns], labels=2)


def depthwise(table: Table) -> str:
    columns: Columns = {
        "Forward, ms": ("forward_ms", "full"),
        "Input gradient, ms": ("input_grad_ms", "full"),
        "Weight gradient, ms": ("weight_grad_ms", "full"),
    }
    names = workloads.DEPTHWISE
    table.add(lambda run: [[name.removeprefix("depthwise-"), *format_cells(run.row(name), columns)] for name in names])
    return table.markdown(["Case", *columns])


def networks(table: Table) -> str:
    figures = {"Inference, ms": "inference_ms", "Fused, ms": "fused_ms", "Step, ms": "step_ms"}

    def rows(run: Run) -> Cells:
        found, compared = [], False
        for name, (geometry, batch, network) in workloads.NETWORKS.items():
            row = run.row(name)
            best = row.speedup("inference_ms")
            fastest = {peer for peer in row.peers if best and row.speedup("inference_ms", peer) == best}
            compared |= bool(fastest)
            cells = (format_cell(row, key, decimals=2 if row.figure(key) < 10 else 1) for key in figures.values())
            sites = f"`{geometry}`" + (f", batch {batch}" if batch > 1 else "")
            found.append([NETWORK_TITLES[network], sites, format_names(fastest), format_sites(row), *cells])
        if not compared:
            raise Missing("peers")
        return found

    table.add(rows, workloads.NETWORKS)
    return table.markdown(["Network", "Geometry", "Faster peer", "Sites", *figures], labels=3)


def dense(table: Table) -> str:
    columns: Columns = {
        "Forward, µs": ("forward_us", None),
        "Channels last, µs": ("channels_last_us", None),
        "Gradients, µs": ("backward_us", None),
        "Eager, µs": ("eager_us", None),
    }

    def means(run: Run, title: str, layers: dict[str, workloads.Dense]) -> list[str]:
        found = (run.mean(_having(key, layers), key) for key, _ in columns.values())
        return [f"**Mean of {title}**", "", *(f"**{format_ratio(mean)}**" for mean in found)]

    def rows(run: Run) -> Cells:
        found = []
        for title, layers in ("the small", workloads.DENSE_SMALL), ("the large", workloads.DENSE_LARGE):
            for name, layer in layers.items():
                figures = (key if name in _having(key, layers) else None for key, _ in columns.values())
                cells = (format_cell(run.row(name), key, decimals=1) if key else "" for key in figures)
                found.append([name, _dense_layer(layer), *cells])
            found.append(means(run, title, layers))
        return [*found, means(run, "all", DENSE)]

    table.add(rows, sparse=False)
    return table.markdown(["Case", "Layer", *columns], labels=2)


def tiled(table: Table) -> str:
    def parts(sides: Sequence[int]) -> str:
        equal = len(sides) > 1 and len(set(sides)) == 1
        return f"{len(sides)} {TIMES_SIGN} {sides[0]}" if equal else " + ".join(map(str, sides))

    def cells(row: Row) -> list[str]:
        return [format_cell(row, key, decimals=int(row.figure(key) < 100)) for key in ("forward_us", "eager_us")]

    def rows(run: Run) -> Cells:
        run.speedups(workloads.TILED, "eager_us")  # A run without peers does not fill this table.
        return [[name, "; ".join(map(parts, sizes)), *cells(run.row(name))] for name, sizes in workloads.TILED.items()]

    table.add(rows, sparse=False)
    return table.markdown(["Case", "Rows; columns; depth", "Device, µs", "Eager, µs"], labels=2)


def cpu_speedups(table: Table) -> str:
    def add(title: str, cases: Iterable[str], figure: str, peer: str | None = None) -> None:
        def rows(run: Run) -> Cells:
            name, speedup = min(run.speedups(cases, figure, peer).items(), key=lambda entry: entry[1])
            return [[title, format_ratio(run.mean(cases, figure, peer)), format_ratio(speedup), name]]

        table.add(rows, device_type="cpu", dtype="fp32")

    add("Submanifold forward", workloads.CPU_SUBMANIFOLD, "forward_ms", "pytorch")
    add("Dense forward", DENSE, "forward_us")
    add("Dense forward, channels last", _having("channels_last_us", DENSE), "channels_last_us")
    add("Tiled products", workloads.TILED, "eager_us")
    return table.markdown(["Work", "Mean", "Worst", "Worst case"])


def cpu_figures(table: Table) -> str:
    wide = [name for name, layer in workloads.CPU_SUBMANIFOLD.items() if layer.c_in >= 64]

    def rate(run: Run, figure: str) -> str:
        found = [1e3 * run.row(name).figure(figure) for name in wide]
        return f"{min(found):.0f} to {max(found):.0f}"

    def rates(run: Run) -> Cells:
        product = f"{1e3 * run.costs.figure('matmul_tflops'):.0f}"
        passes = f"Forward {rate(run, 'forward_tflops')}, backward {rate(run, 'backward_tflops')}"
        return [
            ["Useful GFLOP/s", "`--passes all --cases '*-64' '*-128'`", f"{passes}; a square `torch.mm`, {product}"]
        ]

    def growth(run: Run) -> Cells:
        few, many = workloads.CPU_SCALING
        forward, map = (_growth(run, few, many, figure) + TIMES_SIGN for figure in ("forward_ms", "map_ms"))
        title = f"Growth in time from {format_sites(run.row(few))} sites to ten times as many"
        return [[title, "`--suites scaling`", f"Forward {forward}, map {map}"]]

    def encoder(run: Run) -> Cells:
        name = "lidar-encoder-single"
        plain, fused = (
            f"{run.row(name).figure(key) / 1e3:.2f} s ({format_ratio(run.speedups([name], key, 'spconv')[name])})"
            for key in ("inference_ms", "fused_ms")
        )
        arguments = f"`--suites networks --cases {name} --peers spconv`"
        return [["BEVFusion's encoder beside spconv's CPU wheel", arguments, f"{plain}, or fused {fused}"]]

    for build in rates, growth, encoder:
        table.add(build, device_type="cpu", dtype="fp32")
    return table.markdown(["Measure", "Arguments after `--device cpu`", "Figure"], labels=3)


def geometry(_: Table) -> str:
    lines = ["| Geometry | Kind | Sites | Sites after each halving | Taps a site | Taps after each halving |"]
    lines.append("|---|---|--:|--:|--:|--:|")
    for name, kinds in json.loads(density.SAVED.read_bytes()).items():
        for kind, figures in kinds.items():
            rows, taps = [f"{n:,}" for n in figures["rows"]], [f"{n:.1f}" for n in figures["taps"]]
            cells = f"`{name}`", kind, rows[0], "; ".join(rows[1:]), taps[0], "; ".join(taps[1:])
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def whole_programs(_: Table) -> str:
    saved = json.loads(programs.SAVED.read_bytes())
    lines = ["| Program | Peer, ms | Eager, ms | Compiled, ms | Peak of each, MiB | First compiled call, s |"]
    lines.append("|---|--:|--:|--:|--:|--:|")
    for name, title in programs.TITLES.items():
        peer, eager, compiled = (saved["cases"][name][library] for library in programs.LIBRARIES)
        times = (f"{ours['ms']:.2f} ({format_ratio(peer['ms'] / ours['ms'])})" for ours in (eager, compiled))
        peaks = "; ".join(f"{figures['peak_mib']:.0f}" for figures in (peer, eager, compiled))
        lines.append(f"| {title} | {peer['ms']:.2f} | {' | '.join(times)} | {peaks} | {compiled['first_call_s']:.0f} |")
    source = "Measured on {device}: PyTorch {torch}, commit {commit}, {geometry}.".format_map(saved["setup"])
    return "\n".join([*lines, "", source])


TABLES: dict[str, Callable[[Table], str]] = {
    table.__name__: table
    for table in (
        *(geometry, submanifold, peers, sm80, precisions, costs, scaling, strided),
        *(depthwise, networks, whole_programs, dense, tiled, cpu_speedups, cpu_figures),
    )
}


def _growth(run: Run, few: str, many: str, figure: str) -> str:
    def per_row(name: str) -> float:
        return run.row(name).figure(figure) / run.row(name).figure("rows")

    return f"{10 * per_row(many) / per_row(few):.1f}"


def _having(figure: str, layers: dict[str, workloads.Dense]) -> list[str]:
    """PyTorch has no channels-last layout for one dimension."""
    return [name for name, layer in layers.items() if figure != "channels_last_us" or len(layer.input) > 3]


def _dense_layer(layer: workloads.Dense) -> str:
    options = {"s": layer.stride, "d": layer.dilation, "g": layer.groups}
    kernel = " ".join([f"k{layer.kernel}", *(f"{letter}{value}" for letter, value in options.items() if value > 1)])
    return f"{format_shape(layer.input)} → {layer.c_out}, {kernel}" + (
        "" if layer.dtype == "fp16" else f", {layer.dtype}"
    )
