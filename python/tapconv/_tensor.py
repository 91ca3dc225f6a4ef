"""SparseTensor: a row of features at each site."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from tapconv import _grid
from tapconv._arguments import require_size, require_tensor
from tapconv._holder import FeatureHolder
from tapconv._ops.dense import from_dense, to_dense
from tapconv._ops.nonzero_sites import nonzero_sites
from tapconv._ops.sites import own_sites
from tapconv._sites import Sites
from tapconv._unfinished import Unfinished, refuse_part


class SparseTensor(FeatureHolder):
    """Features at the occupied cells of a batch of grids.

    Args:
        features: `[N, C]`, one row per site.
        coords: Integers `[N, 1 + D]` on the same device: the sample's index, then the position. D is 1 to 4.
            Rows may come in any order and may repeat a site. They are copied.
        spatial_shape: The grid's D extents. By default the grid is open: positions may be negative, and no layer
            loses a site at its edges. Finding the box that holds the sites waits for the GPU once.
        batch_size: The number of samples. By default, one more than the largest sample index.
        check: Whether to refuse sites outside the grid, which waits for the GPU once. Without the check, such sites
            give unspecified values but do no other harm.
    """

    __slots__ = ("__weakref__", "_features", "_sites")

    _sites: Sites
    _add: ClassVar["staticmethod[[SparseTensor, SparseTensor], SparseTensor]"]

    def __init__(
        self,
        features: Tensor,
        coords: Tensor,
        spatial_shape: Sequence[int] | None = None,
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

    def _restore(self, features: Any, sites: Any) -> None:
        if isinstance(features, Tensor) and isinstance(sites, Sites) and not features.is_meta:
            sites = sites._to(features.device)
            _checked(features, sites)
        self._features, self._sites = features, sites

    def __setstate__(self, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
        """What pickle does by default, which the first versions of PyTorch's weights-only loader cannot."""
        attributes, slots = state
        for name, value in ((attributes or {}) | slots).items():
            setattr(self, name, value)

    @staticmethod
    def from_dense(dense: Tensor) -> "SparseTensor":
        """The cells of `[batch, C, *spatial_shape]` where any channel is not zero, in lexicographic order.

        Waits for the GPU once.
        """
        require_tensor(dense, "dense")
        if not 3 <= dense.ndim <= 6:
            raise ValueError(
                f"dense must be [batch, channels, *spatial_shape] with 1 to 4 dimensions, not {list(dense.shape)}"
            )
        require_size("dense, with a row for each cell,", dense.shape[0] * math.prod(dense.shape[2:]), dense.shape[1])
        cells = _widened(dense).contiguous()
        sites = Sites._on(_grid.from_zero(dense.shape[2:]), nonzero_sites(cells.detach()), dense.shape[0])
        return SparseTensor._on(sites, from_dense(sites._grid_coords, cells).to(dense.dtype))

    @property
    def features(self) -> Tensor:
        """`[N, C]`. To replace them, see `with_features`."""
        return self._features

    @property
    def sites(self) -> Sites:
        return self._sites

    @property
    def coords(self) -> Tensor:
        """int32 `[N, 1 + D]`. Operations refuse the tensor once this is changed in place."""
        return self._sites.coords

    @property
    def spatial_shape(self) -> tuple[int, ...]:
        return self._sites.spatial_shape

    @property
    def origin(self) -> tuple[int, ...]:
        """The position of the first cell of `dense()`. It is zero unless the grid is open."""
        return self._sites.origin

    @property
    def batch_size(self) -> int:
        return self._sites.batch_size

    @property
    def device(self) -> torch.device:
        return self._features.device

    @property
    def dtype(self) -> torch.dtype:
        return self._features.dtype

    @property
    def shape(self) -> torch.Size:
        """That of the features, `[N, C]`."""
        return self._features.shape

    def __len__(self) -> int:
        return self._features.shape[0]

    def __bool__(self) -> bool:
        """True even without rows, so that `if skip:` asks whether there is a tensor."""
        return True

    def __add__(self, other: "SparseTensor | int") -> "SparseTensor":
        """`functional.add`. The integer 0 is allowed too, because `sum` starts from it."""
        if isinstance(other, SparseTensor):
            return SparseTensor._add(self, other)
        if type(other) is int and other == 0:
            return self
        if isinstance(other, Unfinished):
            refuse_part()
        raise TypeError(
            f"cannot add {type(other).__name__} to a SparseTensor, whose absent sites are zero: "
            "to add to its rows, use x.with_features(x.features + other)"
        )

    __radd__ = __add__

    def with_features(self, features: Tensor) -> "SparseTensor":
        """Other features, of any width, on the same sites and so with the same maps."""
        return SparseTensor._on(self._sites, _checked(features, self._sites))

    def to(self, *args: Any, **kwargs: Any) -> "SparseTensor":
        """Applies `Tensor.to` to the features. The sites follow them to another device."""
        features = self._features.to(*args, **kwargs)
        return SparseTensor._on(self._sites._to(features.device, kwargs.get("non_blocking", False)), features)

    def cuda(self, device: torch.device | str | int | None = None, non_blocking: bool = False) -> "SparseTensor":
        features = self._features.cuda(device, non_blocking)
        return SparseTensor._on(self._sites._to(features.device, non_blocking), features)

    def cpu(self) -> "SparseTensor":
        return self.to("cpu")

    def half(self) -> "SparseTensor":
        return self.to(torch.float16)

    def float(self) -> "SparseTensor":
        return self.to(torch.float32)

    def detach(self) -> "SparseTensor":
        return SparseTensor._on(self._sites, self._features.detach())

    def pin_memory(self) -> "SparseTensor":
        """The features and the coordinates in pinned memory. `DataLoader` calls this."""
        return SparseTensor._on(self._sites._pinned(), self._features.pin_memory())

    def unbind(self) -> tuple["SparseTensor", ...]:
        """Each sample as a tensor of its own, on the same grid and with its rows in their order. Waits for the GPU."""
        sites = self._sites
        if not sites.batch_size:
            return ()
        order, counts = rows_by_sample(sites._sample_indices(), sites.batch_size)
        coords = sites._grid_coords[order]
        coords[:, 0] = 0
        return tuple(
            SparseTensor._on(Sites._on(sites._grid, own_sites(part, sites.spatial_shape, 1, False), 1), features)
            for part, features in zip(coords.split(counts), self._features[order].split(counts), strict=True)
        )

    def dense(self) -> Tensor:
        """`[batch_size, C, *spatial_shape]`, with zeros at absent sites. Of duplicate sites, the lowest row shows."""
        features = self._features
        shape = (self.batch_size, features.shape[1], *self.spatial_shape)
        return to_dense(self._sites._grid_coords, _widened(features), shape).to(features.dtype)

    def __repr__(self) -> str:
        rows, channels = self._features.shape
        return (
            f"SparseTensor(rows={rows}, channels={channels}, spatial_shape={self.spatial_shape}, "
            f"dtype={self._features.dtype}, device='{self._features.device}')"
        )


