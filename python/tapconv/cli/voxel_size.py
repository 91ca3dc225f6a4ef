"""A voxel size for a scan of unknown scale."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch

import tapconv
from tapconv._ops import maps

ENOUGH_NEIGHBOURS = 5.0  # of 27; detection networks see about 6 on LiDAR
MOST_SITES = 500_000
MOST_REFINEMENTS = 12


def choose_voxel_size(points: torch.Tensor) -> float:
    """The finest round size at which surfaces still hold together, so that a convolution has neighbours to read."""
    positions = points[:, :3].cpu().numpy()
    low, high = np.percentile(positions[np.isfinite(positions).all(axis=1)], [1, 99], axis=0)  # Strays don't count.
    extent = float((high - low).max())
    if extent == 0:
        return 1.0
    sizes = _round_sizes(below=extent / 8)
    chosen = next(sizes)
    most_neighbours = 3.0  # those of a line
    for size in itertools.islice(sizes, MOST_REFINEMENTS):
        try:
            x, _ = tapconv.voxelize(points, size)
        except ValueError:  # Far strays can stretch a fine grid beyond its limits.
            break
        neighbours = count_pairs(x) / len(x.coords)
        most_neighbours = max(most_neighbours, neighbours)
        # Wires and thin strips have few neighbours at any size, so they are refined until they lose half.
        if len(x.coords) > MOST_SITES or neighbours < min(ENOUGH_NEIGHBOURS, most_neighbours / 2):
            break
        chosen = size
    return chosen


def count_pairs(x: tapconv.SparseTensor) -> int:
    """How many rows a 3 x 3 x 3 layer reads, over all its output rows."""
    map = x.sites._submanifold_map((3, 3, 3), (1, 1, 1))
    return maps.count_pairs(map)


def _round_sizes(below: float) -> Iterator[float]:
    """..., 5, 2, 1, 0.5, 0.2, ..."""
    exponents = itertools.count(math.floor(math.log10(below)), -1)
    return (size for exponent in exponents for digit in (5, 2, 1) if (size := float(f"{digit}e{exponent}")) <= below)
