"""`tapconv run`: from a scan to a small U-Net's gradients, timed and checked."""

import copy
from pathlib import Path
from typing import Any, NamedTuple

import torch

import tapconv
from tapconv import SparseTensor
from tapconv._backends.metal import guard
from tapconv._grid import Geometry
from tapconv._ops import maps
from tapconv._testing import measure, reference
from tapconv._testing.table import format_table
from tapconv.cli.sweep import generate_sweep
from tapconv.cli.unet import UNet
from tapconv.cli.voxel_size import choose_voxel_size, count_pairs
from tapconv.nn import SparseConvTranspose3d, SubmanifoldConv3d
from tapconv.scans import read_points
from tapconv.scans.records import plausible

WIDTHS = (16, 32, 64)
BATCHES = 3


class _Call(NamedTuple):
    """A convolution with the arguments that it has in the network."""

    layer: Any
    x: SparseTensor
    onto: tuple[SparseTensor, ...]

    def run(self) -> SparseTensor:
        y: SparseTensor = self.layer(self.x, *self.onto)
        return y

    @property
    def operands(self) -> tuple[torch.Tensor, ...]:
        return (self.x.features, self.layer.weight, self.layer.bias)

    @property
    def geometry(self) -> Geometry | None:
        """None for a submanifold layer."""
        layer = self.layer
        if isinstance(layer, SubmanifoldConv3d):
            return None
        transposed = isinstance(layer, SparseConvTranspose3d)
        return Geometry(layer.kernel_size, layer.stride, layer.padding, layer.dilation, transposed)


def run(
    scan: Path | None, voxel_size: float | None, device_option: str | None, dtype: str | None, columns: int | None
) -> None:
    device = measure.choose_device(device_option)
    dtype = dtype or measure.DEFAULT_PRECISIONS[device.type]
    precision = measure.PRECISIONS[dtype]
    torch.manual_seed(0)

    x = _load(scan, voxel_size, columns, measure.reference_device(device))  # Points may be float64.
    x = x.with_features(_standardize(x.features).to(precision.dtype)).to(device)
    say("Device", f"{device} ({measure.device_name(device)}), {dtype}")

    network = UNet(x.features.shape[1], WIDTHS).to(device, precision.dtype)
    # Handing each backward call to autograd's thread would cost more than these layers do on a GPU.
    with precision.switches(), torch.autograd.set_multithreading_enabled(False):
        calls = _record_calls(network, x)
        _time_network(network, x, calls)
        if measure.uses_metal(device):  # Nobody has measured which of the two is the faster.
            exceptions = f", but of the fallback for {', '.join(guard.refusals())}" * bool(guard.refusals())
            print(f"\nThose times are of the Metal kernels{exceptions}. These are of the pytorch back end:")
            with measure.falling_back():
                _time_network(network, x, calls)
        bottom = len(calls) // 2  # One layer of each kind meets there, and the reference is quickest.
        error = max(_check_layer(call, precision.tolerance) for call in calls[bottom - 1 : bottom + 2])
    say("Check", f"passed: the outputs and gradients of one layer of each kind are within {error:.1e} of float64")


def _load(scan: Path | None, voxel_size: float | None, columns: int | None, device: torch.device) -> SparseTensor:
    points = generate_sweep() if scan is None else read_points(scan, origin="corner", columns=columns)
    invalid = int((~points[:, :3].isfinite().all(dim=1)).sum())
    if invalid == len(points):
        raise ValueError(f"{scan}: no point has a finite position")
    if not plausible(points[:, :3].numpy()):
        raise ValueError(f"{scan}: the positions are beyond 1e12 or within 1e-12 of each other: the file is damaged")
    say(
        "Scan",
        f"{scan or 'a generated LiDAR sweep'}: {len(points):,} points of {points.shape[1]} values"
        + (f", {invalid:,} without a position" if invalid else ""),
    )

    points = points.to(device)
    voxel_size = voxel_size or choose_voxel_size(points)
    x, _ = tapconv.voxelize(points, voxel_size, dtype=points.dtype)
    sites, grid = len(x.coords), " x ".join(map(str, x.spatial_shape))
    say("Voxels", f"size {voxel_size:g}, grid {grid}: {sites:,} sites with {count_pairs(x) / sites:.1f} of 27 taps")
    return x


