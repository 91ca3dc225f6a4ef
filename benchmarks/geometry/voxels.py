"""One sample's voxels, and the grids that real and generated points are both put on."""

import itertools
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

CHILDREN = np.array(list(itertools.product((0, 1), repeat=3)), dtype=np.int32)
LIDAR_GRID = (41, 1440, 1440)
ROOM_VOXEL = 0.02


class Voxels(NamedTuple):
    positions: np.ndarray  # Integers `[N, 3]`, all distinct.
    grid: tuple[int, ...]

    @staticmethod
    def read(path: Path) -> "Voxels":
        try:
            with np.load(path) as file:
                return Voxels(file["coords"].astype(np.int32), tuple(file["shape"].tolist()))
        except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} must be a NumPy archive with `coords` and `shape`: {error}") from error

    def write(self, path: Path) -> None:
        np.savez_compressed(path, coords=self.positions.astype(np.int16), shape=np.array(self.grid, dtype=np.int32))


def in_scan_order(positions: np.ndarray, grid: tuple[int, ...]) -> Voxels:
    """Each position once, in the order of first appearance."""
    _, firsts = np.unique(np.ravel_multi_index(tuple(positions.T), grid), return_index=True)
    return Voxels(positions[np.sort(firsts)], grid)


def in_lexicographic_order(positions: np.ndarray, grid: tuple[int, ...]) -> Voxels:
    """Each position once."""
    cells = np.sort(np.ravel_multi_index(tuple(positions.T), grid))
    return Voxels(np.stack(np.unravel_index(cells[np.diff(cells, prepend=-1) > 0], grid), axis=1), grid)


def on_lidar_grid(points: np.ndarray) -> Voxels:
    """BEVFusion's grid, as z, y, x: voxels of 0.075 x 0.075 x 0.2 m, within 54 m and from 5 m below to 3 m above."""
    lower, size = np.array([[-54, -54, -5], [0.075, 0.075, 0.2]], dtype=points.dtype)
    positions = np.floor((points - lower) / size).astype(np.int32)
    inside = ((positions >= 0) & (positions < (1440, 1440, 40))).all(axis=1)
    return in_scan_order(positions[inside, ::-1], LIDAR_GRID)


def on_room_grid(points: np.ndarray) -> Voxels:
    """Voxels of 2 cm, in a grid that just holds them."""
    positions = np.floor((points - points.min(axis=0)) / ROOM_VOXEL).astype(np.int32)
    return in_scan_order(positions, tuple((positions.max(axis=0) + 1).tolist()))
