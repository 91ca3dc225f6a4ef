"""The pass that makes one call of each block: a convolution, a norm, a residual and an activation, or some of those."""

import operator
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.nn import functional as F

from tapconv._graph import nodes
from tapconv._graph.nodes import (
    COUNTS_EMPTY,
    WRITES,
    arguments,
    calls,
    example,
    is_matrix,
    memory_of,
    replace,
    written_by,
)
from tapconv._graph.report import Entry
from tapconv._ops.batch_norm import BatchNorm, batch_norm
from tapconv._ops.block_run import conv_block
from tapconv._ops.conv import conv
from tapconv._ops.epilogue import NO_EPILOGUE
from tapconv._ops.layer_norm import layer_norm
from tapconv._ops.rows import add_repeated, linear, repeat_rows, take_rows


class _Block:
    """Nodes of which each hands its result to the next alone. The last one's place will do the work of all."""

    def __init__(self, first: Node, name: str) -> None:
        self.nodes, self.parts = [first], [name]
        self.residual: Node | None = None
        self.epilogue = NO_EPILOGUE
        self.left = ""  # Why a node that might have been part of it is not.

    @property
    def last(self) -> Node:
        return self.nodes[-1]

    @property
    def is_recorded(self) -> bool:
        return bool(example(self.last).requires_grad)

    def following(self) -> Node | None:
        """The only reader of the result, if the block's work can wait for its turn."""
        users = list(self.last.users)
        if len(users) != 1 or users[0].op == "output":
            if any(calls(user, F.batch_norm) or nodes.is_sum(user) or nodes.activation_of(user) for user in users):
                self.left = "its result has several readers, or leaves the graph"
            return None
        reads = memory_of(source for node in self.nodes for source in node.all_input_nodes)
        writes = set().union(*map(written_by, self.nodes))
        for node in nodes.between(self.last, users[0]):
            if nodes.is_barrier(node) or written_by(node) & reads or memory_of(node.all_input_nodes) & writes:
                self.left = f"{node.name} runs before its result is read, and may change what it computes"
                return None
        return users[0]

    def take(self, node: Node, part: str) -> None:
        self.nodes.append(node)
        self.parts.append(part)

    def take_residual(self) -> None:
        node = self.following()
        if node and (addend := nodes.addend_of(node, self.last)):
            self.take(node, "residual")
            self.residual = addend
        elif node and nodes.is_sum(node):
            self.left = "the sum after it may scale, broadcast or cast a term, write to the other one, or be transposed"

    def take_activation(self, only: Container[str] | None = None, why: str = "") -> None:
        node = self.following()
        if not node or not (epilogue := nodes.activation_of(node)):
            return
        if only is not None and epilogue.activation not in only:
            self.left = f"{epilogue.activation} cannot be fused {why}"
            return
        self.take(node, epilogue.activation)
        self.epilogue = epilogue

    def finish(self, target: Any, *args: Any) -> None:
        written = [source for node in self.nodes if calls(node, F.batch_norm) for source in _buffers_of(node)]
        replace(self.last, target, args)
        self.last.meta[WRITES] = written
        for node in reversed(self.nodes[:-1]):
            node.graph.erase_node(node)


def fuse_blocks(graph: Graph) -> Iterator[tuple[Node, Entry]]:
    """Yields the node that each block becomes, with what it has fused and what it has left."""
    seen: set[Node] = set()
    for node in list(graph.nodes):
        if node in seen:
            continue
        values = nodes.values_in(node)
        if calls(node, conv):
            block = _fuse_conv(node)
        elif _is_batch_norm(node):
            block = _Block(node, "batch norm")
            weight, bias, norm = _take_norm_tail(block)
            block.finish(batch_norm, node.args[0], weight, bias, block.residual, norm, block.epilogue)
        elif _is_layer_norm(node):
            block = _fuse_layer_norm(node, seen)
        elif _is_linear(node):
            block = _fuse_linear(node)
        elif _takes_rows(node):
            block = _Block(node, "gather")
            block.finish(take_rows, *node.args)
        elif _repeats_rows(node):
            block = _Block(node, "gather")
            block.finish(repeat_rows, *_repeat_arguments(node)[:2], node.kwargs.get("output_size"))
        else:
            continue
        seen.update(block.nodes)
        yield block.last, Entry(nodes.module_of(node), tuple(block.parts), block.left, values)
    yield from _fuse_repeats(graph)  # Last, since another block gains more from a sum.


