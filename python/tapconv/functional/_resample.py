"""Reading a tensor's features elsewhere: at finer sites, at fewer, at those of other tensors, or at points."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tapconv import _grid
from tapconv._arguments import per_axis, require_tensor
from tapconv._grid import Geometry
from tapconv._ops.find_corners import find_corners
from tapconv._ops.operation import is_recorded
from tapconv._ops.prune_sites import prune_sites
from tapconv._ops.reduce import gather
from tapconv._ops.sites import own_sites
from tapconv._sites import Sites
from tapconv._tensor import SparseTensor, require_sparse, sites_of
from tapconv.functional._lookup import corners_around, find_cells, flat_points, from_origin


def upsample(
    x: SparseTensor, scale_factor: int | Sequence[int], sites: Sites | SparseTensor | None = None
) -> SparseTensor:
    """Nearest upsampling: each output site copies its parent, which lies at `position // scale_factor`.

    Args:
        x: The parents.
        scale_factor: For all axes or for each.
        sites: The output sites, or a tensor on them. Unless either grid is open, theirs divided by `scale_factor`,
            rounded either way, must be that of `x`. A site without a parent gets zeros. By default, all children in
            lexicographic order, which waits for the GPU once for each input `Sites` and factor.
    """
    require_sparse(x)
    scale = per_axis(scale_factor, len(x.spatial_shape), "scale_factor")
    sites = x.sites._reached(_blocks(scale)) if sites is None else sites_of(sites)
    fine, coarse = sites.spatial_shape, x.spatial_shape
    if sites._grid.is_open or x.sites._grid.is_open:
        _grid.require_same_axes(sites._grid, x.sites._grid)
    elif len(fine) != len(coarse) or any(abs(f - c * s) >= s for f, c, s in zip(fine, coarse, scale, strict=True)):
        raise ValueError(f"the grid of sites, {fine}, is not {coarse} upsampled by {scale}")
    return SparseTensor._on(sites, _read_sites(x, sites, scale))


def prune(x: SparseTensor, keep: Tensor) -> SparseTensor:
    """The rows where the boolean `keep` `[N]` is true, in their order. Waits for the GPU once."""
    require_sparse(x)
    require_tensor(keep, "keep")
    if keep.dtype is not torch.bool:
        raise TypeError(f"keep must hold booleans, not {keep.dtype}")
    coords, rows = prune_sites(x.sites._grid_coords, x.spatial_shape, keep)
    return SparseTensor._on(Sites._on(x.sites._grid, coords, x.sites._batch_size), gather(x.features, rows))


def add(a: SparseTensor, b: SparseTensor) -> SparseTensor:
    """The sum of two tensors of one width, and of one grid unless either is open. Each is zero where it has no site.

    Tensors on the same `Sites` object are added row by row. Otherwise the result lies on the union of their sites, in
    lexicographic order, and finding that waits for the GPU once.
    """
    _check_operands((a, b))
    if a.features.shape[1] != b.features.shape[1]:
        raise ValueError(f"cannot add {a.features.shape[1]} channels and {b.features.shape[1]}")
    sites, (first, second) = _align((a, b))
    return SparseTensor._on(sites, first + second)


def cat(tensors: Sequence[SparseTensor]) -> SparseTensor:
    """The channels of all the tensors side by side. The sites are as for `add`."""
    _check_operands(tensors)
    sites, features = _align(tensors)
    return SparseTensor._on(sites, torch.cat(features, dim=1))


def sample(x: SparseTensor, points: Tensor, mode: str = "linear", normalize: bool = True) -> Tensor:
    """The features at points between the sites, with gradients for the features and the points.

    Args:
        x: Cell `i` covers `[i, i + 1)`, and its features lie at `i + 0.5`.
        points: Floating `[..., 1 + D]`: the sample's index, then the position in cells.
        mode: `linear` interpolates between the 2^D centres around a point. `nearest` reads the cell that holds it.
        normalize: Whether the weights of the centres that are present are scaled to add up to one. Otherwise absent
            sites count as zeros.

    Returns:
        `[..., C]`, which is zero where there is nothing to read or the point is not finite.
    """
    require_sparse(x)
    if mode not in ("linear", "nearest"):
        raise ValueError(f"mode must be linear or nearest, not {mode!r}")
    flat = flat_points(points, x.sites)
    if mode == "nearest":
        values = _read_cells(x, from_origin(flat.detach(), x.sites._grid, floor=True))
        if is_recorded([flat]):  # An empty sum joins the points to the graph, with a gradient of zero.
            values = values + flat[:, :0].sum(1, keepdim=True).to(values.dtype)
    else:
        values = (_sample_rescaled if normalize else _sample_unscaled)(x, from_origin(flat, x.sites._grid))
    return values.view(*points.shape[:-1], values.shape[1])


def _sample_unscaled(x: SparseTensor, points: Tensor) -> Tensor:
    """Linear sampling in which absent sites are zeros."""
    table, weights = corners_around(x.sites, points)
    weights = weights.to(torch.promote_types(x.dtype, torch.float32))
    # A corner without weight is left out, or its NaN would reach a point that lies exactly on another centre.
    values = gather(x.features, table.where(weights > 0, -1), weights.detach())
    return values + _motion(x, table, weights, 0).to(values.dtype) if is_recorded([points]) else values


def _sample_rescaled(x: SparseTensor, points: Tensor) -> Tensor:
    sites = x.sites
    corners = find_corners(sites._grid_coords, sites.spatial_shape, sites._batch_size, points.detach(), x.dtype)
    values = gather(x.features, *corners)
    if not is_recorded([points]):
        return values
    table, weights = corners_around(sites, points)
    totals = weights.sum(1, keepdim=True)
    weights = (weights / totals.where(totals > 0, 1)).where(totals > 0, 0)
    # The weights add up to one, so subtracting `values` changes no derivative, but spares them a cancellation.
    return values + _motion(x, table, weights, values.detach()[:, None]).to(values.dtype)


def _motion(x: SparseTensor, table: Tensor, weights: Tensor, baseline: Tensor | int) -> Tensor:
    """Zeros, with the derivatives that linear sampling has through its weights, to any order."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    slopes: Tensor = gather(x.features, table.view(-1, 1)).unflatten(0, (-1, table.shape[1])).to(dtype) - baseline
    return ((weights - weights.detach()).to(dtype)[:, :, None] * slopes.where(slopes.isfinite(), 0)).sum(1)


