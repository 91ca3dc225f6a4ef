"""The output sites of a layer with a window: those that it reaches, given ones, or its inputs' own, floored."""

from typing import Literal

from tapconv._grid import Geometry
from tapconv._ops.cache import cache_of
from tapconv._ops.schema import Map
from tapconv._sites import Sites
from tapconv._tensor import SparseTensor, sites_of
from tapconv._tracing import is_tracing, memoized

Target = Sites | SparseTensor | Literal["floor"] | None


def map_onto(
    source: Sites, sites: Target, geometry: Geometry, reversible: bool, channelwise: bool, pair_products: int = 0
) -> tuple[Sites, Map]:
    """The sites that a `sites` argument stands for, and the map onto them."""
    if sites is None:
        target = source._reached(geometry)
    elif not isinstance(sites, str):
        target = sites_of(sites)
    else:
        require_floor(sites, geometry.transposed)
        target = floored(source, geometry.stride)
        if target is source:  # A given grid would have to be the dense layer's, which an even kernel's cannot be.
            return source, source._map_onto(_opened(source), geometry, reversible, channelwise, pair_products)
    return target, source._map_onto(target, geometry, reversible, channelwise, pair_products)


def require_floor(sites: object, transposed: bool = False) -> None:
    if not isinstance(sites, str) or sites != "floor":
        raise ValueError(f'the only rule for sites is "floor", not {sites!r}')
    if transposed:
        raise ValueError('sites="floor" is for layers that go to a coarser grid: give a transposed layer its sites')


def floored(sites: Sites, stride: tuple[int, ...]) -> Sites:
    """Each `position // stride` once, on an open grid, so that none is lost. At stride 1, the same object."""
    if max(stride) == 1:
        return sites
    return _opened(sites)._reached(Geometry(stride, stride, (0,) * len(stride), (1,) * len(stride)))


@memoized
def same_padding(geometry: Geometry) -> Geometry:
    """As in PyTorch, a span that has no centre reaches one cell further up than down."""
    padding = tuple((size - 1) * step // 2 for size, step in zip(geometry.kernel, geometry.dilation, strict=True))
    return Geometry(geometry.kernel, geometry.stride, padding, geometry.dilation)


def _opened(sites: Sites) -> Sites:
    """The same rows without the far edges of a given grid."""
    if sites._grid.is_open:
        return sites
    coords, grid = sites._grid_coords, sites._grid._replace(is_open=True)
    if is_tracing():
        return Sites._on(grid, coords, sites._batch_size)
    cache = cache_of(coords)
    opened: Sites | None = cache.find(cache.entries, "opened")
    if opened is not None:
        return opened
    # Layers create other sites on this grid, so its coordinates are an alias, which has a cache of its own.
    alias = coords.detach()
    cache_of(alias).captured = cache.captured
    return cache.keep(cache.entries, "opened", Sites._on(grid, alias, sites._batch_size))