def _fuse_repeats(graph: Graph) -> Iterator[tuple[Node, Entry]]:
    for node in list(filter(_repeats_channels, graph.nodes)):
        block = _Block(node, "repeated channels")
        block.take_residual()
        if block.residual and not block.is_recorded:
            entry = Entry(nodes.module_of(node), tuple(block.parts), "", nodes.values_in(node))
            block.finish(add_repeated, *_repeat_arguments(node)[:2], block.residual)
            yield block.last, entry


def _fuse_conv(node: Node) -> _Block:
    block = _Block(node, "convolution")
    input, weight, bias, residual, layer, epilogue = _args(node)
    if residual is not None or epilogue != NO_EPILOGUE:  # `fuse` has been here.
        return block
    if not (after := block.following()) or not _is_batch_norm(after):
        block.take_residual()
        # An activation's gradient would need the sums, which an epilogue does not keep.
        block.take_activation([] if block.is_recorded else None, "with gradients, unless a norm comes first")
        block.finish(conv, input, weight, bias, block.residual, layer, block.epilogue)
        return block

    block.take(after, "batch norm")
    norm_weight, norm_bias, norm = _take_norm_tail(block)
    block.finish(conv_block, input, weight, bias, norm_weight, norm_bias, block.residual, layer, norm, block.epilogue)
    return block


def _take_norm_tail(block: _Block) -> tuple[Any, Any, BatchNorm]:
    """Takes what follows the block's batch norm. Returns that norm's weight, its bias and the rest of it."""
    node = block.last
    _, mean, variance, weight, bias, training, momentum, eps = _batch_norm_arguments(node)
    batches = _take_count(node) if training and mean is not None else None
    block.take_residual()
    # The gradients of other activations would keep the residual, which the model may go on to overwrite.
    only = ["relu"] if block.residual and block.is_recorded else None
    block.take_activation(only, "after a residual with gradients, where only relu can")
    return weight, bias, BatchNorm(mean, variance, batches, training, momentum, eps)


def _take_count(norm: Node) -> Any:
    """Removes the increment of `num_batches_tracked` that comes with the norm, and returns that buffer."""
    count = norm.prev
    if not nodes.is_count(count) or norm.meta.get(COUNTS_EMPTY):
        return None
    batches = _args(count)[0]
    value = example(batches)
    is_read = not all(nodes.is_count(user) or calls(user, batch_norm, conv_block) for user in batches.users)
    if is_read or value.ndim or value.dtype is not torch.int64 or value.device != example(norm).device:
        return None
    norm.graph.erase_node(count)
    return batches


def _fuse_layer_norm(node: Node, seen: set[Node]) -> _Block:
    input, _, weight, bias, eps = _layer_norm_arguments(node)
    block = _Block(node, "layer norm")
    if input not in seen and nodes.is_cast(input) and _is_summed_alike(input, input.args[0]):
        widened = _Block(input, "cast")
        if example(input).dtype is torch.float32 and widened.following() is node:
            widened.take(node, "layer norm")
            block, input = widened, input.args[0]
    # Casts and an activation may come in either order. The result is rounded once, at the end.
    while after := block.following():
        if nodes.is_cast(after) and after.args[0] is block.last and _is_summed_alike(after, node):
            block.take(after, "cast")
        elif block.epilogue == NO_EPILOGUE and nodes.activation_of(after):
            block.take_activation()
        else:
            break
    block.finish(layer_norm, input, weight, bias, eps, block.epilogue, example(block.last).dtype)
    return block


