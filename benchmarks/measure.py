"""What is measured of one library on one problem.

forward_ms, backward_ms  With the map built: the lower of back-to-back wall time and summed kernel time.
map_ms                   Wall time from coordinates to all that forward needs.
step_ms                  Wall time of map, forward and all three gradients, eager.
step_kernels_ms          That step's summed kernel time; `step_kernels` lists it by kernel.
peak_mib                 That step's peak allocation above its inputs.
first_call_ms            The first run of the problem, with any compiling and tuning. It is in no other figure.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.libraries import Library
from tapconv._measure import Work, batch_ms, wall_ms, worst_errors

PROFILED_CALLS = 10


def measure(library: Library, expected: Sequence[torch.Tensor], training: bool) -> dict[str, Any]:
    problem, device = library.problem, library.problem.device

    def step() -> tuple[torch.Tensor, ...]:
        output = library.from_coordinates()
        return (output, *problem.gradients(output)) if training else (output,)

    # Handing each backward call to autograd's thread costs more than a small layer does, and varies widely.
    with torch.autograd.set_multithreading_enabled(False), torch.set_grad_enabled(training):
        figures: dict[str, Any] = {"first_call_ms": batch_ms(step, device)}
        figures["errors"] = worst_errors(step(), expected)

        if build_map := library.map_builder():
            figures["map_ms"] = wall_ms(build_map, device)
        forward = library.with_map()
        with torch.no_grad():
            figures |= _pass_times("forward", forward, device)
        if not training:
            return figures

        output = forward()
        figures |= _pass_times("backward", lambda: problem.gradients(output, keep_graph=True), device)
        figures["step_ms"] = wall_ms(step, device)
        if device.type == "cuda":
            figures["peak_mib"] = _peak_mib(step)
            if kernels := _kernel_times(step):
                figures |= {"step_kernels_ms": sum(kernels.values()), "step_kernels": kernels}
        return figures


def _pass_times(name: str, work: Work, device: torch.device) -> dict[str, float]:
    wall = wall_ms(work, device)
    kernels = _kernel_times(work) if device.type == "cuda" else {}
    return {f"{name}_ms": min(wall, sum(kernels.values())) if kernels else wall, f"{name}_wall_ms": wall}


def _kernel_times(work: Work) -> dict[str, float]:
    """Milliseconds per call in each GPU kernel, copy and fill. Empty where the GPU cannot be profiled."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(PROFILED_CALLS):
            work()
        torch.cuda.synchronize()
    launches = defaultdict(list)
    for event in profiler.events() or ():
        if event.device_type.name == "CUDA":
            launches[event.name].append(event.time_range.elapsed_us() / 1e3)
    # The profiler can lose a few records, which would flatter a plain sum.
    return {name: statistics.fmean(ms) * math.ceil(len(ms) / PROFILED_CALLS) for name, ms in launches.items()}


def _peak_mib(work: Work) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 2**20
