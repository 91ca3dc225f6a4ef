"""Times one program on one library. That takes a process of its own, as the adapters replace the peers' modules."""

import statistics
from pathlib import Path

import torch

import tapconv
import tapconv.compat
from benchmarks import geometry
from benchmarks.internals import batch_ms
from benchmarks.programs import models

_WARM_UPS, _CALLS = 2, 10


def measure(name: str, library: str, clones: Path, voxels: Path | None) -> dict[str, float]:
    if library != "peer":
        tapconv.compat.install("spconv", "flex_gemm")
    device = torch.device("cuda")
    kind, task = name.split("-")
    training = task == "step"

    def coordinates(scan: str, batch: int) -> torch.Tensor:
        return torch.from_numpy(geometry.coordinates(geometry.load(scan, voxels), batch)).to(device)

    torch.manual_seed(0)
    model, call = getattr(models, kind)(clones / models.CLONES[kind][0], coordinates, training)
    if library == "compiled":
        model = tapconv.compile(model)

    @torch.set_grad_enabled(training)
    def work() -> None:
        output = call(model)
        if training:
            model.zero_grad()
            output.float().square().mean().backward()

    first = batch_ms(work, device)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    times = [batch_ms(work, device) for _ in range(_WARM_UPS + _CALLS)]
    peak = torch.cuda.max_memory_allocated() - held
    return {"ms": statistics.median(times[_WARM_UPS:]), "first_call_s": first / 1e3, "peak_mib": peak / 2**20}
