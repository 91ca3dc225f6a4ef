"""Operators on coordinates, which have no derivatives. Each is followed by the shapes that it gives a tracer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tapconv._backends.choice import for_values
from tapconv._backends.interface import Curve, Geometry
from tapconv._coords import require_unchanged_fakes, shifted, watch_fake, watched
from tapconv._ops.define import operator
from tapconv._ops.maps import coords_for, sites_at
from tapconv._sites import Sites


@operator()
def own_sites(coords: Tensor, grid: Sequence[int], batch_size: int | None, check: bool) -> Tensor:
    """An operator even without the check, since a compiler would optimise a plain copy away."""
    return coords_for(Sites(coords, grid, batch_size, check))


@own_sites.register_fake
def _(coords: Tensor, *_: Any) -> Tensor:
    return coords.new_empty(coords.shape, dtype=torch.int32)


@operator()
def shifted_coords(coords: Tensor, shift: Sequence[int]) -> Tensor:
    """An operator, so that the result has memory of its own, by which other operators may find their maps."""
    return shifted(watched(coords), shift)


@shifted_coords.register_fake
def _(coords: Tensor, shift: Sequence[int]) -> Tensor:
    require_unchanged_fakes([coords])
    return watch_fake(coords, coords.new_empty(coords.shape))


@operator()
def reached_sites(
    coords: Tensor,
    grid: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    batch_size: int | None,
) -> Tensor:
    geometry = Geometry(tuple(kernel), tuple(stride), tuple(padding), tuple(dilation), transposed)
    return coords_for(sites_at(coords, grid, batch_size)._reached(geometry))


@reached_sites.register_fake
def _(coords: Tensor, *_: Any) -> Tensor:
    require_unchanged_fakes([coords])
    return coords.new_empty(_unknown_rows(), coords.shape[1])


@operator()
def prune_sites(coords: Tensor, grid: Sequence[int], keep: Tensor) -> tuple[Tensor, Tensor]:
    kept, table = for_values(coords.device).prune_sites(watched(coords), grid, keep)
    return _alone(kept), _alone(table.rows)


@prune_sites.register_fake
def _(coords: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    require_unchanged_fakes([coords])
    rows = _unknown_rows()
    return coords.new_empty(rows, coords.shape[1]), coords.new_empty(rows, 1)


@operator()
def nonzero_sites(dense: Tensor) -> Tensor:
    return _alone(for_values(dense.device).nonzero_sites(dense))


@nonzero_sites.register_fake
def _(dense: Tensor) -> Tensor:
    return dense.new_empty(_unknown_rows(), dense.ndim - 1, dtype=torch.int32)


@operator()
def find_rows(
    coords: Tensor, grid: Sequence[int], batch_size: int | None, points: Tensor, scale: Sequence[int]
) -> Tensor:
    return for_values(coords.device).find_rows(watched(coords), grid, batch_size, points, scale).rows


@find_rows.register_fake
def _(coords: Tensor, grid: Sequence[int], batch_size: int | None, points: Tensor, *_: Any) -> Tensor:
    require_unchanged_fakes([coords])
    return coords.new_empty(points.shape[0], 1)


@operator()
def find_corners(
    coords: Tensor, grid: Sequence[int], batch_size: int | None, points: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    rows, weights, _ = for_values(coords.device).find_corners(watched(coords), grid, batch_size, points, dtype)
    assert weights is not None
    return rows, weights


@find_corners.register_fake
def _(
    coords: Tensor, grid: Sequence[int], batch_size: int | None, points: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    require_unchanged_fakes([coords])
    rows = coords.new_empty(points.shape[0], 2 ** len(grid))
    return rows, torch.empty_like(rows, dtype=torch.promote_types(dtype, torch.float32))


@operator(capturable=True)
def encode_sites(curve: str, coords: Tensor, grid: Sequence[int], batch_size: int) -> Tensor:
    return for_values(coords.device).encode_sites(Curve[curve], watched(coords), grid, batch_size)


@encode_sites.register_fake
def _(curve: str, coords: Tensor, *_: Any) -> Tensor:
    require_unchanged_fakes([coords])
    return coords.new_empty(coords.shape[0], dtype=torch.int64)


@operator(capturable=True)
def decode_sites(curve: str, codes: Tensor, grid: Sequence[int]) -> Tensor:
    return for_values(codes.device).decode_sites(Curve[curve], codes, grid)


@decode_sites.register_fake
def _(curve: str, codes: Tensor, grid: Sequence[int]) -> Tensor:
    return codes.new_empty(codes.numel(), 1 + len(grid), dtype=torch.int32)


def _unknown_rows() -> torch.SymInt:
    return torch.library.get_ctx().new_dynamic_size()


def _alone(tensor: Tensor) -> Tensor:
    """At the start of memory of its own, as a tracer assumes of a result. The library may put several in one block."""
    return tensor.clone(memory_format=torch.contiguous_format)
