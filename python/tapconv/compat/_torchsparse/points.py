"""Hashes of coordinates, and the transfers between points and voxels that programs build on them."""

import itertools
import math

import torch
from torch import Tensor

from tapconv._ops.reduce import gather
from tapconv.compat._torchsparse.conv import centred, three_axes
from tapconv.compat._torchsparse.tensor import Axes
from tapconv.functional._points import reduce_points

_FNV_BASIS = 0xCBF29CE484222325 - 2**64  # As int64, whose products wrap as those of uint64 do.
_FNV_PRIME = 0x100000001B3


def get_kernel_offsets(size: Axes, stride: Axes = 1, dilation: Axes = 1, device: torch.device | str = "cpu") -> Tensor:
    """int32 `[taps, 3]`, in the order of a layer's taps."""
    sizes, strides, dilations = three_axes(size, "size"), three_axes(stride, "stride"), three_axes(dilation, "dilation")
    axes = [
        [(tap - below) * step * spread for tap in range(taps)]
        for taps, below, step, spread in zip(sizes, centred(sizes), strides, dilations, strict=True)
    ]
    order = -1 if math.prod(sizes) % 2 else 1
    offsets = [offset[::order] for offset in itertools.product(*axes[::order])]
    return torch.tensor(offsets, dtype=torch.int32, device=device)


def fnv_hashes(coords: Tensor, offsets: Tensor | None, sample_column: int) -> Tensor:
    """int64 `[N]`, or `[offsets, N]`: the FNV-1a hash of each row, with a column in the place of each byte."""
    for name, table, columns in ("coords", coords, 4), ("offsets", offsets, 3):
        if table is not None and (table.dtype is not torch.int32 or table.shape[1:] != (columns,)):
            raise ValueError(f"{name} must be int32 [N, {columns}], not {table.dtype} {list(table.shape)}")
    if offsets is not None:
        coords = coords + torch.nn.functional.pad(offsets, (0, 1) if sample_column else (1, 0))[:, None]
    hashes = coords.new_full(coords.shape[:-1], _FNV_BASIS, dtype=torch.int64)
    for column in (coords.long() & 0xFFFFFFFF).unbind(-1):
        hashes = (hashes ^ column) * _FNV_PRIME
    return hashes


def sphashquery(queries: Tensor, references: Tensor) -> Tensor:
    """int64, in the shape of `queries`: the lowest place of each among the references, or -1."""
    if not len(references):
        return torch.full_like(queries, -1, dtype=torch.int64)
    hashes, order = references.sort(stable=True)
    places = torch.searchsorted(hashes, queries.contiguous()).clamp(max=len(hashes) - 1)
    return order[places].where(hashes[places] == queries, -1)


def spcount(coords: Tensor, num: int) -> Tensor:
    """int32 `[num]`: how often each row is named. Negative entries name none."""
    counts = coords.new_zeros(1 + int(num), dtype=torch.int32)
    return counts.index_add_(0, coords.clamp(min=-1) + 1, torch.ones_like(coords, dtype=torch.int32))[1:]


def spvoxelize(feats: Tensor, coords: Tensor, counts: Tensor) -> Tensor:
    """The sum of the points whose row each entry of `coords` names, over that row's count."""
    if coords.numel() != len(feats):
        raise ValueError(f"there are {len(feats)} points, but {coords.numel()} rows for them")
    # The sum of many 16-bit values could overflow before it is divided.
    sums = reduce_points(
        feats.to(torch.promote_types(feats.dtype, torch.float32)), coords.flatten(), len(counts), "sum"
    )
    return (sums / counts.clamp(min=1)[:, None]).to(feats.dtype)


def spdevoxelize(feats: Tensor, coords: Tensor, weights: Tensor) -> Tensor:
    """For each point, the weighted sum of the rows that it names. As in torchsparse, the weights get no gradient."""
    if coords.ndim != 2 or coords.shape != weights.shape:
        raise ValueError(f"coords and weights must both be [N, 8], not {list(coords.shape)} and {list(weights.shape)}")
    return gather(feats, coords.int(), weights.detach().to(torch.promote_types(feats.dtype, torch.float32)))


def trilinear_weights(coords: Tensor, idx_query: Tensor, scale: float) -> Tensor:
    """`[N, 8]`, for the corners of each point's cell with the last axis fastest, rescaled over those present."""
    positions = coords.detach()[:, :3].to(torch.promote_types(coords.dtype, torch.float32))
    if idx_query.shape != (len(positions), 8):
        raise ValueError(f"idx_query must have 8 corners for each of {len(positions)} points")
    inward = (positions - (positions / scale).floor() * scale) / scale
    x, y, z = torch.stack([1 - inward, inward], dim=2).unbind(1)
    weights = (x[:, :, None, None] * y[:, None, :, None] * z[:, None, None, :]).flatten(1).where(idx_query != -1, 0)
    return weights / (weights.sum(1, keepdim=True) + 1e-8)
