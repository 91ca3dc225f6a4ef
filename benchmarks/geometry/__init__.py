"""The sites that the sparse cases run on: generated from a seed, or read from the voxels of real scans."""

import functools
from pathlib import Path

import numpy as np

from benchmarks.geometry import generated
from benchmarks.geometry.voxels import Voxels

# The geometries that exist both ways. `derive.py` makes the real ones.
SCANS = ("lidar", "lidar_sweeps", "room", "object256", "object512", "object1024")


@functools.cache
def load(name: str, folder: Path | None = None) -> Voxels:
    """`name` is one of `SCANS`, which is read from `folder` if there is one, `shellN` or `uniform:COUNT:AxBxC`."""
    if name.startswith("shell"):
        return generated.shell(int(name.removeprefix("shell")))
    if name.startswith("uniform"):
        _, count, extents = name.split(":")
        return generated.uniform(int(count), tuple(map(int, extents.split("x"))))
    if folder is not None:
        return Voxels.read(folder / f"{name}.npz")
    if name.startswith("object"):
        return generated.ring(int(name.removeprefix("object")))
    return {"lidar": generated.lidar, "lidar_sweeps": generated.lidar_sweeps, "room": generated.room}[name]()


def coordinates(voxels: Voxels, batch: int) -> np.ndarray:
    """int32 `[N, 4]`: the sample's index, then the position. Samples are mirror images, so that their taps differ."""
    mirrored = np.array(voxels.grid) - 1 - voxels.positions
    samples = [
        np.insert(np.where([0, index & 1, index & 2], mirrored, voxels.positions), 0, index, axis=1)
        for index in range(batch)
    ]
    return np.ascontiguousarray(np.concatenate(samples), dtype=np.int32)  # spconv misreads any other layout.
