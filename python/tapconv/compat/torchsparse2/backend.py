"""The hash table with which programs find the voxels at and around their points, on any device."""

import torch
from torch import Tensor

from tapconv import functional
from tapconv._sites import Sites
from tapconv.compat._torchsparse.points import get_kernel_offsets, sphashquery

_ROWS_IN_BLOCK = 128


class GPUHashTable:
    """It is filled once. A lookup gives int32 rows that count from 1, or 0, padded with zeros to whole blocks."""

    def __init__(self, *storage: Tensor | int) -> None:
        """The capacity, or the tensors that torchsparse would keep the table in, are not used."""
        self._contents: Sites | Tensor | None = None

    def insert_coords(self, coords: Tensor) -> None:
        """`(x, y, z, sample)`, unlike a tensor's."""
        self._fill(Sites(coords.roll(1, dims=1)))

    def insert_vals(self, keys: Tensor) -> None:
        self._fill(keys.clone())

    def lookup_coords(self, coords: Tensor, kernel_sizes: Tensor, strides: Tensor, kernel_volume: int) -> Tensor:
        """`[N, taps]`: the rows at each position times the stride, plus each of the kernel's offsets."""
        if not isinstance(self._contents, Sites):
            raise RuntimeError("lookup_coords needs a table that insert_coords has filled")
        offsets = get_kernel_offsets(kernel_sizes, device=coords.device)
        positions = coords[:, None, :3].long() * strides + offsets
        points = torch.cat([coords[:, None, 3:].expand(-1, len(offsets), 1), positions], dim=2)
        return _padded(functional.find_rows(self._contents, points))

    def lookup_vals(self, keys: Tensor) -> Tensor:
        if not isinstance(self._contents, Tensor):
            raise RuntimeError("lookup_vals needs a table that insert_vals has filled")
        return _padded(sphashquery(keys, self._contents).int())

    def _fill(self, contents: Sites | Tensor) -> None:
        if self._contents is not None:
            raise NotImplementedError("tapconv's adapter fills a GPUHashTable only once")
        self._contents = contents


def _padded(rows: Tensor) -> Tensor:
    return torch.cat([rows + 1, rows.new_zeros(-len(rows) % _ROWS_IN_BLOCK, *rows.shape[1:])])
