"""The rules for coordinates, sites and maps."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tapconv import _grid
from tapconv._grid import Geometry, Pairing
from tapconv._network.file import Capacity, Node
from tapconv._network.values import UNKNOWN, Array, Builder, Call, Columns, Sites, Unsupported, rule
from tapconv._ops.find_rows import find_rows
from tapconv._ops.maps import strided_map, submanifold_map
from tapconv._ops.reached_sites import reached_sites
from tapconv._ops.schema import Axes
from tapconv._ops.sites import own_sites, shifted_coords
from tapconv._ops.voxelize import grid_within, voxelize

_EVERY_ROW = slice(None)
_KEEPS_COLUMNS = "clone", "contiguous", "detach", "int", "long", "to", "type", "cpu", "cuda", torch.clone
_MOVES_COLUMNS = "unsqueeze", "flip", "index_select", "unbind", torch.unsqueeze, torch.flip, torch.index_select
_JOINS = torch.cat, torch.concat, torch.stack


class Points(NamedTuple):
    """The input of a network that voxelises."""

    dtype: torch.dtype
    columns: int


class Stacked(NamedTuple):
    """The rows of several sets of sites, on their way to a union."""

    parts: tuple[Sites, ...]


class Parents(NamedTuple):
    """A table of the row of `parents` that each of `children` lies in."""

    parents: Sites
    children: Sites
    scale: tuple[int, ...]


def all_columns(sites: Sites) -> Columns:
    return Columns(sites, torch.arange(1 + len(sites.grid))[None])


def sites_of(value: Any) -> Sites:
    """The sites whose coordinates these are."""
    if isinstance(value, Columns) and value.doubt:
        raise value.doubt
    if not isinstance(value, Columns) or not torch.equal(value.sources, all_columns(value.sites).sources):
        raise Unsupported("its coordinates are not those of a sparse tensor")
    return value.sites


def move_columns(call: Call, *args: Any, **kwargs: Any) -> Any:
    """Any call on coordinates that keeps their rows. It is made on the numbers of the columns, in place of values."""
    first = args[0]
    if call.target in _JOINS:
        return _join_columns(call, *args, **kwargs)
    if not isinstance(first, Columns):
        raise Unsupported
    if call.target in _KEEPS_COLUMNS and call.result.dtype in (torch.int32, torch.int64):
        return first
    if call.target == "__getitem__":
        index = args[1]
        keeps_rows = isinstance(index, tuple) and (index[0] is ... or index[0] == _EVERY_ROW) and len(index) == 2
        keeps_rows = keeps_rows and (first.sources.ndim == 2 or index[1] is None)
    else:
        axes = [*args[1:2], *(kwargs[name] for name in ("dim", "dims") if name in kwargs)]
        rank = first.sources.ndim + (call.target in ("unsqueeze", torch.unsqueeze))
        keeps_rows = call.target in _MOVES_COLUMNS and rank == 2 and axes in ([1], [-1], [[1]], [[-1]], [(1,)], [(-1,)])
    if not keeps_rows or any(isinstance(leaf, (Columns, Exception)) for leaf in [*args[1:], *kwargs.values()]):
        raise Unsupported
    function = getattr(Tensor, call.target) if isinstance(call.target, str) else call.target
    moved = function(first.sources, *args[1:], **kwargs)
    return first._replace(sources=moved) if isinstance(moved, Tensor) else [first._replace(sources=m) for m in moved]


def _join_columns(call: Call, parts: Sequence[Any], dim: int = 0) -> Any:
    if dim == 0 and call.target is not torch.stack:
        return Stacked(tuple(map(sites_of, parts)))
    known = [part for part in parts if isinstance(part, Columns)]
    if not known or dim not in (1, -1) or call.result.ndim != 2 or len({part.sites for part in known}) > 1:
        raise Unsupported
    # Models work out the sample's index in many ways, so `own_sites` checks that column by its values.
    unknown = torch.full([1] * known[0].sources.ndim, UNKNOWN)
    sources = call.target([part.sources if isinstance(part, Columns) else unknown for part in parts], dim)
    doubts = [part.doubt if isinstance(part, Columns) else part for part in parts]
    doubt = next((doubt for doubt in reversed(doubts) if isinstance(doubt, Exception)), None)
    if sources.shape[1] != call.result.shape[1]:
        raise doubt or Unsupported
    return Columns(known[0].sites, sources, doubt)


@rule(own_sites)
def _(net: Builder, call: Call, coords: Any, grid: Axes, batch_size: int | None, check: bool) -> Any:
    if isinstance(coords, Stacked):
        return coords
    if not isinstance(coords, Columns):
        raise Unsupported("its coordinates do not come from the input")
    assert call.values is not None
    sites, (sample, *columns) = coords.sites, coords.sources[0].tolist()
    is_sample = sample == 0 or (sites.samples is not None and torch.equal(call.values[:, 0], sites.samples))
    if not is_sample or sorted(columns) != list(range(1, 1 + len(sites.grid))):
        raise coords.doubt or Unsupported("its coordinates are not the sample's index and then each axis of the input")
    axes, grid = tuple(column - 1 for column in columns), tuple(grid)

    if not sites.batch_size:
        sites.grid = tuple(grid[axes.index(axis)] for axis in range(len(axes)))
        sites.batch_size = batch_size or int(call.values[:, 0].max()) + 1
        sites.node.fields.update(grid=sites.grid, box=sites.grid, batch_size=sites.batch_size)
    return all_columns(regridded(net, call, sites, grid, axes, batch_size))


def regridded(
    net: Builder, call: Call, sites: Sites, grid: Axes, axes: Axes | None = None, batch_size: int | None = None
) -> Sites:
    """The same rows in a grid that is at least as large, with their `axes` in this order."""
    in_order, grid, batch_size = tuple(range(len(grid))), tuple(grid), batch_size or sites.batch_size
    axes = tuple(axes or in_order)
    held = tuple(sites.grid[axis] for axis in axes)
    if any(map(operator.lt, (batch_size, *grid), (sites.batch_size, *held))):
        raise Unsupported(
            f"its grid {grid} of {batch_size} samples does not hold that of its sites, {held} of {sites.batch_size}"
        )
    if (axes, grid, batch_size) == (in_order, sites.grid, sites.batch_size):
        return sites

    def regrid() -> Sites:
        node = net.add("regrid", call.name, sites=sites.node, axes=axes, grid=grid, batch_size=batch_size)
        return Sites(node, grid, batch_size, sites.samples)

    return net.share((sites, axes, grid, batch_size), regrid)  # type: ignore[no-any-return]


@rule(shifted_coords)
def _(net: Builder, call: Call, coords: Any, shift: Axes) -> Any:
    if any(shift):
        raise Unsupported("its sites are on an open grid")
    return coords


@rule(voxelize)
def _(net: Builder, call: Call, points: Any, voxel_size: Sequence[float], bounds: Sequence[float] | None) -> Any:
    if bounds is None:
        raise Unsupported("it needs bounds")
    if not isinstance(points, Points) or net.nodes:
        raise Unsupported("only a model's one input can be voxelised, once and as it is")
    coords, means, _ = call.result
    numbers = [float(number) for number in (*voxel_size, *bounds)]
    node = net.add("voxelize", "voxels", points=list(points), numbers=numbers, capacity=Capacity(len(coords)))
    sites = Sites(node, tuple(grid_within(voxel_size, bounds)), 1, torch.zeros(len(coords), dtype=torch.int32))
    features = Array(net.add("voxel_means", "means", sites=node), means.dtype, tuple(means.shape), True)
    return [all_columns(sites), features, Unsupported("a network does not keep each point's row")]


@rule(reached_sites)
def _(net: Builder, call: Call, coords: Any, grid: Axes, geometry: Geometry, batch_size: int | None) -> Columns:
    capacity = Capacity(len(call.result))
    if isinstance(coords, Stacked):
        ones = (1,) * len(grid)
        if geometry[:4] != (ones, ones, (0,) * len(grid), ones) or {part.grid for part in coords.parts} != {grid}:
            raise Unsupported("the rows of several tensors can only be joined by a sum or a concatenation")
        sites = coords.parts[0]
        for part in coords.parts[1:]:
            node = net.add("union", call.name, first=sites.node, second=part.node, capacity=capacity)
            sites = Sites(node, sites.grid, max(sites.batch_size, part.batch_size))
        return all_columns(sites)
    source = regridded(net, call, sites_of(coords), grid)  # An open grid grows, so that no input is lost.
    node = net.add("reached_sites", call.name, sites=source.node, geometry=list(geometry), capacity=capacity)
    return all_columns(Sites(node, _grid.reached(_grid.from_zero(source.grid), geometry).shape, source.batch_size))


@rule(submanifold_map)
def _(
    net: Builder, call: Call, coords: Any, grid: Axes, kernel: Axes, dilation: Axes, _: bool, channelwise: bool
) -> Any:
    sites = sites_of(coords).node
    fields = {"sites": sites, "kernel": tuple(kernel), "dilation": tuple(dilation), "channelwise": channelwise}
    return net.share(tuple(fields.values()), lambda: net.add("submanifold_map", call.name, **fields))


@rule(strided_map)
def _(
    net: Builder, call: Call, coords: Any, output_coords: Any, pairing: Pairing, _: bool, __: int, channelwise: bool
) -> Any:
    if pairing.coarse_shift:
        raise Unsupported("its sites are on an open grid, and lie too far apart")
    input = regridded(net, call, sites_of(coords), pairing.input_shape).node
    output, geometry = regridded(net, call, sites_of(output_coords), pairing.output_shape).node, pairing.geometry

    def make() -> Node:
        if (opposite := net.find(output, input, geometry.reversed(), channelwise)) is not None:
            opposite.fields["reversible"] = True
            return net.add("transposed_map", call.name, map=opposite, output=output)
        options = {"reversible": False, "channelwise": channelwise}
        return net.add("conv_map", call.name, input=input, output=output, geometry=list(geometry), **options)

    return net.share((input, output, geometry, channelwise), make)


@rule(find_rows)
def _(net: Builder, call: Call, coords: Any, grid: Axes, batch_size: int | None, points: Any, scale: Axes) -> Parents:
    return Parents(sites_of(coords), sites_of(points), tuple(scale))
