"""Hashes of coordinates. Programs order their voxels by them, so they have the values of torchsparse on a GPU."""

from torch import Tensor

from tapconv.compat._torchsparse.points import fnv_hashes


def sphash(coords: Tensor, offsets: Tensor | None = None) -> Tensor:
    return fnv_hashes(coords, offsets, sample_column=0)
