"""The passes that turn a traced graph into the one that runs. It runs eagerly, and autograd records its calls."""

from typing import Any

from torch.fx import Graph, GraphModule

from tapconv._graph import blocks, checkpoints, empty, runs, structure
from tapconv._graph.report import Compilation


def optimize(module: GraphModule, report: Compilation) -> None:
    graph = module.graph
    structure.call_operations(graph)
    structure.share(graph)
    structure.drop_unused(graph)
    checkpoints.keep_sites(graph)
    report.chains += structure.build_early(graph)
    empty.check_first(graph)
    structure.postpone_copies(graph)
    entries = dict(blocks.fuse_blocks(graph))
    for norm in runs.join_blocks(graph):
        entries[norm] = entries[norm]._replace(parts=("convolution", *entries[norm].parts))
    report.blocks += entries.values()
    for node in graph.nodes:
        for index, argument in enumerate(node.args):
            if hasattr(argument, "_fields") and any(hasattr(field, "_fields") for field in argument):
                with graph.inserting_before(node):  # FX cannot print a named tuple within another.
                    node.update_arg(index, _constructed(graph, argument))
    checkpoints.cut_out(module)
    structure.share_indexes(graph)
    structure.build_maps_while_waiting(graph)
    graph.lint()
    module.recompile()


def _constructed(graph: Graph, value: Any) -> Any:
    if not hasattr(value, "_fields"):
        return value
    return graph.call_function(type(value), tuple(_constructed(graph, field) for field in value))
