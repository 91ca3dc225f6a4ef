"""SparseTensor: a row of features at each site."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tapconv._arguments import require_tensor
from tapconv._sites import Sites


class SparseTensor:
    """Features at the occupied cells of a batch of grids.

    Args:
        features: `[N, C]`, one row per site.
        coords: Integers `[N, 1 + D]` on the same device: the sample's index, then the position. D is 1 to 4.
            Rows may come in any order and may repeat a site. They are copied.
        spatial_shape: The grid's D extents.
        batch_size: The number of samples. By default, one more than the largest sample index.
        check: Whether to refuse sites outside the grid, which waits for the GPU once. Without the check, such sites
            give unspecified values but do no other harm.
    """

    __slots__ = ("__weakref__", "_features", "_sites")

    def __init__(
        self,
        features: Tensor,
        coords: Tensor,
        spatial_shape: Sequence[int],
        batch_size: int | None = None,
        check: bool = True,
    ) -> None:
        self._sites = Sites(coords, spatial_shape, batch_size, check)
        self._features = _checked(features, self._sites)

    @staticmethod
    def _on(sites: Sites, features: Tensor) -> "SparseTensor":
        """For features that are known to fit the sites."""
        result = object.__new__(SparseTensor)
        result._sites = sites
        result._features = features
        return result

    @staticmethod
    def from_dense(dense: Tensor) -> "SparseTensor":
        """The cells of `[batch, C, *spatial_shape]` where any channel is not zero, in lexicographic order."""
        require_tensor(dense, "dense")
        if dense.ndim < 3:
            raise ValueError(f"dense must be [batch, channels, *spatial_shape], not {list(dense.shape)}")
        cells = dense.movedim(1, -1)
        coords = cells.ne(0).any(dim=-1).nonzero()
        return SparseTensor(cells[coords.unbind(1)], coords, dense.shape[2:], dense.shape[0], check=False)

    @property
    def features(self) -> Tensor:
        """`[N, C]`. To replace them, see `with_features`."""
        return self._features

    @property
    def sites(self) -> Sites:
        return self._sites

    @property
    def coords(self) -> Tensor:
        """int32 `[N, 1 + D]`. Do not change it in place: maps depend on it."""
        return self._sites.coords

    @property
    def spatial_shape(self) -> tuple[int, ...]:
        return self._sites.spatial_shape

    @property
    def batch_size(self) -> int:
        return self._sites.batch_size

    def with_features(self, features: Tensor) -> "SparseTensor":
        """Other features, of any width, on the same sites and so with the same maps."""
        return SparseTensor._on(self._sites, _checked(features, self._sites))

    def to(self, *args: Any, **kwargs: Any) -> "SparseTensor":
        """Applies `Tensor.to` to the features. The sites follow them to another device."""
        features = self._features.to(*args, **kwargs)
        return SparseTensor._on(self._sites._to(features.device), features)

    def dense(self) -> Tensor:
        """`[batch_size, C, *spatial_shape]`, with zeros at absent sites. Of duplicate sites, the lowest row shows."""
        grid = (self.batch_size, *self.spatial_shape)
        rows, channels = self._features.shape
        # Rows that must not show go to one spare cell, which needs no read-back as dropping them would.
        spare = math.prod(grid)
        cells = torch.zeros_like(self.coords[:, 0], dtype=torch.int64)
        inside = torch.ones_like(cells, dtype=torch.bool)
        for position, extent in zip(self.coords.unbind(1), grid, strict=True):
            cells = cells * extent + position
            inside &= (position >= 0) & (position < extent)
        cells = cells.where(inside, spare)

        row = torch.arange(rows, device=cells.device)
        lowest_row = cells.new_full((spare + 1,), rows).scatter_reduce_(0, cells, row, "amin")
        cells = cells.where(lowest_row[cells] == row, spare)
        dense = self._features.new_zeros((spare + 1, channels)).index_put_((cells,), self._features)
        return dense[:spare].view(*grid, channels).movedim(-1, 1).contiguous()

    def __repr__(self) -> str:
        rows, channels = self._features.shape
        return (
            f"SparseTensor(rows={rows}, channels={channels}, spatial_shape={self.spatial_shape}, "
            f"dtype={self._features.dtype}, device='{self._features.device}')"
        )


def _checked(features: Tensor, sites: Sites) -> Tensor:
    require_tensor(features, "features")
    if features.ndim != 2 or features.shape[0] != len(sites):
        raise ValueError(f"features must be [{len(sites)}, channels], one row per site, not {list(features.shape)}")
    if features.device != sites.coords.device:
        raise ValueError(f"features are on {features.device}, but coords are on {sites.coords.device}")
    return features
