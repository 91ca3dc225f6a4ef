"""Keeping what a CUDA graph reads, and its caller never sees, for as long as the graph lives."""

import gc

from tapconv import _core

# By the graph's id: the graph, and what it reads by identity. A CPU-only build cannot follow a graph's life, so what
# the `pytorch` back end has had captured there stays, under None.
_held: dict[int | None, tuple[_core.CapturedGraph | None, dict[int, object]]] = {}


def hold(value: object, gpu: int) -> None:
    """Keeps `value` alive with the graph that is capturing this GPU's current stream."""
    graph = _core.captured_graph(gpu)
    if graph is None and _core.cuda_architectures():
        return
    key = None if graph is None else graph.id
    if key not in _held:
        _release()
        if _after_collection not in gc.callbacks:
            gc.callbacks.append(_after_collection)
    _held.setdefault(key, (graph, {}))[1][id(value)] = value


def _release() -> None:
    for key, (graph, _) in _held.copy().items():
        if graph is not None and graph.expired:
            _held.pop(key, None)


def _after_collection(phase: str, _: object) -> None:
    """CUDA reports a graph's end on a thread that may not free memory, so the garbage collector does that later."""
    if phase == "stop":
        _release()