def _read_cells(x: SparseTensor, points: Tensor, scale: Sequence[int] | None = None) -> Tensor:
    return gather(x.features, find_cells(x.sites, points, scale))


def _read_sites(x: SparseTensor, sites: Sites, scale: Sequence[int] | None = None) -> Tensor:
    return _read_cells(x, sites._shifted_coords(_grid.shift_onto(sites._grid, x.sites._grid, scale)), scale)


def _blocks(scale: tuple[int, ...]) -> Geometry:
    """Joins each cell to a block of this many cells in a finer grid."""
    return Geometry(scale, scale, (0,) * len(scale), (1,) * len(scale), transposed=True)


def _check_operands(tensors: Sequence[SparseTensor]) -> None:
    if not tensors:
        raise ValueError("tensors must not be empty")
    first = tensors[0]
    for x in tensors:
        require_sparse(x, "each operand")
        if x.features.device != first.features.device:
            raise ValueError(f"the operands' devices differ: {first.features.device} and {x.features.device}")


def _align(tensors: Sequence[SparseTensor]) -> tuple[Sites, list[Tensor]]:
    """Sites that cover all the tensors, and each one's features on them."""
    first = tensors[0]
    if all(x.sites._is(first.sites) for x in tensors):
        return first.sites, [x.features for x in tensors]
    grid = common_grid([x.sites._grid for x in tensors])
    known = [x.sites._batch_size for x in tensors if x.sites._batch_size is not None]
    batch_size = max(known) if len(known) == len(tensors) else None
    coords = torch.cat([x.sites._shifted_coords(_grid.shift_onto(x.sites._grid, grid)) for x in tensors])
    union = Sites._on(grid, own_sites(coords, grid.shape, batch_size, False), batch_size)._reached(
        _blocks((1,) * len(grid.shape))
    )
    return union, [_read_sites(x, union) for x in tensors]


def common_grid(grids: Sequence[_grid.Grid]) -> _grid.Grid:
    is_open = any(grid.is_open for grid in grids)
    for grid in grids:
        if len(grid.shape) != len(grids[0].shape) or (not is_open and grid.shape != grids[0].shape):
            raise ValueError(f"the operands' grids differ: {grids[0].shape} and {grid.shape}")
    return _grid.hull(grids) if is_open else grids[0]
