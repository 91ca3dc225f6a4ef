"""What is measured of one library on one case.

forward_ms, backward_ms  With the map built: the lower of back-to-back wall time and summed kernel time.
*_tflops                 Those passes' useful work per second: the products of the pairs in the map, and no zeros.
map_ms                   Wall time from coordinates to all that forward needs, created sites included.
training_map_ms          The same, to all that forward and backward need.
inference_ms             Wall time of a network from coordinates, eager, without gradients.
fused_ms                 The same through `tapconv.fuse`, for tapconv alone, and set against the peers' inference_ms.
step_ms                  Wall time of sites, maps, forward and all gradients, eager.
step_kernels_ms          That step's summed kernel time; `step_kernels` lists it by kernel.
peak_mib                 That step's peak allocation above its inputs.
first_call_ms            The first run of the case, with any compiling and tuning. It is in no other figure.

The depthwise suite has forward_ms, input_grad_ms and weight_grad_ms instead, each the summed kernel time of one pass.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from benchmarks.internals import Work, batch_ms, wall_ms, worst_errors
from benchmarks.peers.base import Library, Tapconv
from benchmarks.suites.deployed import deployed
from benchmarks.suites.model import Model
from benchmarks.suites.problems import Problem, in_order

PROFILED_CALLS = 10
Figures = dict[str, Any]


class Layer:
    """One library's way of running a problem."""

    def __init__(self, library: Library, problem: Problem) -> None:
        self.adapter, self.problem = library, problem
        self._step = library.layer(problem.conv, problem.weight, problem.bias, 0)

    def __call__(self, x: Any = None) -> Any:
        """Without `x`, starts from coordinates, as a network's first layer does."""
        return self._step(self.input() if x is None else x, None)

    def input(self) -> Any:
        return self.adapter.tensor(self.problem.features, self.problem.sites)

    def training_step(self) -> object:
        return self.problem.gradients(self().features)

    def errors(self, expected: Sequence[Tensor]) -> dict[str, float]:
        y = self()
        output = in_order(y.features, self.adapter.coords(y), self.problem.output.coords)
        return worst_errors((output, *(self.problem.gradients(output) if len(expected) > 1 else ())), expected)


def measure_layer(layer: Layer, expected: Sequence[Tensor], training: bool) -> Figures:
    problem, device = layer.problem, layer.problem.device
    with torch.set_grad_enabled(training):
        figures: Figures = {"first_call_ms": batch_ms(layer.training_step if training else layer, device)}
        figures["errors"] = layer.errors(expected)
        if build_map := layer.adapter.map_builder(problem, training=False):
            figures["map_ms"] = wall_ms(build_map, device)
        if training and (build_map := layer.adapter.map_builder(problem, training=True)):
            figures["training_map_ms"] = wall_ms(build_map, device)
        y = layer(x := layer.input())

    flops = 2 * problem.pairs * problem.conv.c_in * problem.conv.c_out
    if (mapped := layer.adapter.with_map(problem.conv, x, y)) is not None:
        with torch.no_grad():
            figures |= _pass_times("forward", lambda: layer(mapped), device)
        figures["forward_tflops"] = flops / figures["forward_ms"] / 1e9
    if training:
        figures |= _pass_times("backward", lambda: problem.gradients(y.features, keep_graph=True), device)
        figures["backward_tflops"] = 2 * flops / figures["backward_ms"] / 1e9
        figures |= _step_figures(layer.training_step, device)
    return figures


def measure_passes(layer: Layer) -> Figures:
    problem, device = layer.problem, layer.problem.device
    figures: Figures = {"errors": layer.errors(problem.expected(training=True))}
    x = layer.input()

    def device_ms(work: Work) -> float:
        wall = wall_ms(work, device, batches=1)
        return sum(kernel_times(work, device).values()) or wall

    def gradient_ms(wanted: Tensor) -> float:
        for operand in problem.operands:
            operand.requires_grad_(operand is wanted)
        output = layer(x).features
        return device_ms(lambda: torch.autograd.grad(output, wanted, problem.output_grad, retain_graph=True))

    with torch.no_grad():
        figures["forward_ms"] = device_ms(lambda: layer(x))
    return figures | {"input_grad_ms": gradient_ms(problem.features), "weight_grad_ms": gradient_ms(problem.weight)}


@torch.no_grad()
def infer(model: Model) -> Any:
    """A first pass sets the batch norms' statistics. Without them the deep layers would fade, and escape the check."""
    model.state.train()
    model()
    model.state.eval()
    return model()


def measure_network(model: Model, expected: Any, training: bool) -> Figures:
    """Rounding errors grow from layer to layer, so the output's is given in the mean and per root of their number."""
    device = next(model.state.parameters()).device
    model.state.requires_grad_(False)  # FlexGEMM looks at this and not at the mode.
    figures: Figures = {"first_call_ms": batch_ms(torch.no_grad()(model.__call__), device)}

    def error(y: Any) -> float:
        output = in_order(y.features, model.adapter.coords(y), expected.coords).to(expected.features.device)
        return float((output - expected.features).norm() / expected.features.norm()) / math.sqrt(model.convolutions)

    y = infer(model)
    figures["errors"] = {"output": error(y)}
    with torch.no_grad():
        figures["inference_ms"] = wall_ms(model, device)
        if isinstance(model.adapter, Tapconv):
            fused = deployed(model)
            figures["errors"]["fused output"] = error(fused())
            figures["fused_ms"] = wall_ms(fused, device)
    if not training:
        return figures

    parameters = list(model.state.train().requires_grad_().parameters())
    output_grad = torch.randn_like(y.features) / len(y.features)
    return figures | _step_figures(lambda: torch.autograd.grad(model().features, parameters, output_grad), device)


def _step_figures(step: Work, device: torch.device) -> Figures:
    figures: Figures = {"step_ms": wall_ms(step, device)}
    if device.type == "cuda":
        figures["peak_mib"] = _peak_mib(step)
    if kernels := kernel_times(step, device):
        figures |= {"step_kernels_ms": sum(kernels.values()), "step_kernels": kernels}
    return figures


def _pass_times(name: str, work: Work, device: torch.device) -> dict[str, float]:
    wall = wall_ms(work, device)
    kernels = kernel_times(work, device)
    return {f"{name}_ms": min(wall, sum(kernels.values())) if kernels else wall, f"{name}_wall_ms": wall}


def kernel_times(work: Work, device: torch.device) -> dict[str, float]:
    """Milliseconds per call in each GPU kernel, copy and fill. Empty where there is no GPU to profile.

    Where two overlap, the time counts once, for the one that started first.
    """
    if device.type != "cuda":
        return {}
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(PROFILED_CALLS):
            work()
        torch.cuda.synchronize()
    launches = defaultdict(list)
    events = (event for event in profiler.events() or () if event.device_type.name == "CUDA")
    busy_until = -math.inf
    for start, end, name in sorted((event.time_range.start, event.time_range.end, event.name) for event in events):
        launches[name].append(max(end - max(start, busy_until), 0) / 1e3)
        busy_until = max(busy_until, end)
    # The profiler can lose a few records, which would flatter a plain sum.
    return {name: statistics.fmean(ms) * math.ceil(len(ms) / PROFILED_CALLS) for name, ms in launches.items()}


def _peak_mib(work: Work) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 2**20
