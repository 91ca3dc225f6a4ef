"""Layers that create no sites.

A model may treat an empty tensor apart, as `SparseSequential` does, but the tracer cannot know how many sites a layer
will create. It goes on as if there were some. The graph then finds those sites before it changes anything, and if there
are none it gives up, and the function runs eagerly.
"""

import re
import threading
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from tapconv._graph import checkpoints, contexts
from tapconv._graph.nodes import calls, example, is_barrier, is_differentiable, memory_of, written_by

_EXPECTED = "tapconv_expects_rows"  # In a node's `meta`: the graph is right only if its tensor has rows.
SWITCHES = *contexts.SWITCHES, checkpoints.begin, checkpoints.end
_UNREPEATABLE = re.compile("rand|multinomial|c10d")  # Drawing numbers, and talking to other ranks.


class NoRowsError(Exception):
    pass


class _Checks(threading.local):
    passed = 0  # Until its own has passed, a graph has changed nothing.


checks = _Checks()


def expect_rows(graph: Graph, rows: Any) -> bool:
    """Notes that the graph needs this number to be above zero. Returns False if it could not tell in time."""
    if not has_free_unbacked_symbols(rows):  # Dynamo's guards see to it.
        return True
    for node in _free_nodes(graph):
        value = example(node)
        if isinstance(value, Tensor) and value.ndim and str(value.shape[0]) == str(rows):
            node.meta[_EXPECTED] = True
            return True
    return False


def check_first(graph: Graph) -> None:
    """Starts the graph with the search for the sites that it expects, and the check that it found some."""
    if not (expected := [node for node in graph.nodes if _EXPECTED in node.meta]):
        return
    early = [node for node in _free_nodes(graph) if node <= expected[-1]]
    if not set(expected) <= set(early):
        raise RuntimeError("The number of sites is known only after other work")
    place = graph.find_nodes(op="placeholder")[-1]
    for node in early:
        place.append(place := node)
    with graph.inserting_after(place):
        graph.call_function(_require_rows, tuple(expected))


def may_give_up(graph: Graph) -> bool:
    return bool(graph.find_nodes(op="call_function", target=_require_rows))


def _require_rows(*tensors: Tensor) -> None:
    for tensor in tensors:
        if not tensor.shape[0]:
            raise NoRowsError
    checks.passed += 1


def _free_nodes(graph: Graph) -> list[Node]:
    """The work on integers that could be done first, and done again, with no effect on the rest."""
    free: dict[Node, None] = {}
    written: set[int] = set()
    for node in graph.nodes:
        if node.op == "placeholder" or calls(node, *SWITCHES):
            continue
        if is_barrier(node):  # It may wait for another stream.
            break
        writes, sources = written_by(node), node.all_input_nodes
        written |= writes
        if (
            all(source in free or source.op == "placeholder" for source in sources)
            and not (writes or memory_of(sources) & written or _UNREPEATABLE.search(str(node.target)))
            and not any(map(is_differentiable, tree_leaves(example(node))))
        ):
            free[node] = None
    return list(free)
