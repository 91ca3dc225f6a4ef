"""Dynamo's reasons for ending a graph, or for making none, as `explain` gives them."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from traceback import FrameSummary
from typing import Any
from unittest import mock

from torch._dynamo.exc import Unsupported

from tapconv._graph.handlers import is_of_library
from tapconv.nn import _hooks

_BACKWARD_HOOK = "A layer has a backward hook"
_OWN_WORDS = {
    "generic_jump": "A branch depends on a tensor",
    "Data-dependent branching": "A branch depends on a tensor",
    "Dynamic shape operator": "A shape depends on a tensor's values",
    "Unsupported Tensor.item()": "A tensor's value is read",
    "Data dependent operator": "A tensor's value is read",
    "Module-level backwards hooks": _BACKWARD_HOOK,
}


def in_words(message: str, stack: Sequence[FrameSummary] = ()) -> str:
    """One line, which names the innermost place in the model's own code."""
    title, *lines = [line.strip() for line in message.splitlines()] or [""]
    details = [line.removeprefix("Explanation: ") for line in lines if line.startswith("Explanation: ")]
    theirs = ": ".join([title.removesuffix(":"), *(details or lines * title.endswith(":"))[:1]])[:300]
    words = next((ours for start, ours in _OWN_WORDS.items() if title.startswith(start)), theirs)
    if re.search("numpy|ndarray", message.partition("from user code")[0], re.IGNORECASE):
        words = "It works on a NumPy value, where Python's numbers and lists could be traced"
    if "untraced.<locals>" in message:
        words = "It calls a part of tapconv that always runs eagerly"
    if any(frame.filename == _hooks.__file__ for frame in stack):
        words = _BACKWARD_HOOK
    places = [f" ({Path(frame.filename).name}:{frame.lineno})" for frame in stack if not is_of_library(frame.filename)]
    return words + "".join(places[-1:])


@contextlib.contextmanager
def collecting_refusals() -> Iterator[list[Unsupported]]:
    """Dynamo itself only counts them."""
    refusals: list[Unsupported] = []

    def add(error: Unsupported, *args: Any, count: Any = Unsupported.add_to_stats) -> None:
        count(error, *args)
        refusals.append(error)

    with mock.patch.object(Unsupported, "add_to_stats", add):
        yield refusals


def of_refusals(refusals: list[Unsupported], has_graph: bool) -> list[str]:
    """Dynamo recovers from many. Those that count have ended a graph, or are the last before it left the function."""
    found = [error for error in refusals if error.category == "graph_break"]
    if refusals and not has_graph:
        found += refusals[-2 if refusals[-1].msg.lower().startswith("graph break in loop") else -1 :]  # With its cause.
    return [in_words(error.msg, error.real_stack) for error in found]
