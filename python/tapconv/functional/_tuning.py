"""Choosing the kernel of a dense convolution's forward pass by timing."""

import functools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor

from tapconv._backends import native
from tapconv._backends.choice import choice_for, is_capturing
from tapconv._ops.dense_conv import conv_dense, plan
from tapconv._ops.dense_layer import Layer
from tapconv._ops.epilogue import NO_EPILOGUE
from tapconv._tracing import is_watched

CAPACITY = 256
_LAUNCHES = 5
_BATCHES = 2
# About 0.25 ms: longer than the host takes to queue a batch.
_HEAD_START_CYCLES = 500_000

_winners: OrderedDict[object, Layer] = OrderedDict()  # The least recently used comes first.
_lock = threading.Lock()


def tuned(layer: Layer, input: Tensor, weight: Tensor, bias: Tensor | None) -> Layer:
    """The layer with its fastest kernel. During graph capture a new shape keeps the planner's, for that call."""
    if is_watched() or input.is_meta or not choice_for(input.device)["dense_conv"]:
        return layer
    key = layer, input.dtype, input.device, native.dense_options(input.dtype)
    with _lock:
        if (winner := _winners.get(key)) is not None:
            _winners.move_to_end(key)
            return winner
    if is_capturing(input.device):
        return layer
    with torch.no_grad():
        winner = _fastest(layer, input, weight, bias)
    with _lock:
        winner = _winners.setdefault(key, winner)
        if len(_winners) > CAPACITY:
            _winners.popitem(last=False)
    return winner


def _fastest(layer: Layer, input: Tensor, weight: Tensor, bias: Tensor | None) -> Layer:
    # A name that has no kernel for this call gives the planner's choice, which comes first.
    candidates: dict[str, Layer] = {}
    for name in ("", *native.kernel_names(input.device)):
        candidate = layer._replace(kernel=name)
        candidates.setdefault(plan(input, weight, bias, candidate).kernel, candidate)
    if len(candidates) == 1:
        return layer

    def cost(candidate: Layer) -> float:
        launch = functools.partial(conv_dense, input, weight, bias, None, candidate, NO_EPILOGUE)
        launch()  # The first launch loads the kernel.
        return min(_device_ms(launch, input.device) if input.is_cuda else _host_ms(launch) for _ in range(_BATCHES))

    return min(candidates.values(), key=cost)


def _device_ms(launch: Callable[[], Tensor], device: torch.device) -> float:
    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The launches queue up behind this, or else the events would time the host wherever a kernel is short.
        torch.cuda._sleep(_HEAD_START_CYCLES)
        start.record()
        for _ in range(_LAUNCHES):
            launch()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / _LAUNCHES


def _host_ms(launch: Callable[[], Tensor]) -> float:
    start = time.perf_counter()
    launch()
    return (time.perf_counter() - start) * 1e3
