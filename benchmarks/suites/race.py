"""Timing several libraries in turns, so that a GPU's falling clock or a busy host costs them all the same."""

import contextlib
import functools
import statistics
from collections.abc import Iterator

import torch

from benchmarks.internals import Precision, Work, batch_ms

ROUNDS = 5
MOST_CALLS_PER_GRAPH = 20
GRAPH_MS = 1
EAGER_BATCH_MS = 10
REPLAYED_BATCH_MS = 3


@contextlib.contextmanager
def conditions(device: torch.device, precision: Precision) -> Iterator[None]:
    """Lets cuDNN tune, on a stream that can be captured: a backward pass runs on the stream of its forward pass."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.synchronize()
            stack.enter_context(torch.cuda.stream(_side_stream()))
            stack.enter_context(torch.backends.cudnn.flags(True, benchmark=True, allow_tf32=precision.allow_tf32))
        yield


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


class Runner:
    """Batches of calls to work that has run before. Replaying a graph of several calls leaves out the host's time."""

    def __init__(self, work: Work, device: torch.device, replayed: bool) -> None:
        self._work, self._device = work, device  # The work also keeps alive what its graph reads.
        self._launch, self._calls_per_launch = work, 1
        launch_ms = batch_ms(work, device)
        if replayed:
            self._calls_per_launch = min(2 + int(GRAPH_MS / launch_ms), MOST_CALLS_PER_GRAPH)
            self._launch = self._captured().replay
            self._launch()
            launch_ms = batch_ms(self._launch, device)
        self._launches = 1 + int((REPLAYED_BATCH_MS if replayed else EAGER_BATCH_MS) / launch_ms)

    def batch_us(self) -> float:
        return 1e3 * batch_ms(self._launch, self._device, self._launches) / self._calls_per_launch

    def _captured(self) -> torch.cuda.CUDAGraph:
        # `torch.cuda.graph` would first empty the allocator's cache, which takes longer than all the timing.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            for _ in range(self._calls_per_launch):
                self._work()
        finally:
            graph.capture_end()
        return graph


def race(runners: dict[str, dict[str, Runner]]) -> dict[str, dict[str, float]]:
    """Median microseconds per call, by library and figure."""
    times: dict[str, dict[str, float]] = {library: {} for library in runners}
    for figure in next(iter(runners.values()), {}):
        rounds = [[by_figure[figure].batch_us() for by_figure in runners.values()] for _ in range(ROUNDS)]
        for library, batches in zip(runners, zip(*rounds, strict=True), strict=True):
            times[library][figure] = statistics.median(batches)
    return times
