"""Seeded geometry. The scenes' constants are fitted so that `python -m benchmarks.geometry` matches the real scans."""

from typing import NamedTuple

import numpy as np

from benchmarks.geometry.voxels import CHILDREN, Voxels, in_lexicographic_order, on_lidar_grid, on_room_grid

GROUND = -1.75  # Below a LiDAR, in metres like all lengths in the scenes.


class Box(NamedTuple):
    centre: tuple[float, float, float]
    size: tuple[float, float, float]
    depth: float = 0  # How far a ray gets into it on average, as into foliage.


def lidar() -> Voxels:
    """One turn of a 64-beam sensor in a street, beam by beam."""
    random = np.random.default_rng(0)
    elevations = np.concatenate([np.linspace(2, -8.3, 32), np.linspace(-8.8, -24.3, 32)])
    rays = _rays(elevations, np.arange(1852) * 360 / 1852).reshape(-1, 3)
    boxes = _street(random, width=11.852, trees=77, depth=2.856)
    return on_lidar_grid(_askew(_cast(np.zeros(3), rays, boxes, 0.023, random)))


def lidar_sweeps() -> Voxels:
    """Ten turns of a 32-beam sensor that drives across a square, column by column."""
    random = np.random.default_rng(0)
    boxes = _street(random, width=49.535, trees=14, depth=0.834)
    rays = _rays(np.linspace(-30.7, 10.7, 32), np.arange(1085) / 1085 * 360).swapaxes(0, 1).reshape(-1, 3)
    sweeps = [_cast(np.array([x, 0, 0]), rays, boxes, 0.021, random) for x in np.linspace(0, -4.761, 10)]
    return on_lidar_grid(_askew(np.concatenate(sweeps)))


def room() -> Voxels:
    """Depth frames of a furnished room, from a camera that turns as it moves through it."""
    random = np.random.default_rng(0)
    length = 5.228
    boxes = [Box((0, 0, -0.5), (length, 2.6, 1)), Box((0, 1.8, 0.9), (length, 1, 1.8))]
    for _ in range(12):
        x, y = random.uniform(-0.45, 0.45, 2) * (length, 2.6)
        width, breadth, height = random.uniform(0.15, 0.8, 3)
        boxes.append(Box((x, y, height / 2), (width, breadth, height)))
    frames = []
    for x, heading in zip(np.linspace(-0.4, 0.4, 8) * length, random.uniform(50, 130, 8), strict=True):
        rays = _rays(np.linspace(10, -70, 200), heading + np.linspace(-55, 55, 280)).reshape(-1, 3)
        frames.append(_cast(np.array([x, -1.2, 1.5]), rays, boxes, 0.002, random))
    points = np.concatenate(frames)
    ripples = 0.027 * np.sin(13.261 * (np.roll(points, 1, axis=1) + np.roll(points, 2, axis=1)))  # Curves the faces.
    return on_room_grid(_askew(points + ripples))


def ring(resolution: int) -> Voxels:
    """Every voxel that the surface of a flat ring with round edges touches. The resolution is a power of two."""
    axis = np.array([0.03, 0.04, 0.99875], dtype=np.float32)
    inner, outer, thickness = 0.332, 0.401, 0.089  # The radii of its flat core, and how far the surface is from that.
    positions, extent = np.zeros((1, 3), dtype=np.int32), 1
    while extent < resolution:
        positions, extent = (2 * positions[:, None] + CHILDREN).reshape(-1, 3), 2 * extent
        centres = (positions.astype(np.float32) + 0.5) / extent - 0.5
        in_plane = centres - (centres @ axis)[:, None] * axis
        radius = _length(in_plane)
        outward = centres - in_plane * (radius.clip(inner, outer) / radius)[:, None]
        distance = _length(outward)
        # A coarse cell is kept if the sphere around it meets the surface, and a voxel if its tangent plane does.
        reach = 3**0.5 if extent < resolution else np.abs(outward) @ np.ones(3, dtype=np.float32) / distance
        positions = positions[np.abs(distance - thickness) <= reach / (2 * extent)]
    return in_lexicographic_order(positions, (resolution,) * 3)


