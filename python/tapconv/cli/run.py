"""`tapconv run`: from a scan to a small network's gradients, timed and checked."""

import itertools
from pathlib import Path

import torch

import tapconv
from tapconv import SparseTensor, _measure, _reference
from tapconv._table import format_table
from tapconv.cli.sweep import generate_sweep
from tapconv.cli.voxel_size import choose_voxel_size, count_pairs
from tapconv.nn import SubmanifoldConv3d
from tapconv.scans import read_points

WIDTHS = (16, 32, 64, 64)
BATCHES = 3


def run(
    scan: Path | None, voxel_size: float | None, device_option: str | None, dtype: str | None, columns: int | None
) -> None:
    device = _measure.choose_device(device_option)
    dtype = dtype or _measure.DEFAULT_PRECISIONS[device.type]
    precision = _measure.PRECISIONS[dtype]
    torch.manual_seed(0)

    x = _load(scan, voxel_size, columns, device)
    x = x.with_features(_standardize(x.features).to(precision.dtype))
    _say("Device", f"{device} ({_measure.device_name(device)}), {dtype}")

    widths = itertools.pairwise((x.features.shape[1], *WIDTHS))
    layers = [SubmanifoldConv3d(c_in, c_out, 3).to(device, precision.dtype) for c_in, c_out in widths]
    # Handing each backward call to autograd's thread would cost more than these layers do on a GPU.
    with precision.switches(), torch.autograd.set_multithreading_enabled(False):
        inputs = _time_layers(layers, x)
        _time_step(layers, x)
        _check_layer(layers[1], inputs[1], precision.tolerance)


def _load(scan: Path | None, voxel_size: float | None, columns: int | None, device: torch.device) -> SparseTensor:
    points = generate_sweep() if scan is None else read_points(scan, origin="corner", columns=columns)
    invalid = int((~points[:, :3].isfinite().all(dim=1)).sum())
    if invalid == len(points):
        raise ValueError(f"{scan}: no point has a finite position")
    _say(
        "Scan",
        f"{scan or 'a generated LiDAR sweep'}: {len(points):,} points of {points.shape[1]} values"
        + (f", {invalid:,} without a position" if invalid else ""),
    )

    points = points.to(device)
    voxel_size = voxel_size or choose_voxel_size(points)
    x, _ = tapconv.voxelize(points, voxel_size)
    sites, grid = len(x.coords), " x ".join(map(str, x.spatial_shape))
    _say("Voxels", f"size {voxel_size:g}, grid {grid}: {sites:,} sites with {count_pairs(x) / sites:.1f} of 27 taps")
    return x


def _standardize(features: torch.Tensor) -> torch.Tensor:
    """Brings metres, intensities and colours to one scale, which fp16 can hold."""
    values = features.double().nan_to_num(0, 0, 0)
    return (values - values.mean(dim=0)) / values.std(dim=0, correction=0).clamp(min=1e-12)


def _activate(x: SparseTensor) -> SparseTensor:
    return x.with_features(torch.nn.functional.layer_norm(x.features, x.features.shape[1:]).relu())


def _operands(layer: SubmanifoldConv3d, x: SparseTensor) -> tuple[torch.Tensor, ...]:
    return (x.features, *layer.parameters())


def _time_layers(layers: list[SubmanifoldConv3d], x: SparseTensor) -> list[SparseTensor]:
    """Prints each layer's times with the map built, and returns each layer's input."""
    inputs, rows = [], []
    for number, layer in enumerate(layers, 1):
        inputs.append(x.with_features(x.features.detach().requires_grad_()))
        rows.append([str(number), *_time_layer(layer, inputs[-1])])
        with torch.no_grad():
            x = _activate(layer(x))
    header = ["layer", "channels", "sites", "forward ms", "GFLOP/s", "backward ms", "GFLOP/s"]
    print(f"\n{format_table(header, rows, labels=2)}\n")
    return inputs


def _time_layer(layer: SubmanifoldConv3d, x: SparseTensor) -> list[str]:
    output = layer(x).features
    output_grad = torch.randn_like(output)
    c_in, c_out = x.features.shape[1], output.shape[1]
    useful_flops = 2 * count_pairs(x) * c_in * c_out

    def backward() -> object:
        return torch.autograd.grad(output, _operands(layer, x), output_grad, retain_graph=True)

    cells = [f"{c_in} -> {c_out}", f"{len(output):,}"]
    for work, products in ((lambda: layer(x), 1), (backward, 2)):
        ms = _measure.wall_ms(work, output.device, BATCHES)
        cells += [f"{ms:.3f}", f"{products * useful_flops / ms / 1e6:,.1f}"]
    return cells


def _time_step(layers: list[SubmanifoldConv3d], x: SparseTensor) -> None:
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    output_grad = torch.randn(len(x.features), WIDTHS[-1]).to(x.features)

    def step() -> object:
        y = SparseTensor(x.features, x.coords, x.spatial_shape)  # New sites, so that the map is built again.
        for layer in layers:
            y = _activate(layer(y))
        return torch.autograd.grad(y.features, parameters, output_grad)

    ms = _measure.wall_ms(step, x.features.device, BATCHES)
    _say("Step", f"{ms:.2f} ms for the map, then forward and backward through all layers with layer_norm and ReLU")


def _check_layer(layer: SubmanifoldConv3d, x: SparseTensor, tolerance: float) -> None:
    output = layer(x).features
    output_grad = torch.randn_like(output)
    operands = _operands(layer, x)
    results = (output, *torch.autograd.grad(output, operands, output_grad))
    map = _reference.submanifold_map(_reference.Sites(x.coords, x.spatial_shape), layer.kernel_size, layer.dilation)
    expected = _measure.reference_results(map, operands, output_grad)
    errors = _measure.worst_errors(results, expected)
    for name, error in errors.items():
        if not error <= tolerance:
            raise RuntimeError(f"check failed: {name} differs from float64 by {error:.1e}, more than {tolerance:.0e}")
    _say("Check", f"passed: a layer's output and gradients are within {max(errors.values()):.1e} of float64")


def _say(label: str, text: str) -> None:
    print(f"{label:<8}{text}", flush=True)
