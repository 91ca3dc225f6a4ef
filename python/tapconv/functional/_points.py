"""Between points and given sites: finding their rows, and carrying their features onto the sites."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tapconv._arguments import per_axis, require_tensor
from tapconv._backends.choice import is_capturing
from tapconv._ops.operation import is_recorded
from tapconv._ops.reduce import Links, reduce
from tapconv._sites import Sites
from tapconv._tensor import SparseTensor, sites_of
from tapconv._tracing import is_tracing
from tapconv.functional._loader import mark_rows, marked_sites
from tapconv.functional._lookup import corners_around, find_cells, flat_points, from_origin

REDUCTIONS = "mean", "sum", "max", "first", "mode"

_INT32_MAX = 2**31 - 1


def find_rows(sites: Sites | SparseTensor, points: Tensor, stride: int | Sequence[int] = 1) -> Tensor:
    """int32 `[...]`: the lowest row at the cell that holds each point, or -1. It never waits for the GPU.

    Args:
        sites: Or a tensor on them.
        points: Integer or floating `[..., 1 + D]`: the sample's index, then the position.
        stride: How many of the points' cells make one of the sites', for all axes or for each.
    """
    sites = sites_of(sites)
    stride = per_axis(stride, len(sites.spatial_shape), "stride")
    flat = flat_points(points, sites, allow_integers=True).detach()
    # Beyond this bound no stride brings a position back into a grid. A NaN is put there too.
    cells = flat.nan_to_num(2.0**62).floor().clamp(-(2.0**62), 2.0**62) if flat.is_floating_point() else flat
    samples, *positions = cells.long().unbind(1)
    positions = [axis // step - first for axis, step, first in zip(positions, stride, sites.origin, strict=True)]
    cells = torch.stack([samples, *positions], dim=1).clamp(-1, _INT32_MAX).int()
    return mark_rows(find_cells(sites, cells).view(points.shape[:-1]), sites._coords.shape[0])


def pool_points(values: Tensor, rows: Tensor, sites: Sites | SparseTensor, reduce: str = "mean") -> SparseTensor:
    """Combines the values of each site's points, channel by channel. A site without points gets zeros.

    Args:
        values: `[P, C]`. `first` and `mode` take integers too, such as labels.
        rows: Integers `[P]`: each point's row, as `voxelize` or `find_rows` gives it. Points at -1 are left out.
            Rows from anywhere else are checked, which waits for the GPU.
        sites: The output sites, or a tensor on them.
        reduce: `mean`, `sum`, `max`, `first`, or `mode`, which is the most common value and the least among equals.
            The gradient of the last three goes to the first point that has the chosen value.
    """
    sites = sites_of(sites)
    require_reduction(reduce)
    require_tensor(rows, "rows")
    if rows.is_floating_point() or rows.dtype is torch.bool:
        raise TypeError(f"rows must hold integers, not {rows.dtype}")
    if rows.ndim != 1 or rows.device != sites._device:
        raise ValueError(f"rows must be [points] on {sites._device}, not {list(rows.shape)} on {rows.device}")
    _check_values(values, "values", rows.shape[0], sites)
    if reduce not in ("first", "mode") and not values.is_floating_point():
        raise TypeError(f'the {reduce} takes floating values, not {values.dtype}: for labels, use reduce="mode"')
    _check_rows(rows, sites._coords.shape[0])
    return SparseTensor._on(sites, reduce_points(values, rows, sites._coords.shape[0], reduce))


def splat(features: Tensor, points: Tensor, sites: Sites | SparseTensor, normalize: bool = True) -> SparseTensor:
    """Shares each point's features among the 2^D centres around it, with gradients for the features and the points.

    Args:
        features: Floating `[P, C]`.
        points: Floating `[P, 1 + D]`, as for `sample`. One that is not finite is left out.
        sites: The output sites, or a tensor on them. The shares of absent ones are dropped.
        normalize: Whether a site gets the weighted mean of its points, or else their weighted sum, which is the
            adjoint of `sample` with `normalize=False`.
    """
    sites = sites_of(sites)
    flat = flat_points(points, sites)
    _check_values(features, "features", flat.shape[0], sites)
    if not features.is_floating_point():
        raise TypeError(f"features must be floating, not {features.dtype}")
    table, weights = corners_around(sites, from_origin(flat, sites._grid))
    wide = features.to(torch.promote_types(features.dtype, torch.float32))
    if normalize:  # A channel of ones gives each site's total weight.
        wide = torch.nn.functional.pad(wide, (0, 1), value=1)
    weights, rows = weights.to(wide.dtype), sites._coords.shape[0]

    # A corner without weight is left out, or a NaN would reach the neighbours of a point that lies on a centre.
    sums = reduce(wide, Links(table.where(weights > 0, -1), weights.detach(), scatters=True), "sum", rows)
    if is_recorded([flat]):  # Zeros that have the derivatives through the weights.
        motion = (weights - weights.detach())[:, :, None] * wide.where(wide.isfinite(), 0)[:, None]
        sums = sums + reduce(motion.flatten(0, 1), Links(table.view(-1, 1), scatters=True), "sum", rows)
    if normalize:
        sums, totals = sums[:, :-1], sums[:, -1:]
        sums = (sums / totals.where(totals > 0, 1)).where(totals > 0, 0)
    return SparseTensor._on(sites, sums.to(features.dtype))


def require_reduction(name: object) -> None:
    if not isinstance(name, str) or name not in REDUCTIONS:
        raise ValueError(f"reduce must be one of {', '.join(REDUCTIONS)}, not {name!r}")


def reduce_points(values: Tensor, rows: Tensor, count: int, reduction: str) -> Tensor:
    """`[count, C]` from `[P, C]`. A point whose row does not exist is left out."""
    if reduction in ("mean", "sum", "max"):
        table = rows if rows.dtype is torch.int32 else rows.long().clamp(-1, _INT32_MAX).int()
        return reduce(values, Links(table[:, None], scatters=True), reduction, count)
    rows = rows.long()
    rows = rows.where((rows >= 0) & (rows < count), count)  # One more row takes the points that have none.
    if reduction == "first":
        winners = _first_points(rows, count)[:, None].expand(-1, values.shape[1])
    else:
        winners = torch.stack([_most_common(column, rows, count) for column in values.detach().unbind(1)], dim=1)
    # A point wins in one row at most, so the gradient adds nothing up, except in the row of zeros that it discards.
    return torch.nn.functional.pad(values, (0, 0, 0, 1)).gather(0, winners)


def _first_points(rows: Tensor, count: int) -> Tensor:
    """Each row's first point, or the number of points if it has none."""
    points = torch.arange(rows.shape[0], device=rows.device)
    return rows.new_full((count + 1,), rows.shape[0]).scatter_reduce(0, rows, points, "amin")[:count]


