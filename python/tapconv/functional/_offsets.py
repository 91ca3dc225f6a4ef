"""Kernels that are lists of offsets. The engine's maps are boxes, so these gather their rows through a table."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tapconv import _grid
from tapconv._arguments import autocast, per_axis, require_size, require_tensor
from tapconv._ops.cache import cache_of
from tapconv._ops.find_rows import find_rows
from tapconv._ops.reduce import gather
from tapconv._sites import Sites
from tapconv._tensor import SparseTensor, require_sparse, sites_of
from tapconv._tracing import is_watched
from tapconv.functional._targets import floored
from tapconv.functional._tiled import tiled_matmul

Offsets = tuple[tuple[int, ...], ...]

_MAX_OFFSET = 2**29
_INT32_MAX = 2**31 - 1


def offset_conv(
    x: SparseTensor,
    weight: Tensor,
    offsets: Sequence[Sequence[int]] | Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    sites: Sites | SparseTensor | None = None,
    transposed: bool = False,
) -> SparseTensor:
    """Convolves `x` with a kernel of any shape, such as a cross: a tap reads `input = output * stride + offset`.

    Every tap finds the lowest row at its site. The layer stores a row of features for each output and tap, so a kernel
    that fills a box is better given to `sparse_conv`.

    Args:
        x: Features `[N, C_in]`.
        weight: `[C_out, taps, C_in]`.
        offsets: Integers `[taps, D]`. Reading them from a GPU waits for it.
        bias: `[C_out]`.
        stride: For all axes or for each.
        sites: The output sites, or a tensor on them, on any grid. By default those of `sites="floor"`, which at
            stride 1 are the input's.
        transposed: Whether a tap writes `output = input * stride + offset` instead. That takes `sites`.
    """
    require_sparse(x)
    require_tensor(weight, "weight")
    dimensions, channels = len(x.spatial_shape), x.features.shape[1]
    offsets, stride = checked_offsets(offsets, dimensions), per_axis(stride, dimensions, "stride")
    if weight.shape[1:] != (len(offsets), channels):
        raise ValueError(
            f"weight must be [C_out, {len(offsets)}, {channels}] for these offsets and features, "
            f"not {list(weight.shape)}"
        )
    features, weight = autocast(x.features), autocast(weight)
    if bias is not None:
        require_tensor(bias, "bias")
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"bias must be [{weight.shape[0]}], not {list(bias.shape)}")
        bias = autocast(bias)
    for name, operand in ("weight", weight), ("bias", bias):
        if operand is not None and (operand.dtype, operand.device) != (features.dtype, features.device):
            raise ValueError(
                f"{name} is {operand.dtype} on {operand.device}, but the features are {features.dtype} on {x.device}"
            )
    if transposed and sites is None:
        raise ValueError("a transposed offset_conv must be given its sites")

    target = floored(x.sites, stride) if sites is None else sites_of(sites)
    table = offset_table(x.sites, target, offsets, stride, transposed)
    rows = gather(features, table.view(-1, 1)).view(table.shape[0], len(offsets) * channels)
    [[sums]] = tiled_matmul([[rows]], [[weight.flatten(1).T]])
    return SparseTensor._on(target, sums if bias is None else sums + bias)


def checked_offsets(offsets: Sequence[Sequence[int]] | Tensor, dimensions: int | None = None) -> Offsets:
    try:
        result = tuple(tuple(offset) for offset in (offsets.tolist() if hasattr(offsets, "tolist") else offsets))
    except TypeError:
        result = ()
    if not result or any(len(offset) != (dimensions or len(result[0])) for offset in result):
        raise ValueError(f"offsets must be [taps, {dimensions or 'D'}] with at least one tap, not {offsets!r}")
    if not all(isinstance(cells, int) and abs(cells) <= _MAX_OFFSET for offset in result for cells in offset):
        raise ValueError(f"offsets must hold integers of at most {_MAX_OFFSET} cells, not {offsets!r}")
    return result


def offset_table(source: Sites, target: Sites, offsets: Offsets, stride: tuple[int, ...], transposed: bool) -> Tensor:
    """int32 `[outputs, taps]`: the input rows, or -1. Layers that stay on their sites share it, as they would a map."""
    if target is not source or is_watched():
        return _find_table(source, target, offsets, stride, transposed)
    cache, key = cache_of(source._grid_coords), ("offsets", offsets, stride, transposed)
    table: Tensor | None = cache.find(cache.entries, key)
    if table is not None:
        return table
    return cache.keep(cache.entries, key, _find_table(source, target, offsets, stride, transposed))


def _find_table(source: Sites, target: Sites, offsets: Offsets, stride: tuple[int, ...], transposed: bool) -> Tensor:
    _grid.require_same_axes(source._grid, target._grid)
    require_size("the table, with a row for each output and tap,", rows=target._coords.shape[0] * len(offsets))
    samples, *positions = target._shifted_coords(target.origin).long().unbind(1)
    columns = [samples[:, None].expand(-1, len(offsets))]
    for axis, (position, step) in enumerate(zip(positions, stride, strict=True)):
        # A tensor of the offsets would have to be sent to the GPU, which waits. An axis has few distinct ones.
        reads = {}
        for cells in {offset[axis]: None for offset in offsets}:
            cell = (position - cells) // step if transposed else position * step + cells
            inside = (cell - source.origin[axis]).clamp(-1, _INT32_MAX)
            reads[cells] = inside.where(cell * step + cells == position, -1) if transposed else inside
        columns.append(torch.stack([reads[offset[axis]] for offset in offsets], dim=1))
    points = torch.stack(columns, dim=2).flatten(0, 1).int()
    rows = find_rows(source._grid_coords, source.spatial_shape, source._batch_size, points, (1,) * len(stride))
    return rows.view(-1, len(offsets))