def _standardize(features: torch.Tensor) -> torch.Tensor:
    """Brings metres, intensities and colours to one scale, which fp16 can hold."""
    values = features.double().nan_to_num(0, 0, 0)
    return (values - values.mean(dim=0)) / values.std(dim=0, correction=0).clamp(min=1e-12)


def _record_calls(network: UNet, x: SparseTensor) -> list[_Call]:
    calls = []

    def record(layer: torch.nn.Module, arguments: tuple[SparseTensor, ...]) -> None:
        x = arguments[0]
        calls.append(_Call(layer, x.with_features(x.features.detach().requires_grad_()), arguments[1:]))

    hooks = [layer.register_forward_pre_hook(record) for layer in network.modules() if hasattr(layer, "weight")]
    with torch.no_grad():
        network(x)
    for hook in hooks:
        hook.remove()
    return calls


def _time_network(network: UNet, x: SparseTensor, calls: list[_Call]) -> None:
    header = ["layer", "channels", "sites", "forward ms", "GFLOP/s", "backward ms", "GFLOP/s"]
    print(f"\n{format_table(header, list(map(_time_layer, calls)), labels=2)}\n")
    _time_step(network, x)


def _time_layer(call: _Call) -> list[str]:
    """A row of the table: the layer's times with its map built."""
    x, y, geometry = call.x, call.run(), call.geometry
    output_grad = torch.randn_like(y.features)
    if geometry is None:
        kind, pairs = "submanifold", count_pairs(x)
    else:
        kind = "inverse" if geometry.transposed else "strided"
        map = x.sites._map_onto(y.sites, geometry, reversible=True, channelwise=False)
        pairs = maps.count_pairs(map)
    c_in, c_out = x.features.shape[1], y.features.shape[1]

    def backward() -> object:
        return torch.autograd.grad(y.features, call.operands, output_grad, retain_graph=True)

    cells = [kind, f"{c_in} -> {c_out}", f"{len(y.sites):,}"]
    for work, products in ((call.run, 1), (backward, 2)):
        ms = measure.wall_ms(work, output_grad.device, BATCHES)
        cells += [f"{ms:.3f}", f"{products * 2 * pairs * c_in * c_out / ms / 1e6:,.1f}"]
    return cells


def _time_step(network: UNet, x: SparseTensor) -> None:
    parameters = list(network.parameters())
    output_grad = torch.randn(len(x.features), WIDTHS[0]).to(x.features)

    def step() -> object:
        fresh = SparseTensor._on(copy.copy(x.sites), x.features)  # New sites, so that everything is built again.
        return torch.autograd.grad(network(fresh).features, parameters, output_grad)

    ms = measure.wall_ms(step, x.features.device, BATCHES)
    say("Step", f"{ms:.2f} ms for the sites and maps, then forward and backward through the whole U-Net")


def _check_layer(call: _Call, tolerance: float) -> float:
    """Returns the worst error."""
    y = call.run()
    output_grad = torch.randn_like(y.features)
    results = (y.features, *torch.autograd.grad(y.features, call.operands, output_grad))
    device = measure.reference_device(y.device)
    input, output = (reference.Sites(tensor.coords.to(device), tensor.spatial_shape) for tensor in (call.x, y))
    if call.geometry is None:
        map = reference.submanifold_map(input, call.layer.kernel_size, call.layer.dilation)
    else:
        map = reference.conv_map(input, output, call.geometry)
    errors = measure.worst_errors(results, measure.reference_results(map, call.operands, output_grad))
    for name, error in errors.items():
        if not error <= tolerance:
            raise RuntimeError(f"check failed: {name} differs from float64 by {error:.1e}, more than {tolerance:.0e}")
    return max(errors.values())


def say(label: str, text: str) -> None:
    print(f"{label:<8}{text}", flush=True)