def _most_common(values: Tensor, rows: Tensor, count: int) -> Tensor:
    """As `_first_points`, but among those that have the row's most common value."""
    order = values.argsort(stable=True)
    order = order[rows[order].argsort(stable=True)]
    rows, values = rows[order], values[order]
    runs = ((rows != rows.roll(1)) | (values != values.roll(1))).cumsum(0)
    lengths = runs.new_zeros(runs.shape[0] + 1).index_add(0, runs, torch.ones_like(runs))[runs]
    longest = lengths.new_zeros(count + 1).scatter_reduce(0, rows, lengths, "amax")
    places = _first_points(rows.where(lengths == longest[rows], count), count)
    return torch.cat([order, order.new_full((1,), order.shape[0])])[places]


def _check_rows(rows: Tensor, count: int) -> None:
    """A graph cannot wait for the answer, and so fails as PyTorch's indexing does."""
    if not is_tracing():
        while torch._C._functorch.is_functorch_wrapped_tensor(rows):  # `vmap` hides the values.
            rows = torch._C._functorch.get_unwrapped(rows)
        if marked_sites(rows) == count and not rows.is_cpu:
            return
    is_in_graph = is_tracing() or is_capturing(rows.device)
    if rows.is_meta or (is_in_graph and rows.is_mps):
        return
    rows = rows if rows.dtype is torch.int32 else rows.long()
    exist = ((rows >= -1) & (rows < count)).all()
    if is_in_graph:
        torch._assert_async(exist, "rows must be -1 or rows of the sites")
    elif not exist:
        raise ValueError(f"rows must be -1 or below the {count} sites, but they run from {rows.min()} to {rows.max()}")


def _check_values(values: Tensor, name: str, points: int, sites: Sites) -> None:
    require_tensor(values, name)
    if values.ndim != 2 or values.shape[0] != points or values.shape[1] == 0:
        raise ValueError(f"{name} must be [{points}, channels], one row per point, not {list(values.shape)}")
    if values.device != sites._device:
        raise ValueError(f"{name} are on {values.device}, but the sites are on {sites._device}")
