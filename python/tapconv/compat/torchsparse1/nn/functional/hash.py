"""Hashes of coordinates. Programs order their voxels by them, so they have torchsparse's values."""

from torch import Tensor

from tapconv.compat._torchsparse.points import fnv_hashes


def sphash(coords: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Of 60 bits: the top four are folded into the lowest."""
    hashes = fnv_hashes(coords, offsets, sample_column=3)
    return ((hashes >> 60) & 15) ^ (hashes & (2**60 - 1))
