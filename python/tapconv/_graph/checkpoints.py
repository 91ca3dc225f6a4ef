"""Checkpointed functions.

Dynamo would make each a graph of its own, which cannot remember an adapter's sites, and in PyTorch 2.11 cannot return
a sparse tensor. Here the function is traced as a part of its caller, between two marks. It so shares the caller's sites
and maps, and is cut out only after the other passes.
"""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.current_scope_id import enter_new_scope
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import TupleVariable
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import checkpoint

from tapconv._graph.contexts import function_of
from tapconv._graph.nodes import between, calls, example, is_differentiable, memory_of, refuse, written_by
from tapconv._ops.indices import follow_indices

_OPTIONS = {"preserve_rng_state", *inspect.signature(checkpoint).parameters} - {"function", "args", "kwargs"}


def begin(**options: Any) -> None:
    """A mark. It is never called."""


def end(mark: None) -> None:
    """A mark. It is never called."""


def trace(_: Any, frame: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Dynamo's call of `checkpoint`, on its variables."""
    graph, (function, *args) = frame.output.graph, args
    if "context_fn" in kwargs or not frame.output.is_root_tracer():
        refuse("Checkpointing", "it has a context_fn, or lies within another of PyTorch's control operators")
    options = {name: value.as_python_constant() for name, value in kwargs.items() if name in _OPTIONS}
    kwargs = {name: value for name, value in kwargs.items() if name not in _OPTIONS}
    is_reentrant = options.get("use_reentrant") is not False
    if is_reentrant and kwargs:
        refuse("Reentrant checkpointing", "it takes no keyword arguments")
    mark = graph.call_function(begin, (), options) if torch.is_grad_enabled() else None
    # Dynamo then refuses changes to outer objects, which a recomputation would repeat. Later versions look at the end.
    with enter_new_scope(), getattr(frame.output.side_effects, "defer_side_effect_checks", contextlib.nullcontext)():
        result = function.call_function(frame, args, kwargs)
    if mark is not None:
        graph.call_function(end, (mark,))
        results = result.items if isinstance(result, TupleVariable) else [result]
        has_gradient = any(value.is_tensor() and value.requires_grad for value in args)
        if is_reentrant and not (has_gradient and all(x.is_tensor() or x.is_python_constant() for x in results)):
            refuse("Reentrant checkpointing", "gradients pass only through arguments and results that are tensors")
    return result


def check_change(effects: Any, variable: Any, check: Callable[..., Any] = SideEffects.check_allowed_side_effect) -> Any:
    """What an object merely remembers need not be set again by a recomputation."""
    return merely_remembers(variable) or check(effects, variable)


def merely_remembers(variable: Any) -> bool:
    """Whether its attributes are a cache."""
    return hasattr(type(vars(variable).get("value")), "_remembers_sites")


def are_in(graph: Graph) -> bool:
    return bool(graph.find_nodes(op="call_function", target=end))


def keep_sites(graph: Graph) -> None:
    """Takes an adapter's sites before the mark, so that the recomputation finds their maps, as an eager one does."""
    for last in graph.find_nodes(op="call_function", target=end):
        [first], written = last.all_input_nodes, set[int]()
        for node in list(between(first, last)):
            sources = node.all_input_nodes
            if calls(node, follow_indices) and max(sources) < first and not memory_of(sources) & written:
                first.prepend(node)
            written |= written_by(node)


def cut_out(module: GraphModule) -> None:
    """Replaces what lies between each pair of marks by a call of `checkpoint`."""
    graph = module.graph
    for last in sorted(graph.find_nodes(op="call_function", target=end)):  # Inner ones come first.
        [first] = last.all_input_nodes
        nodes = dict.fromkeys(between(first, last))
        inputs = dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in nodes)
        # `checkpoint` refuses an argument that the function changes, as a norm does its buffers.
        written = set().union(*map(written_by, nodes))
        saved = [node for node in inputs if _is_saved(node, written)]
        bound = [node for node in inputs if node not in saved]
        outputs = [node for node in nodes if not node.users.keys() <= nodes.keys()]
        body = Graph()
        copies = {node: body.placeholder(f"input_{index}") for index, node in enumerate(bound + saved)}
        for node in nodes:
            copies[node] = body.node_copy(node, copies.__getitem__)
        body.output(tuple(copies[node] for node in outputs))
        setattr(module, first.name, function_of(GraphModule(module, body)))
        with graph.inserting_before(last):
            function = graph.create_node("get_attr", first.name)
            results = graph.call_function(_checkpoint, (dict(first.kwargs), function, bound, *saved))
            for index, node in enumerate(outputs):
                node.replace_all_uses_with(graph.call_function(operator.getitem, (results, index)))
        for node in last, *reversed(nodes), first:
            graph.erase_node(node)


def _is_saved(node: Node, written: set[int]) -> bool:
    value = example(node)
    return is_differentiable(value) and (value.requires_grad or not memory_of([node]) & written)


def _checkpoint(options: dict[str, Any], body: Callable[..., Any], bound: list[Any], *saved: Tensor) -> Any:
    return checkpoint(functools.partial(body, *bound), *saved, **options)
