"""A model's network, once a second call on another scan has shown that the first one's was not the example's alone."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tapconv._network.file import Node, Program, encode_node
from tapconv._network.lower import lower
from tapconv._network.record import Place

# On each axis, for a model that fits its grid to each scan. A room of 2 cm voxels may then be 300 m long.
_WIDE_EXTENT = 1 << 14
_NEED_THE_GRID = "to_dense", "regrid"


def trace(model: Callable[..., Any], inputs: Sequence[Tensor]) -> Program:
    program, reads = lower(model, inputs)
    other = lower(model, other_inputs := _other_scan(inputs)).program
    first, second = program.nodes[0], other.nodes[0]
    if first.kind == "coords" and first.fields["grid"] != second.fields["grid"]:
        _widen_grid(program, [_margin(first, inputs[1]), _margin(second, other_inputs[1])], reads)
        second.fields.update(grid=first.fields["grid"], box=first.fields["box"])
    if difference := _first_difference(program, other):
        raise ValueError(
            f"cannot export a model whose code depends on the scan: on a second one {difference}. It may use the "
            f"number of sites, random numbers, or an operation that PyTorch does not see{_listed(reads)}"
        )
    return program


def _other_scan(inputs: Sequence[Tensor]) -> list[Tensor]:
    """One more row, of the last sample, and other values. It fits every grid that the example does."""
    features, *coords = (torch.cat([tensor, tensor[-1:]]).detach() for tensor in inputs)
    if not coords:
        return [features[::2]]
    return [features.flip(0) / 2, torch.cat([coords[0][:, :1], coords[0][:, 1:] // 2], dim=1)]


def _first_difference(program: Program, other: Program) -> str | None:
    indices = {node: index for nodes in (program.nodes, other.nodes) for index, node in enumerate(nodes)}
    for node, twin in itertools.zip_longest(program.nodes, other.nodes):
        if node is None or twin is None or encode_node(node, indices) != encode_node(twin, indices):
            return f"the {(node or twin).kind} node {(node or twin).place} differs"
    outputs = [([indices[node] for _, node in each.outputs], each.structure) for each in (program, other)]
    return None if outputs[0] == outputs[1] else "the result has other members"


def _margin(node: Node, coords: Tensor) -> int:
    """The fewest empty cells that the model has left beyond the last site of any axis."""
    return int((torch.tensor(node.fields["grid"]) - 1 - coords[:, 1:].amax(0).cpu()).min())


def _widen_grid(program: Program, margins: list[int], reads: list[Place]) -> None:
    """Where no layer comes near the far edges of a grid, a larger one gives the same results."""
    scales: dict[Node, int] = {}  # The side of a level's cell, and how far its sites can lie beyond the input's,
    reaches: dict[Node, int] = {}  # both in the input's cells, and both at most.
    for node in program.levels:
        scale = max((scales.get(source, 1) for source in node.sources()), default=1)
        reach = max((reaches.get(source, 0) for source in node.sources()), default=0)
        if node.kind == "reached_sites":
            kernel, stride, padding, dilation, transposed = node.fields["geometry"]
            reach += scale * (max(kernel) * max(dilation) + max(padding))
            scale *= 1 if transposed else max(stride)
        scales[node], reaches[node] = scale, reach
    margin = max(reaches[node] + scales[node] - 1 for node in program.levels)
    if min(margins) < margin or any(node.kind in _NEED_THE_GRID for node in program.nodes):
        raise ValueError(
            "cannot export a model that fits its grid to each scan, if its results may depend on that grid: give it a "
            f"fixed spatial_shape, or {margin} spare cells on each axis and no dense output{_listed(reads)}"
        )
    fields = program.nodes[0].fields
    fields["grid"] = tuple(max(_WIDE_EXTENT, 1 << (2 * extent).bit_length()) for extent in fields["grid"])
    fields["box"] = tuple(extent - margin for extent in fields["grid"])


def _listed(reads: list[Place]) -> str:
    return f". It reads coordinates into Python {'; and '.join(map(str, dict.fromkeys(reads)))}" if reads else ""
