"""The passes over a network's structure: its sites and maps, which depend on coordinates alone."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from tapconv._graph.nodes import WRITES, calls, example, replace
from tapconv._ops.cache import share_index
from tapconv._ops.indices import follow_indices, indices_from, version_of
from tapconv._ops.maps import strided_map, submanifold_map
from tapconv._ops.operation import OPERATIONS
from tapconv._ops.reached_sites import levels_and_maps, reached_levels, reached_sites
from tapconv._ops.schema import NO_MAP, MapNode, replaced
from tapconv._ops.sites import own_sites
from tapconv._tracing import assume_rows

_MAPS = submanifold_map, strided_map
_PURE = getattr, operator.getitem, operator.not_, "new_empty", assume_rows, indices_from, version_of
_IS_TRANSPOSE = "tapconv_is_transpose"  # Of a map that is another one, read the other way.
_SYMBOLS = torch.SymInt, torch.SymBool, torch.SymFloat


def call_operations(graph: Graph) -> None:
    """Replaces tapconv's operators by their operations, which skip the dispatcher and hand maps on as they are."""

    def unwrapped(value: Any) -> Any:
        return value if not isinstance(value, MapNode) else value.handle or NO_MAP

    for node in graph.nodes:
        operator = getattr(node.target, "overloadpacket", None)
        if operator is not None and node.target.namespace == "tapconv" and operator.__name__ in OPERATIONS:
            operation = OPERATIONS[operator.__name__]
            replace(node, operation, tuple(replaced(a, unwrapped) for a in operation.arguments_from(node.args)))


def share(graph: Graph) -> None:
    """Keeps one node for each map, each level of sites and each size. Their coordinates are never written to."""
    earlier: dict[str, Node] = {}
    for node in list(graph.nodes):
        if calls(node, *_MAPS, reached_sites):
            key = repr((node.target.name, node.args))
        elif _is_symbol(node) and not calls(node, version_of):
            key = repr(example(node))
        else:
            continue
        if (same := earlier.setdefault(key, node)) is not node and node.op != "placeholder":
            node.replace_all_uses_with(same)
            graph.erase_node(node)


def drop_unused(graph: Graph) -> None:
    """FX's own pass would drop calls that work in place."""
    for node in reversed(graph.nodes):
        is_query = _is_symbol(node) or isinstance(example(node), torch.Size)
        if (is_query or calls(node, *_PURE)) and not node.users and node.op != "placeholder":
            graph.erase_node(node)


def build_early(graph: Graph) -> list[int]:
    """Builds all levels below each set of sites with one wait for the GPU, before the first layer on them.

    Their maps stay with their first layers: the host then builds each while the GPU works on the level above.
    Returns the number of levels in each such chain.
    """
    _pair_opposite_maps(graph)
    chains = []
    for node in list(graph.nodes):
        if calls(node, reached_sites):
            chains.append(_merge_levels(graph, node))
    return chains


def _pair_opposite_maps(graph: Graph) -> None:
    """One reversible map is quicker to build than a strided layer's and its inverse layer's."""
    earlier: dict[str, Node] = {}
    for node in graph.find_nodes(op="call_function", target=strided_map):
        inputs, outputs, pairing, *_, channelwise = node.args
        if opposite := earlier.get(repr((outputs, inputs, pairing.geometry.reversed(), channelwise))):
            opposite.update_arg(3, True)
            node.meta[_IS_TRANSPOSE] = True
        earlier[repr((inputs, outputs, pairing.geometry, channelwise))] = node


def _merge_levels(graph: Graph, first: Node) -> int:
    root, grid, _, batch_size = first.args
    assert isinstance(root, Node)
    # The maps of the given sites come along, for `build_maps_while_waiting`.
    end = root if root.op != "placeholder" else graph.find_nodes(op="placeholder")[-1]
    for node in list(root.users):
        if calls(node, submanifold_map) and node < first and _move_after(end, node):
            end = max(end, node)
    early = _move_after(end, first)
    chain = [first]
    while following := [user for user in chain[-1].users if calls(user, reached_sites) and user.args[3] is batch_size]:
        if not _move_after(chain[-1], following[0]):
            break
        chain.append(following[0])

    checks = calls(root, own_sites, follow_indices) and root.args[1:4] == (grid, batch_size, True)
    # A check of int64 coordinates must see them before they are narrowed.
    takes_check = early and checks and example(root.args[0]).dtype is torch.int32
    if takes_check:
        root.update_arg(3, False)
    with graph.inserting_after(chain[-1]):
        levels = graph.call_function(reached_levels, (root, [n.args[1:3] for n in chain], batch_size, takes_check))
    levels.meta |= {WRITES: [], "example_value": [example(node) for node in chain]}
    end = levels
    for index, node in enumerate(chain):
        replace(node, operator.getitem, (levels, index))
        end.append(end := node)
    return len(chain)


def postpone_copies(graph: Graph) -> None:
    """Indices that only the caller sees are copied last, when the host would otherwise wait for the GPU."""
    output = graph.output_node()
    for node in graph.find_nodes(op="call_function", target=indices_from):
        versions = [user for user in node.users if calls(user, version_of)]
        if all(user is output or user in versions for reader in (node, *versions) for user in reader.users):
            for moved in node, *versions:
                output.prepend(moved)


def share_indexes(graph: Graph) -> None:
    """A GPU looks sites up in an index. Where several maps will need that of one level, it is built once."""
    readers: dict[Any, list[Node]] = {}
    for node in graph.nodes:
        if calls(node, *_MAPS) and _IS_TRANSPOSE not in node.meta:
            for coords in node.args[: 2 if calls(node, strided_map) and node.args[3] else 1]:
                readers.setdefault(coords, []).append(node)
    for coords, maps in readers.items():
        if len(maps) > 1:
            with graph.inserting_before(maps[0]):
                graph.call_function(share_index, (coords, len(maps)))


def build_maps_while_waiting(graph: Graph) -> None:
    """Hands each search for sites those maps of its input that come before it, but are read only after it."""
    for search in graph.find_nodes(op="call_function", target=reached_levels):
        root, levels, *_ = search.args
        earlier = [node for node in sorted(root.users) if calls(node, submanifold_map) and node < search]
        if maps := [node for node in earlier if all(search < user for user in node.users)]:
            replace(search, levels_and_maps, (*search.args, [node.args[1:] for node in maps]))
            for index, node in enumerate(maps, len(levels)):
                replace(node, operator.getitem, (search, index))
                search.append(node)


def _move_after(place: Node, node: Node) -> bool:
    """Brings the node forward to `place`, with the arithmetic of its grids. Returns whether it could."""
    if node <= place:
        return True
    moved, unseen = {node}, [node]
    while unseen:
        for source in unseen.pop().all_input_nodes:
            if source > place and source not in moved:
                if not (_is_symbol(source) and all(map(_is_symbol, source.all_input_nodes))):
                    return False
                moved.add(source)
                unseen.append(source)
    for source in sorted(moved):
        place.append(place := source)
    return True


def _is_symbol(node: Node) -> bool:
    return isinstance(example(node), _SYMBOLS)
