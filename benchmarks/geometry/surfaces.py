"""Finding the surface of a mesh, or of what a depth camera saw, on a grid."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.geometry.voxels import CHILDREN, Voxels, in_lexicographic_order

# Of the fusion, in metres.
CELL = 0.01
TRUNCATION = 0.05
FARTHEST = 4.0


class Frame(NamedTuple):
    depth: np.ndarray  # `[height, width]`, in metres. It is 0 where there is no reading.
    pose: np.ndarray  # `[4, 4]`, from the camera to the world.


def rasterize(triangles: np.ndarray, resolutions: Sequence[int]) -> Iterator[Voxels]:
    """Every voxel that a triangle `[T, 3, 3]` touches, once the mesh is centred and its longest side fills the grid.

    The resolutions are rising powers of two.
    """
    lower, upper = triangles.min(axis=(0, 1)), triangles.max(axis=(0, 1))
    triangles = (triangles - (lower + upper) / 2) / (upper - lower).max() + 0.5
    # A triangle misses a cube exactly if their shadows are apart on one of these 13 axes.
    edges = list((np.roll(triangles, 1, axis=1) - triangles).swapaxes(0, 1))
    sides = [np.broadcast_to(side, edges[0].shape) for side in np.eye(3)]
    axes = [np.cross(edges[0], edges[1]), *sides, *(np.cross(edge, side) for edge in edges for side in sides)]

    owners, positions = np.arange(len(triangles)), np.zeros((len(triangles), 3), dtype=np.int32)
    for level in range(1, resolutions[-1].bit_length()):
        extent = 2**level
        owners, positions = owners.repeat(8), (2 * positions[:, None] + CHILDREN).reshape(-1, 3)
        for axis in axes:
            shadow = np.einsum("tvi,ti->vt", triangles, axis) * extent
            reach = np.abs(axis).sum(axis=1) * (0.5 + 1e-9)
            first, last = shadow.min(axis=0) - reach, shadow.max(axis=0) + reach
            centres = np.einsum("ni,ni->n", positions + 0.5, axis[owners])
            meets = (centres >= first[owners]) & (centres <= last[owners])
            owners, positions = owners[meets], positions[meets]
        if extent in resolutions:
            yield in_lexicographic_order(positions, (extent,) * 3)


def fuse(frames: Sequence[Frame], intrinsics: np.ndarray) -> np.ndarray:
    """Points where the mean truncated signed distance crosses zero, by the frame and pixel that first saw them."""
    origin, grid, cells = _cells_near(frames, intrinsics)
    centres = ((np.stack(np.unravel_index(cells, grid)) + 0.5) * CELL + origin[:, None]).astype(np.float32)
    sums, counts = np.zeros((2, len(cells)), dtype=np.float32)
    first_seen = np.full(len(cells), np.iinfo(np.int64).max)
    for index, (depth, pose) in enumerate(frames):
        to_image = intrinsics @ np.linalg.inv(pose)[:3]
        u, v, z = to_image[:, :3] @ centres + to_image[:, 3:]
        ahead = np.maximum(z, np.float32(CELL))
        u, v = np.rint(u / ahead), np.rint(v / ahead)
        rows = np.flatnonzero((z > CELL) & (u >= 0) & (u < depth.shape[1]) & (v >= 0) & (v < depth.shape[0]))
        pixels = (v[rows] * depth.shape[1] + u[rows]).astype(np.int64)
        readings = depth.ravel()[pixels]
        distances = (readings - z[rows]) / TRUNCATION
        seen = (readings > 0) & (readings <= FARTHEST) & (distances >= -1)
        rows, pixels, distances = rows[seen], pixels[seen], distances[seen]
        sums[rows] += np.minimum(distances, 1)
        counts[rows] += 1
        first_seen[rows] = np.minimum(first_seen[rows], index * depth.size + pixels)

    known = counts >= 2
    cells, centres, first_seen, means = cells[known], centres.T[known], first_seen[known], sums[known] / counts[known]
    points, times = [], []
    for step, direction in zip((grid[1] * grid[2], grid[2], 1), np.eye(3), strict=True):
        beyond = np.minimum(np.searchsorted(cells, cells + step), len(cells) - 1)
        crosses = (cells[beyond] == cells + step) & ((means < 0) != (means[beyond] < 0))
        near, far = means[crosses], means[beyond[crosses]]
        points.append(centres[crosses] + (CELL * near / (near - far))[:, None] * direction)
        times.append(first_seen[crosses])
    return np.concatenate(points)[np.concatenate(times).argsort(kind="stable")]


def _cells_near(frames: Sequence[Frame], intrinsics: np.ndarray) -> tuple[np.ndarray, tuple[int, ...], np.ndarray]:
    """A grid's corner and shape, and in rising order those of its cells that hold or adjoin a reading."""
    clouds = []
    for depth, pose in frames:
        v, u = (2 * indices for indices in np.nonzero((depth[::2, ::2] > 0) & (depth[::2, ::2] <= FARTHEST)))
        in_camera = np.linalg.solve(intrinsics, np.eye(3)) @ np.stack([u, v, np.ones_like(u)]) * depth[v, u]
        clouds.append((pose[:3, :3] @ in_camera + pose[:3, 3:]).astype(np.float32))
    origin = np.min([cloud.min(axis=1) for cloud in clouds], axis=0) - 3 * CELL
    grid = tuple(int(size / CELL) + 4 for size in np.max([cloud.max(axis=1) for cloud in clouds], axis=0) - origin)
    near = np.zeros(grid, dtype=bool)
    for cloud in clouds:
        near[tuple(((cloud - origin[:, None]) / CELL).astype(np.int32))] = True
    for axis in range(3):
        near |= np.roll(near, 1, axis) | np.roll(near, -1, axis)
    return origin, grid, np.flatnonzero(near)
