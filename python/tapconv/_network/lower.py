"""From one call of a model to a network's nodes: the recording, the passes, and then the rules."""

import inspect
import json
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from tapconv._graph import blocks, structure
from tapconv._graph.nodes import activation_of, example
from tapconv._network import array_rules, layer_rules, outputs, site_rules  # noqa: F401 (They register their rules.)
from tapconv._network.file import Capacity, Node, Program
from tapconv._network.record import PLACE, VALUES, Place, group_norm, record, written_through_a_view
from tapconv._network.values import RULES, Array, Builder, Call, Columns, Sites, Unsupported
from tapconv._ops.operation import Operation
from tapconv._ops.voxelize import voxelize


class Lowered(NamedTuple):
    program: Program
    reads: list[Place]  # Where the model took numbers from coordinates.


def lower(model: Callable[..., Any], inputs: Sequence[Tensor]) -> Lowered:
    arrays: list[tuple[str, Tensor]] = []
    structures = []

    def flatten(result: Any) -> list[Tensor]:
        structures.append(outputs.flatten(result, "", arrays))
        return [tensor for _, tensor in arrays]

    recorder = record(model, inputs, flatten)
    graph = recorder.graph
    structure.call_operations(graph)
    structure.share(graph)
    list(blocks.fuse_blocks(graph))

    net = Builder()
    values = dict(zip(recorder.inputs, _input_values(net, inputs), strict=True))
    *calls, end = graph.nodes
    for node in calls:
        if node not in values:
            net.place = node.meta.get(PLACE, Place())
            values[node] = node.meta[VALUES] if node.op == "placeholder" else _value_of(net, node, values)

    named = [
        (name, _output_node(name, node, values[node])) for (name, _), node in zip(arrays, end.args[0], strict=True)
    ]
    if not named:
        raise ValueError("the model returned no tensor")
    if not net.nodes or net.nodes[0].fields.get("batch_size") == 0:
        raise ValueError("the model made no sparse tensor of its input")
    needed = {*net.nodes[:2], *(node for _, node in named)}
    for made in reversed(net.nodes):
        needed.update(made.sources() if made in needed else ())
    program = Program([node for node in net.nodes if node in needed], named, json.dumps(structures[0]))
    return Lowered(program, recorder.reads)


def _input_values(net: Builder, inputs: Sequence[Tensor]) -> list[Any]:
    if len(inputs) == 1:
        return [site_rules.Points(inputs[0].dtype, inputs[0].shape[1])]
    features, coords = inputs
    node = net.add("coords", "input", grid=(), box=(), batch_size=0, capacity=Capacity(len(coords)))
    sites = Sites(node, (0,) * (coords.shape[1] - 1), 0, coords[:, 0].to("cpu", torch.int32))
    rows = net.add("features", "input", sites=node, dtype=features.dtype, channels=features.shape[1])
    return [Array(rows, features.dtype, tuple(features.shape), True), site_rules.all_columns(sites)]


def _value_of(net: Builder, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    """A refusal is a value too, which the node's readers pass on."""
    try:
        return _apply_rule(net, node, *fx.node.map_arg((node.args, node.kwargs), values.__getitem__))
    except Unsupported as refusal:
        return _placed(refusal, node)
    except ValueError as refusal:
        return refusal


def _placed(refusal: Unsupported, node: fx.Node) -> ValueError:
    if node.target is written_through_a_view:
        return ValueError(f"cannot export a write to a part or a view of a tensor, {node.meta[PLACE]}")
    name = node.args[1] if node.target is getattr else getattr(node.target, "__name__", node.target)
    name = {"__getitem__": "indexing", "own_sites": "a sparse tensor"}.get(str(name), name)
    return ValueError(
        f"cannot export {name}, {node.meta.get(PLACE, Place())}" + "".join(f": {a}" for a in refusal.args)
    )


def _apply_rule(net: Builder, node: fx.Node, args: Any, kwargs: Any) -> Any:
    first = node.args[0] if node.args else None
    is_only_reader = isinstance(first, fx.Node) and len(first.users) == 1
    call = Call(_name_of(node), node.target, example(node), node.meta.get(VALUES), is_only_reader)
    operands = tree_leaves((args, kwargs), _is_value)
    refusal = next((operand for operand in operands if isinstance(operand, ValueError)), None)

    if node.target is written_through_a_view:
        raise Unsupported
    if node.target is operator.getitem and isinstance(args[0], list):
        if isinstance(member := args[0][args[1]], Unsupported):
            raise member
        return member
    takes_sites = isinstance(node.target, Operation) or node.target is group_norm
    if any(isinstance(operand, Columns) for operand in operands) and not takes_sites:
        try:
            return site_rules.move_columns(call, *args, **kwargs)
        except Unsupported:
            if refusal is None:
                raise Unsupported("coordinates can only have their columns picked and joined") from None
    if refusal is not None:
        raise refusal
    if any(isinstance(operand, site_rules.Points) for operand in operands) and node.target is not voxelize:
        raise Unsupported(
            "a model of one input must give it to voxelize as it is, in float32 or float64, to be reduced by the mean"
        )
    if epilogue := activation_of(node):
        return array_rules.activate(net, call, args[0], epilogue)
    if node.target not in RULES:
        raise Unsupported
    try:
        inspect.signature(RULES[node.target]).bind(net, call, *args, **kwargs)
    except TypeError:
        raise Unsupported("it has options that a network lacks") from None
    return RULES[node.target](net, call, *args, **kwargs)


def _is_value(value: Any) -> bool:
    return isinstance(value, (Array, Columns, site_rules.Points))


def _name_of(node: fx.Node) -> str:
    """A fused block has the place of its last call, but goes by the layer whose weights it first reads."""
    weights = (source for source in node.all_input_nodes if source.op == "placeholder" and VALUES in source.meta)
    place: Place = next(weights, node).meta.get(PLACE, Place())
    return place.module


def _output_node(name: str, node: fx.Node, value: Any) -> Node:
    if isinstance(value, ValueError):
        raise value
    try:
        return value.node if isinstance(value, Array) else site_rules.sites_of(value).node
    except Unsupported:
        raise ValueError(
            f"cannot export the result {name!r}, made {node.meta[PLACE]}: "
            "it is neither features nor coordinates that come from the input"
        ) from None