def shell(resolution: int) -> Voxels:
    """A hollow sphere 1.25 voxels thick, in lexicographic order, as in the table that FlexGEMM publishes."""
    square = (np.arange(resolution) - resolution / 2 + 0.5) ** 2
    plane = square[:, None] + square[None, :]
    slices = []
    for x, offset in enumerate(square):
        radius = np.sqrt(plane + offset)
        yz = np.argwhere((radius <= resolution / 2) & (radius >= resolution / 2 - 1.25))
        slices.append(np.insert(yz, 0, x, axis=1))
    return Voxels(np.concatenate(slices), (resolution,) * 3)


def uniform(count: int, grid: tuple[int, ...]) -> Voxels:
    """Random cells, in lexicographic order."""
    cells = np.random.default_rng(0).choice(int(np.prod(grid)), count, replace=False)
    return Voxels(np.stack(np.unravel_index(np.sort(cells), grid), axis=1), grid)


def _street(random: np.random.Generator, width: float, trees: int, depth: float) -> list[Box]:
    """Along the x axis: houses that stand `width` back from its middle, parked cars, and trees and bushes."""
    boxes = [Box((0, 0, GROUND - 1), (200, 200, 2))]
    for side in (-1, 1):
        boxes += [Box((x, side * (width + random.uniform(5, 12)), 0), (12, 10, 12)) for x in range(-54, 55, 18)]
        boxes += [Box((x + random.uniform(-3, 3), side * 7, GROUND), (4.4, 1.8, 3), 0.05) for x in range(-30, 31, 20)]
    for _ in range(trees):
        x, y, z, size = random.uniform((-45, 6, GROUND, 1), (45, width + 25, 1, 4))
        boxes.append(Box((x, random.choice((-y, y)), z), (size, size, size), depth))
    return boxes


def _rays(elevations: np.ndarray, azimuths: np.ndarray) -> np.ndarray:
    """Unit vectors `[elevations, azimuths, 3]`, from degrees."""
    up, around = np.meshgrid(np.radians(elevations), np.radians(azimuths + 0.01), indexing="ij")
    return np.stack([np.cos(up) * np.cos(around), np.cos(up) * np.sin(around), np.sin(up)], axis=2)


def _cast(
    origin: np.ndarray, rays: np.ndarray, boxes: list[Box], noise: float, random: np.random.Generator
) -> np.ndarray:
    """Where each ray that meets a box ends, with normal noise in its range."""
    slowness = np.ascontiguousarray(1 / rays.T, dtype=np.float32)
    steepness = np.abs(slowness)
    ranges = np.full(len(rays), np.inf, dtype=np.float32)
    depths = random.standard_exponential(len(rays), dtype=np.float32)
    for box in boxes:
        # A ray is inside a box from when it has entered all three slabs until it leaves any.
        middle = (box.centre - origin).astype(np.float32)[:, None] * slowness
        half = np.array(box.size, dtype=np.float32)[:, None] / 2 * steepness
        enters, leaves = (middle - half).max(axis=0), (middle + half).min(axis=0)
        ends = enters + np.float32(box.depth) * depths
        ranges = np.where((enters > 0) & (ends < np.minimum(leaves, ranges)), ends, ranges)
    seen = np.isfinite(ranges)
    points: np.ndarray = origin + rays[seen] * (ranges[seen] + random.normal(0, noise, seen.sum()))[:, None]
    return points


def _askew(points: np.ndarray) -> np.ndarray:
    """Sheared a little, because no real floor or wall lies along a grid's axes."""
    sheared: np.ndarray = points @ np.array([[1, 0.06, 0.015], [-0.06, 1, 0.02], [0, 0, 1]])
    return sheared


def _length(vectors: np.ndarray) -> np.ndarray:
    lengths: np.ndarray = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    return lengths
