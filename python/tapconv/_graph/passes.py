"""The passes that turn a traced graph into the one that runs. It runs eagerly, and autograd records its calls."""

from typing import Any

import torch
from torch.fx import Graph, GraphModule
from torch.utils.checkpoint import checkpoint

from tapconv._graph import blocks, runs, structure
from tapconv._graph.nodes import calls, replace
from tapconv._graph.report import Compilation


def optimize(module: GraphModule, report: Compilation) -> None:
    graph = module.graph
    structure.call_operations(graph)
    structure.share(graph)
    structure.drop_unused(graph)
    report.chains += structure.build_early(graph)
    structure.postpone_copies(graph)
    report.blocks += blocks.fuse_blocks(graph)
    runs.join_blocks(graph)
    for node in graph.nodes:
        for index, argument in enumerate(node.args):
            if hasattr(argument, "_fields") and any(hasattr(field, "_fields") for field in argument):
                with graph.inserting_before(node):  # FX cannot print a named tuple within another.
                    node.update_arg(index, _constructed(graph, argument))
        if calls(node, torch.ops.higher_order.tag_activation_checkpoint):  # Run eagerly, it would recompute nothing.
            body = getattr(module, node.args[0].target)
            optimize(body, report)
            options = {"use_reentrant": False} | node.kwargs
            if "_checkpoint_context_fn" not in body.meta:
                replace(node, _checkpoint, (options, *node.args))
    graph.lint()
    module.recompile()


def _constructed(graph: Graph, value: Any) -> Any:
    if not hasattr(value, "_fields"):
        return value
    return graph.call_function(type(value), tuple(_constructed(graph, field) for field in value))


def _checkpoint(options: dict[str, Any], body: GraphModule, *arguments: Any) -> Any:
    return checkpoint(body.forward, *arguments, **options)
