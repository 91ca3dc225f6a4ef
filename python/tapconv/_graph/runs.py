"""The pass that joins neighbouring blocks into runs, each of which is one native call and one autograd node."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from tapconv._graph.nodes import calls, example, is_matrix, replace
from tapconv._ops.batch_norm import BatchNorm, batch_norm
from tapconv._ops.block_run import BlockRun, Step, conv_block
from tapconv._ops.conv import Layer
from tapconv._ops.epilogue import Epilogue
from tapconv._ops.maps import strided_map, submanifold_map
from tapconv._ops.pointwise import pointwise_conv

_MOST_BLOCKS = 16  # A node's gradients appear together, and DDP should not wait long for them.


class _Block(NamedTuple):
    """The nodes that it replaces, and the arguments of `conv_block`."""

    nodes: tuple[Node, ...]
    input: Node
    weight: Node
    bias: Node | None
    norm_weight: Node | None
    norm_bias: Node | None
    residual: Node | None
    layer: Layer | None
    norm: BatchNorm
    epilogue: Epilogue

    @property
    def output(self) -> Node:
        return self.nodes[-1]


def join_blocks(graph: Graph) -> Iterator[Node]:
    """Yields the batch norms that have been fused with the matrix product before them."""
    joined: set[Node] = set()
    for node in list(graph.nodes):
        if node not in joined and (run := _closed(list(_neighbours(node)))):
            joined.update(member for block in run for member in block.nodes)
            _join(run)
            yield from (block.output for block in run if block.layer is None)


def _block_at(node: Node) -> _Block | None:
    """A product with a matrix counts if a batch norm comes next. The adapters' pointwise layers are such."""
    if calls(node, conv_block):
        return _Block((node,), *node.args)  # type: ignore[arg-type]
    if not calls(node, pointwise_conv, operator.matmul, torch.addmm) or node.kwargs or list(node.users) != [node.next]:
        return None
    input, weight, bias = (*node.args[1:], node.args[0]) if calls(node, torch.addmm) else (*node.args, None)[:3]
    if not (calls(node.next, batch_norm) and is_matrix(input) and is_matrix(weight)):
        return None
    sums, norm_weight, norm_bias, residual, norm, epilogue = node.next.args
    if sums is not node or residual is node or example(input).dtype is not example(node).dtype:
        return None
    if bias is not None and example(bias).shape != example(weight).shape[1:]:
        return None
    return _Block((node, node.next), input, weight, bias, norm_weight, norm_bias, residual, None, norm, epilogue)  # type: ignore[arg-type]


def _neighbours(node: Node) -> Iterator[_Block]:
    """The blocks from this one on, while only work that they do not affect lies between them."""
    outputs: list[Node] = []
    while len(outputs) < _MOST_BLOCKS:
        if block := _block_at(node):
            if any(parameter in outputs for parameter in block[2:6]):
                return
            if outputs and example(block.output).requires_grad != example(outputs[0]).requires_grad:
                return
            yield block
            outputs.append(node := block.output)
        elif not outputs or not _can_come_first(node) or any(source in outputs for source in node.all_input_nodes):
            return
        node = node.next


def _can_come_first(node: Node) -> bool:
    if isinstance(example(node), torch.SymInt) or calls(node, submanifold_map, strided_map):
        return True
    return calls(node, "reshape", "permute") and example(node)._is_view()


def _closed(blocks: list[_Block]) -> list[_Block]:
    """The most of the first blocks that can be a run.

    Only the last has outside readers, so that a hook on any tensor that the model sees gets its whole gradient.
    """
    while blocks:
        *inner, _ = blocks
        nodes = {node for block in blocks for node in block.nodes}
        known = {None, *nodes, *(block.input for block in blocks)}
        is_closed = all(block.output.users and block.output.users.keys() <= nodes for block in inner)
        if is_closed and all(block.residual in known for block in inner):
            break
        blocks = inner
    return blocks if any(block.layer for block in blocks) else []


def _join(run: list[_Block]) -> None:
    outputs = [block.output for block in run]
    read = dict.fromkeys(value for block in run for value in (block.input, block.residual))
    inputs = [value for value in read if value is not None and value not in outputs]
    number: dict[Any, Any] = {value: index for index, value in enumerate(inputs + outputs)}
    steps, maps = [], []
    for block in run:
        map, *options = block.layer or Layer(None)  # type: ignore[arg-type]
        maps.append(map)
        steps.append(Step(number[block.input], number.get(block.residual), *options, *block.norm[3:], block.epilogue))  # type: ignore[call-arg, arg-type]
    buffers = [buffer for block in run for buffer in block.norm[:3]]
    parameters = [parameter for block in run for parameter in block[2:6]]
    replace(outputs[-1], BlockRun(len(inputs), steps), (maps, buffers, *inputs, *parameters))
    for node in reversed([node for block in run for node in block.nodes][:-1]):
        node.graph.erase_node(node)
