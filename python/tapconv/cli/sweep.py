"""A generated LiDAR sweep, so that there is something to run without a file."""

import numpy as np
import torch

BEAMS = 64
STEPS = 1800
RANGE = 80.0
GROUND = -1.7  # below the sensor, in metres like the rest


def generate_sweep() -> torch.Tensor:
    """One turn of a spinning sensor in a street of houses and parked cars: float32 [N, 4], x y z reflectance."""
    random = np.random.default_rng(0)
    elevation, azimuth = np.meshgrid(np.radians(np.linspace(-24.8, 2, BEAMS)), (np.arange(STEPS) + 0.5) / STEPS)
    flat, turn = np.cos(elevation), 2 * np.pi * azimuth
    rays = np.stack([flat * np.cos(turn), flat * np.sin(turn), np.sin(elevation)]).reshape(3, -1)

    distance = np.full(rays.shape[1], np.inf)
    reflectance = np.zeros_like(distance)
    for lower, upper in _street(random):
        # A ray is inside a box from when it has entered all three slabs until it leaves any.
        crossings = np.stack([lower[:, None] / rays, upper[:, None] / rays])
        enters, leaves = crossings.min(axis=0).max(axis=0), crossings.max(axis=0).min(axis=0)
        hit = (enters > 0) & (enters < leaves) & (enters < distance)
        distance[hit], reflectance[hit] = enters[hit], random.uniform(0.1, 0.9)

    seen = distance < RANGE
    positions = rays[:, seen] * (distance[seen] + random.normal(0, 0.02, seen.sum()))
    return torch.from_numpy(np.stack([*positions, reflectance[seen]], axis=1, dtype=np.float32))


def _street(random: np.random.Generator) -> list[tuple[np.ndarray, np.ndarray]]:
    """The corners of boxes that stand along the x axis."""

    def box(x: float, y: float, length: float, width: float, height: float) -> tuple[np.ndarray, np.ndarray]:
        lower = np.array([x - length / 2, y - width / 2, GROUND - 1])
        return lower, lower + np.array([length, width, height + 1])

    boxes = [box(0, 0, 2 * RANGE, 2 * RANGE, 0)]
    for side in (-1, 1):
        boxes += [box(x, side * random.uniform(16, 22), 14, 10, 8) for x in range(-54, 55, 18)]
        boxes += [box(x + random.uniform(-3, 3), side * 5, 4.4, 1.8, 1.5) for x in range(-30, 31, 12)]
    return boxes
