"""The pass that joins neighbouring blocks of a training graph into one autograd node."""

from typing import Any

from torch.fx import Graph, Node

from tapconv._graph.nodes import calls, example, replace
from tapconv._ops.block_run import block_run
from tapconv._ops.conv_block import conv_block

_MOST_BLOCKS = 8  # A node's gradients appear together, and DDP should not wait long for them.
_RESIDUAL = 5  # Its place among a block's arguments.


def join_blocks(graph: Graph) -> None:
    joined: set[Node] = set()
    for first in graph.find_nodes(op="call_function", target=conv_block):
        if first not in joined and example(first).requires_grad and len(run := _run_from(first)) > 1:
            joined.update(run)
            _join(run)


def _run_from(node: Node) -> list[Node]:
    """Blocks of which each feeds the next, and whose residuals are their own. Only the last has other readers."""
    run: list[Node] = []
    values = [node.args[0]]
    while len(run) < _MOST_BLOCKS and calls(node, conv_block):
        if node.args[0] is not values[-1] or node.args[_RESIDUAL] not in (None, *values):
            break
        run.append(node)
        values.append(node)
        node = node.next
    while any(user not in run or block in user.args[1:_RESIDUAL] for block in run[:-1] for user in block.users):
        run.pop()
    return run


def _join(run: list[Node]) -> None:
    inputs = [block.args[0] for block in run]
    steps: list[Any] = []
    for block in run:
        residual = block.args[_RESIDUAL]
        steps.append((*block.args[_RESIDUAL + 1 :], None if residual is None else inputs.index(residual)))
    parameters = [parameter for block in run for parameter in block.args[1:_RESIDUAL]]
    replace(run[-1], block_run, (steps, inputs[0], *parameters))
    for block in reversed(run[:-1]):
        block.graph.erase_node(block)
