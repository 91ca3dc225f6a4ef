"""`tapconv run net.tap SCAN`: a network's nodes, its memory, and each node's time on a scan."""

import statistics
import time
from pathlib import Path

import torch
from torch import Tensor

import tapconv
from tapconv import _core
from tapconv._network.file import MAGIC
from tapconv._network.load import shape_in_frame
from tapconv._testing import measure
from tapconv._testing.replay import Replay
from tapconv._testing.table import format_table
from tapconv.cli.run import say
from tapconv.cli.sweep import generate_sweep
from tapconv.cli.voxel_size import choose_voxel_size
from tapconv.scans import read_points

FRAMES = 3


def is_network(path: Path) -> bool:
    if path.suffix.lower() == ".tap" or not path.is_file():
        return path.suffix.lower() == ".tap"
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def run(path: Path, scan: Path | None, voxel_size: float | None, device: str | None, columns: int | None) -> None:
    network = tapconv.load(path, measure.choose_device(device))
    engine = network._engine
    if voxel_size and len(engine.inputs) == 1:
        raise ValueError(f"{path} voxelises its points itself, so --voxel-size does not apply")
    say("Network", f"{path}: {len(engine.nodes)} nodes; capacities {', '.join(f'{n:,}' for n in network.max_sites)}")
    say(
        "Memory",
        f"{engine.weight_bytes / 2**20:,.1f} MiB of weights, {engine.workspace_bytes / 2**20:,.1f} MiB of workspace",
    )
    say("Device", f"{network.device} ({measure.device_name(network.device)})")

    points = generate_sweep() if scan is None else read_points(scan, columns=columns)
    say("Scan", f"{scan or 'a generated LiDAR sweep'}: {len(points):,} points of {points.shape[1]} values")
    given = (points,) if len(engine.inputs) == 1 else _voxels(points, engine.inputs[1], voxel_size)
    inputs = tuple(tensor.to(network.device) for tensor in (_fitted(given[0], engine.inputs[0]), *given[1:]))

    outputs, level_rows = network._result(network._enqueue(inputs))
    rows = [
        [
            node.name,
            node.kind,
            _dtype(node),
            _shape(shape_in_frame(node, level_rows)),
            f"{node.shape[0]:,}" if node.level >= 0 else "",
            f"{ms:.3f}",
        ]
        for node, ms in zip(engine.nodes, _time_nodes(network, inputs), strict=True)
    ]
    print(f"\n{format_table(['node', 'kind', 'dtype', 'shape', 'capacity', 'ms'], rows, labels=3)}\n")
    for info, output in zip(engine.outputs, outputs, strict=True):
        faults = int((~output.isfinite()).sum())
        say(
            "Output",
            f"{info.name}: {_dtype(info)} {_shape(list(output.shape))}" + f", {faults:,} not finite" * (faults > 0),
        )
    ms = measure.wall_ms(lambda: engine.result(network._enqueue(inputs)), network.device, FRAMES)
    say("Frame", f"{ms:.2f} ms for the whole network, sites and maps included")
    if network.device.type == "cuda":
        ms = measure.wall_ms(Replay(network, inputs).launch, network.device, FRAMES)
        say("Graph", f"{ms:.2f} ms as one replay of a CUDA graph")


def _voxels(points: Tensor, coords: _core.NodeInfo, voxel_size: float | None) -> tuple[Tensor, Tensor]:
    """The file does not say how its voxels were made, so these are of the scan's middle, and only good for timing."""
    grid = coords.grid
    points = points[points[:, :3].isfinite().all(dim=1)]
    if len(grid) != 3:
        raise ValueError(f"a scan can only be voxelised for a network with three axes, not for the grid {grid}")
    if not len(points):
        raise ValueError("no point of the scan has a finite position")
    order = "zyx" if grid[0] < grid[2] else "xyz"  # The height is the shortest side.
    voxel_size = voxel_size or choose_voxel_size(points)
    x, _ = tapconv.voxelize(points, voxel_size)
    positions = x.coords[:, [1 + "xyz".index(axis) for axis in order]]
    extents = positions.new_tensor(grid)
    beyond = (positions.amax(0) + 1 - extents).clamp(min=0)
    positions = positions - (positions.median(0).values - extents // 2).clamp(min=0).minimum(beyond)
    inside = ((positions >= 0) & (positions < extents)).all(dim=1)
    say(
        "Voxels", f"size {voxel_size:g}, as {order}: {int(inside.sum()):,} of {len(x):,} lie in the grid {_shape(grid)}"
    )
    return x.features[inside], torch.nn.functional.pad(positions[inside], (1, 0))


def _fitted(values: Tensor, info: _core.NodeInfo) -> Tensor:
    columns, given = info.shape[1], values.shape[1]
    if columns != given:
        say(
            "Input",
            f"the network takes {columns} values, so "
            + ("zeros are added" if columns > given else "the rest are left out"),
        )
    return torch.nn.functional.pad(values, (0, columns - given)).to(info.dtype)


def _time_nodes(network: tapconv.Network, inputs: tuple[Tensor, ...]) -> list[float]:
    """Each node's median time. It waits after every node, which a whole frame does not."""
    times: dict[int, list[float]] = {}
    start = 0.0

    def after_node(index: int) -> None:
        nonlocal start
        measure.synchronize(network.device)
        times.setdefault(index, []).append((time.perf_counter() - start) * 1e3)
        start = time.perf_counter()

    for _ in range(FRAMES):
        measure.synchronize(network.device)
        start = time.perf_counter()
        network._enqueue(inputs, after_node=after_node)
    return [statistics.median(each) for each in times.values()]


def _dtype(info: _core.NodeInfo) -> str:
    return str(info.dtype).removeprefix("torch.")


def _shape(extents: list[int]) -> str:
    return " x ".join(f"{extent:,}" for extent in extents)
