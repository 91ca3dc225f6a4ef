"""What decides a geometry's cost: its rows and taps, on its own grid and on coarser ones."""

import itertools
from pathlib import Path
from typing import TypedDict

import numpy as np

from benchmarks.geometry.voxels import Voxels, in_lexicographic_order

LEVELS = 4
SAVED = Path(__file__).with_name("density.json")  # By geometry, then "generated" or "real".


class Density(TypedDict):
    """Each list has the geometry itself, and then each halving of its grid."""

    rows: list[int]
    taps: list[float]  # The mean number of occupied cells among the 27 around a site, itself included.


def measure(voxels: Voxels) -> Density:
    levels = [in_lexicographic_order(voxels.positions >> level, voxels.grid) for level in range(LEVELS)]
    return {"rows": [len(level.positions) for level in levels], "taps": [round(_taps(level), 2) for level in levels]}


def _taps(voxels: Voxels) -> float:
    _, height, width = padded = tuple(extent + 2 for extent in voxels.grid)
    cells = np.ravel_multi_index(tuple(voxels.positions.T + 1), padded)
    lines = (cells + (x * height + y) * width for x, y in itertools.product((-1, 0, 1), repeat=2))
    return sum(float((np.searchsorted(cells, line + 2) - np.searchsorted(cells, line - 1)).mean()) for line in lines)
