"""Numbering sites along a space-filling curve."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from tapconv import _grid
from tapconv._arguments import positive_ints, require_size, require_tensor
from tapconv._ops import curves
from tapconv._ops.sites import shifted
from tapconv._sites import Sites
from tapconv._tensor import SparseTensor, sites_of


def encode_sites(sites: Sites | SparseTensor, curve: str = "z_order") -> Tensor:
    """int64 `[N]`: each site's place on the `z_order` or `hilbert` curve. Sorting by it puts near sites together.

    With b the number of bits that the grid's longest axis needs, a code is the sample's index followed by D * b bits
    for the position, counted from the `origin`. All of that must fit in 63 bits.
    """
    sites = sites_of(sites)
    return curves.encode_sites(_checked(curve), sites._grid_coords, sites.spatial_shape, sites.batch_size)


def decode_sites(
    codes: Tensor, spatial_shape: Sequence[int], curve: str = "z_order", *, origin: Sequence[int] | None = None
) -> Tensor:
    """The inverse of `encode_sites`: int32 coordinates `[N, 1 + D]`. A negative code gives a row of -1.

    `spatial_shape`, and on an open grid `origin`, are those of the sites that were encoded.
    """
    require_tensor(codes, "codes")
    require_size("codes", rows=codes.numel())
    codes = codes.long() if codes.dtype is torch.int32 else codes
    shape = positive_ints(spatial_shape, "spatial_shape")
    coords = curves.decode_sites(_checked(curve), codes, shape)
    if origin is None:
        return coords
    if len(origin) != len(shape):
        raise ValueError(f"origin must have {len(shape)} axes, as spatial_shape has, not {len(origin)}")
    box = _grid.around(
        origin, [operator.index(first) + extent - 1 for first, extent in zip(origin, shape, strict=True)]
    )
    return shifted(coords, box.origin).where(coords[:, :1] >= 0, -1)


def _checked(curve: str) -> str:
    if not isinstance(curve, str) or curve not in curves.CURVES:
        raise ValueError(f"curve must be {' or '.join(curves.CURVES)}, not {curve!r}")
    return curve
