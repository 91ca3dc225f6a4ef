"""Reading a tensor's features elsewhere: at finer sites, at fewer, at those of other tensors, or at points."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tapconv._arguments import per_axis, require_size, require_tensor
from tapconv._direct_autograd import gather
from tapconv._sites import Geometry, Sites
from tapconv._tensor import SparseTensor, require_sparse, sites_of
from tapconv.backends.choice import for_device


def upsample(
    x: SparseTensor, scale_factor: int | Sequence[int], sites: Sites | SparseTensor | None = None
) -> SparseTensor:
    """Nearest upsampling: each output site copies its parent, which lies at `position // scale_factor`.

    Args:
        x: The parents.
        scale_factor: For all axes or for each.
        sites: The output sites, or a tensor on them. Their grid divided by `scale_factor`, rounded either way, must be
            that of `x`. A site without a parent gets zeros. By default, all children in lexicographic order, which
            waits for the GPU once for each input `Sites` and factor.
    """
    require_sparse(x)
    scale = per_axis(scale_factor, len(x.spatial_shape), "scale_factor")
    sites = x.sites._reached(_blocks(scale)) if sites is None else sites_of(sites)
    fine, coarse = sites.spatial_shape, x.spatial_shape
    if len(fine) != len(coarse) or any(abs(f - c * s) >= s for f, c, s in zip(fine, coarse, scale, strict=True)):
        raise ValueError(f"the grid of sites, {fine}, is not {coarse} upsampled by {scale}")
    return SparseTensor._on(sites, _read_cells(x, sites.coords, scale))


def prune(x: SparseTensor, keep: Tensor) -> SparseTensor:
    """The rows where the boolean `keep` `[N]` is true, in their order. Waits for the GPU once."""
    require_sparse(x)
    require_tensor(keep, "keep")
    if keep.dtype is not torch.bool:
        raise TypeError(f"keep must hold booleans, not {keep.dtype}")
    coords, rows = for_device(x.coords.device).prune_sites(x.coords, x.spatial_shape, keep)
    return SparseTensor._on(Sites._adopt(coords, x.spatial_shape, x.sites._batch_size), gather(rows, x.features))


def add(a: SparseTensor, b: SparseTensor) -> SparseTensor:
    """The sum of two tensors of one width and grid. Each is zero where it has no site.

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


def sample(x: SparseTensor, points: Tensor, mode: str = "linear") -> Tensor:
    """The features at points between the sites, with a gradient for the features only.

    Args:
        x: Cell `i` covers `[i, i + 1)`, and its features lie at `i + 0.5`.
        points: Floating `[..., 1 + D]`: the sample's index, then the position in cells.
        mode: `linear` interpolates between the 2^D centres around a point, with the weights of those that are present
            scaled to add up to one. `nearest` reads the cell that holds the point.

    Returns:
        `[..., C]`, which is zero where there is nothing to read or the point is not finite.
    """
    require_sparse(x)
    require_tensor(points, "points")
    if mode not in ("linear", "nearest"):
        raise ValueError(f"mode must be linear or nearest, not {mode!r}")
    if not points.is_floating_point():
        raise TypeError(f"points must be floating, not {points.dtype}")
    columns = x.coords.shape[1]
    if points.shape[-1:] != (columns,):
        raise ValueError(
            f"points must be [..., {columns}], the sample's index and then a position, not {list(points.shape)}"
        )
    require_size("points", rows=points.numel() // columns)
    flat = points.detach().reshape(-1, columns).to(torch.promote_types(points.dtype, torch.float32))
    if mode == "nearest":
        values = _read_cells(x, flat)
    else:
        backend = for_device(x.coords.device)
        corners = backend.find_corners(x.coords, x.spatial_shape, x.sites._batch_size, flat, x.features.dtype)
        values = gather(corners, x.features)
    return values.view(*points.shape[:-1], values.shape[1])


def _read_cells(x: SparseTensor, points: Tensor, scale: Sequence[int] | None = None) -> Tensor:
    scale = scale or (1,) * len(x.spatial_shape)
    rows = for_device(x.coords.device).find_rows(x.coords, x.spatial_shape, x.sites._batch_size, points, scale)
    return gather(rows, x.features)


def _blocks(scale: tuple[int, ...]) -> Geometry:
    """Joins each cell to a block of this many cells in a finer grid."""
    return Geometry(scale, scale, (0,) * len(scale), (1,) * len(scale), transposed=True)


def _check_operands(tensors: Sequence[SparseTensor]) -> None:
    if not tensors:
        raise ValueError("tensors must not be empty")
    first = tensors[0]
    for x in tensors:
        require_sparse(x, "each operand")
        if x.spatial_shape != first.spatial_shape:
            raise ValueError(f"the operands' grids differ: {first.spatial_shape} and {x.spatial_shape}")
        if x.features.device != first.features.device:
            raise ValueError(f"the operands' devices differ: {first.features.device} and {x.features.device}")


def _align(tensors: Sequence[SparseTensor]) -> tuple[Sites, list[Tensor]]:
    """Sites that cover all the tensors, and each one's features on them."""
    first = tensors[0]
    if all(x.sites is first.sites for x in tensors):
        return first.sites, [x.features for x in tensors]
    known = [x.sites._batch_size for x in tensors if x.sites._batch_size is not None]
    batch_size = max(known) if len(known) == len(tensors) else None
    everything = Sites(torch.cat([x.coords for x in tensors]), first.spatial_shape, batch_size, check=False)
    union = everything._reached(_blocks((1,) * len(first.spatial_shape)))
    return union, [_read_cells(x, union.coords) for x in tensors]