def _fuse_linear(node: Node) -> _Block:
    input, weight, bias = arguments(node, "input", "weight", bias=None)
    block = _Block(node, "linear")
    block.take_residual()
    block.take_activation(["relu", "leaky_relu", "silu"], "with a linear layer")
    if len(block.nodes) > 1:
        block.finish(linear, input, weight, bias, block.residual, block.epilogue)
    return block


def _is_batch_norm(node: Node) -> bool:
    if not calls(node, F.batch_norm) or not node.args:
        return False
    input, *operands, training, momentum, eps = _batch_norm_arguments(node)
    are_constant = not any(isinstance(option, Node) for option in (training, momentum, eps))
    is_like_input = is_matrix(node) and nodes.is_row_major(node) and example(node).dtype is example(input).dtype
    return are_constant and _can_normalize(node, input, operands) and is_like_input


def _is_layer_norm(node: Node) -> bool:
    if not calls(node, F.layer_norm, torch.layer_norm):
        return False
    input, shape, weight, bias, eps = _layer_norm_arguments(node)
    return len(example(shape)) == 1 and not isinstance(eps, Node) and _can_normalize(node, input, [weight, bias])


def _can_normalize(node: Node, input: Any, operands: list[Any]) -> bool:
    return is_matrix(input) and all(operand is None or _is_summed_alike(operand, node) for operand in operands)


def _is_summed_alike(first: Any, second: Any) -> bool:
    return (example(first).dtype is torch.float64) == (example(second).dtype is torch.float64)


def _is_linear(node: Node) -> bool:
    """Only where memory is the limit can an epilogue gain more than PyTorch's product does."""
    if not calls(node, F.linear) or not is_matrix(node) or example(node).requires_grad:
        return False
    input, weight, _ = arguments(node, "input", "weight", bias=None)
    return bool(is_matrix(weight) and example(input).dtype is example(node).dtype and example(node).dtype.itemsize == 2)


def _takes_rows(node: Node) -> bool:
    if not calls(node, operator.getitem) or not is_matrix(node.args[0]) or example(node).requires_grad:
        return False
    rows = example(node.args[1])
    return isinstance(rows, torch.Tensor) and rows.ndim == 1 and rows.dtype in (torch.int32, torch.int64)


def _repeats_rows(node: Node) -> bool:
    if not _is_repeat(node):
        return False
    input, repeats, axis = map(example, _repeat_arguments(node))
    return axis == 0 and input.ndim == 2 and isinstance(repeats, torch.Tensor) and not input.requires_grad


def _repeats_channels(node: Node) -> bool:
    if not _is_repeat(node) or not is_matrix(node):
        return False
    _, repeats, axis = map(example, _repeat_arguments(node))
    return axis in (1, -1) and not isinstance(repeats, torch.Tensor) and "output_size" not in node.kwargs


def _is_repeat(node: Node) -> bool:
    return (
        calls(node, torch.repeat_interleave, "repeat_interleave") and len(node.args) + ("repeats" in node.kwargs) >= 2
    )


def _repeat_arguments(node: Node) -> list[Any]:
    return arguments(node, "input", "repeats", dim=None)


def _batch_norm_arguments(node: Node) -> list[Any]:
    options = {"weight": None, "bias": None, "training": False, "momentum": 0.1, "eps": 1e-5}
    return arguments(node, "input", "running_mean", "running_var", **options)


def _layer_norm_arguments(node: Node) -> list[Any]:
    return arguments(node, "input", "normalized_shape", weight=None, bias=None, eps=1e-5)


def _buffers_of(norm: Node) -> list[Any]:
    _, mean, variance, _, _, training, *_ = _batch_norm_arguments(norm)
    return [mean, variance] if training else []


def _args(node: Node) -> tuple[Any, ...]:
    return node.args