def require_sparse(value: object, name: str = "x") -> None:
    if not isinstance(value, SparseTensor):
        if isinstance(value, Unfinished):
            refuse_part()
        raise TypeError(f"{name} must be a tapconv.SparseTensor, not {type(value).__name__}")


def sites_of(sites: Sites | SparseTensor) -> Sites:
    """For a `sites` argument, which may be a tensor on them."""
    if isinstance(sites, SparseTensor):
        return sites._sites
    if not isinstance(sites, Sites):
        raise TypeError(f"sites must be a tapconv.Sites or a tapconv.SparseTensor, not {type(sites).__name__}")
    return sites


def rows_by_sample(samples: Tensor, batch_size: int) -> tuple[Tensor, list[int]]:
    """The rows in the order of their sample indices, and how many each sample has. Waits for the GPU."""
    counts: list[int] = torch.bincount(samples, minlength=batch_size).tolist()
    return samples.argsort(stable=True), counts


def _widened(values: Tensor) -> Tensor:
    """Booleans and narrow integers as int32, since the library has no smaller type."""
    return values.int() if values.element_size() < 4 and not values.is_floating_point() else values


def _checked(features: Tensor, sites: Sites) -> Tensor:
    require_tensor(features, "features")
    shape = features.shape
    if len(shape) != 2 or shape[0] != sites._coords.shape[0]:
        raise ValueError(f"features must be [{len(sites)}, channels], one row per site, not {list(shape)}")
    if features.device != sites._device:
        raise ValueError(f"features are on {features.device}, but coords are on {sites._device}")
    require_size("features", channels=shape[1])
    return features
