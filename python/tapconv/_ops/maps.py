"""Building maps. Each is kept with its coordinates, and in a graph it is a value that layers share."""

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tapconv import _core
from tapconv._backends.choice import choice_for
from tapconv._backends.metal import operations as metal
from tapconv._backends.pytorch.pairs import PairMap, pair_map
from tapconv._grid import Geometry, Pairing
from tapconv._ops.cache import cache_of, unchanged
from tapconv._ops.operation import Operation
from tapconv._ops.schema import Axes, Map, MapNode
from tapconv._ops.sites import shifted

_P = ParamSpec("_P")


class _MapOperation(Operation[_P, Map]):
    """Its first argument is the input's coordinates, and its last says whether the map is channelwise."""

    def _call_operator(self, arguments: Sequence[Any]) -> MapNode:
        if is_dynamo_compiling():  # Its graphs repeat the node, and share the map when they run.
            handle = super()._call_operator(arguments)
        else:
            nodes, key = _nodes_of_trace(), repr([self.name, *(id(a) if torch.is_tensor(a) else a for a in arguments)])
            if key not in nodes:  # Keeping the arguments keeps their ids from being reused.
                nodes[key] = super()._call_operator(arguments), arguments
            handle = nodes[key][0]
        outputs = arguments[1] if isinstance(arguments[1], Tensor) else arguments[0]
        return MapNode(handle, arguments[0].shape[0], outputs.shape[0])

    def _call_unrecorded(self, *arguments: Any) -> Any:
        result = super()._call_unrecorded(*arguments)
        return [result] if isinstance(result, MapNode) else result  # Autograd would take a tuple for several results.

    def _call_watched(self, arguments: Sequence[Any]) -> Any:
        result = super()._call_watched(arguments)
        return result[0] if isinstance(result, list) else result

    def _build(self, arguments: Sequence[Any]) -> Any:
        """A map is read by the back end that built it, which must therefore have its readers too."""
        choice = choice_for(unchanged(arguments[0]).device)
        native = choice[self._native_name] and choice["conv_grads"] and (not arguments[-1] or choice["reduce_grad"])
        if native:
            return self._native(*arguments)
        return self._run_in_python(arguments[0].device, self.check(*arguments), *arguments)


class _SubmanifoldMap(_MapOperation[_P]):
    def run(self, arguments: tuple[Any, ...]) -> Any:
        cache = cache_of(arguments[0])
        if cache.copies:
            cache.require_unchanged()
        key = choice_for(cache.device).name, arguments[1:]
        return cache.find(cache.entries, key) or cache.keep(cache.entries, key, self._build(arguments))


class _StridedMap(_MapOperation[_P]):
    """A reversible map serves every request, and a native one serves the opposite direction too."""

    def run(self, arguments: tuple[Any, ...]) -> Any:
        coords, output_coords, pairing, reversible, _, channelwise = arguments
        inputs, outputs = cache_of(coords), cache_of(output_coords)
        if inputs.copies or outputs.copies:
            inputs.require_unchanged()
            outputs.require_unchanged()
        if inputs.between is None:
            inputs.between = weakref.WeakKeyDictionary()
        kind = choice_for(inputs.device).name, pairing, channelwise
        table = inputs.between.get(outputs)
        if table and (map := inputs.find(table, (kind, reversible)) or inputs.find(table, (kind, True))):
            return map
        if outputs.between and (table := outputs.between.get(inputs)):
            opposite = Pairing(pairing.output_shape, pairing.input_shape, pairing.geometry.reversed(), pairing[3])
            if isinstance(map := inputs.find(table, ((kind[0], opposite, channelwise), True)), _core.Map):
                return map.transposed()
        unchanged(output_coords)
        return inputs.keep(inputs.between.setdefault(outputs, {}), (kind, reversible), self._build(arguments))


def _nodes_of_trace() -> dict[str, Any]:
    """The maps in the graph that is being recorded."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    mode = getattr(proxies, "get_proxy_mode", lambda: None)()
    return {} if mode is None else vars(mode.tracer).setdefault("_tapconv_maps", {})


def _handle(coords: Tensor) -> Map:
    """What a tracer has in place of a map."""
    return cast(Map, coords.new_empty(1, dtype=torch.uint8))


@_SubmanifoldMap
def submanifold_map(coords: Tensor, grid: Axes, kernel: Axes, dilation: Axes, ordered: bool, channelwise: bool) -> Map:
    """A `channelwise` map is laid out for depthwise layers and pooling.

    In an `ordered` one a GPU groups the rows by their taps, which takes longer to build and speeds up each layer.
    """
    return _handle(coords)


@submanifold_map.native
def _(coords: Tensor, grid: Axes, kernel: Axes, dilation: Axes, ordered: bool, channelwise: bool) -> Map:
    products = 0 if ordered else 1  # In `MapOptions`, 0 always orders the rows, and 1 is too little work to.
    return _core.submanifold_map(coords, grid, kernel, dilation, channelwise, products, cache_of(coords).take_index())


@submanifold_map.pytorch
def _(meta: _core.Map, coords: Tensor, grid: Axes, kernel: tuple[int, ...], dilation: tuple[int, ...], *_: bool) -> Map:
    padding = tuple(size // 2 * step for size, step in zip(kernel, dilation, strict=True))
    map = pair_map(meta, coords, grid, coords, grid, Geometry(kernel, (1,) * len(grid), padding, dilation))
    every_row = torch.arange(map.output_rows, device=coords.device)
    map.taps[len(map.taps) // 2] = every_row, every_row
    return map


@submanifold_map.metal
def _(
    meta: _core.Map, coords: Tensor, grid: Axes, kernel: Axes, dilation: Axes, _: bool, channelwise: bool
) -> Map | None:
    return None if channelwise else metal.submanifold_map(meta, coords, grid, kernel, dilation)


def _strided(shapes: Callable[_P, Map]) -> Operation[_P, Map]:
    return _StridedMap(shapes, native_name="conv_map")


@_strided
def strided_map(
    coords: Tensor, output_coords: Tensor, pairing: Pairing, reversible: bool, pair_products: int, channelwise: bool
) -> Map:
    """Between any two sets of sites. Only a `reversible` map gives the input a gradient.

    `pair_products` is `C_in * C_out` in inference, or 0. A GPU orders a one-way map's rows only if that repays it.
    """
    return _handle(coords)


@strided_map.native
def _(
    coords: Tensor, output_coords: Tensor, pairing: Pairing, reversible: bool, products: int, channelwise: bool
) -> Map:
    sides = _sides(coords, output_coords, pairing)
    indexes = cache_of(sides[0]).take_index(), cache_of(sides[2]).take_index() if reversible else None
    return _core.conv_map(*sides, reversible, channelwise, 0 if reversible else products, *indexes)


@strided_map.pytorch
def _(meta: _core.Map, coords: Tensor, output_coords: Tensor, pairing: Pairing, *_: int) -> Map:
    return pair_map(meta, *_sides(coords, output_coords, pairing))


@strided_map.metal
def _(
    meta: _core.Map, coords: Tensor, output_coords: Tensor, pairing: Pairing, _: bool, __: int, channelwise: bool
) -> Map | None:
    return None if channelwise else metal.strided_map(meta, *_sides(coords, output_coords, pairing))


def _sides(inputs: Tensor, outputs: Tensor, pairing: Pairing) -> tuple[Tensor, Axes, Tensor, Axes, Geometry]:
    if pairing.coarse_shift and pairing.geometry.transposed:
        inputs = shifted(inputs, pairing.coarse_shift)
    elif pairing.coarse_shift:
        outputs = shifted(outputs, pairing.coarse_shift)
    return inputs, pairing.input_shape, outputs, pairing.output_shape, pairing.geometry


def count_pairs(map: Map) -> int:
    """How many rows the map's outputs read in all. Waits for the GPU."""
    assert not isinstance(map, MapNode)
    return sum(rows.shape[0] for rows, _ in map.taps) if isinstance(map, PairMap) else _core.count_pairs(map)
