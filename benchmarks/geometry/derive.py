"""Derives the voxels of the real scans from their public files, for `python -m benchmarks --voxels VOXELS`.

Nothing is downloaded: for each source that is missing, this prints the commands that fetch it. The voxels keep their
source's terms, most of which forbid commercial use, so they are not part of tapconv.
"""

import argparse
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.geometry import surfaces
from benchmarks.geometry.voxels import Voxels, on_lidar_grid, on_room_grid


class Source(NamedTuple):
    repository: str  # On GitHub.
    commit: str
    path: str
    credit: str
    derive: Callable[[Path], dict[str, Voxels]]


def _kitti(path: Path) -> dict[str, Voxels]:
    return {"lidar": on_lidar_grid(np.fromfile(path, np.float32).reshape(-1, 4)[:, :3])}


def _nuscenes(path: Path) -> dict[str, Voxels]:
    return {"lidar_sweeps": on_lidar_grid(np.fromfile(path, np.float16).reshape(-1, 5)[:, :3].astype(np.float32))}


def _kitchen(folder: Path) -> dict[str, Voxels]:
    from PIL import Image  # It comes with matplotlib.

    frames = [
        surfaces.Frame(
            np.asarray(Image.open(path)).astype(np.float32) / 1000,
            np.loadtxt(path.with_name(path.name.replace("depth.png", "pose.txt")), dtype=np.float32),
        )
        for path in sorted(folder.glob("frame-*.depth.png"))[::5]
    ]
    points = surfaces.fuse(frames, np.loadtxt(folder / "camera-intrinsics.txt", dtype=np.float32))
    # The poses' axes are tilted. The camera's own x axis stays about level, so up is what is square to all of those.
    rights, downs = (np.array([frame.pose[:3, axis] for frame in frames]) for axis in (0, 1))
    up = np.linalg.svd(rights, full_matrices=False)[2][2]
    up *= -np.sign(downs.sum(axis=0) @ up)
    ahead = np.cross(up, (1, 0, 0))
    ahead /= np.linalg.norm(ahead)
    return {"room": on_room_grid(points @ np.stack([np.cross(ahead, up), ahead, up], axis=1))}


def _boot(path: Path) -> dict[str, Voxels]:
    import trimesh  # It comes with the `benchmarks` extra.

    triangles = np.asarray(trimesh.load_mesh(path, process=False).triangles)
    return {f"object{voxels.grid[0]}": voxels for voxels in surfaces.rasterize(triangles, (256, 512, 1024))}


SOURCES = (
    Source(
        "url-kaist/patchwork-plusplus",
        "b608129a4549",
        "data/000000.bin",
        "KITTI, by Geiger, Lenz and Urtasun (CVPR 2012), for non-commercial use",
        _kitti,
    ),
    Source(
        "NVIDIA-AI-IOT/Lidar_AI_Solution",
        "787ad9549d25",
        "libraries/3DSparseConvolution/workspace/ff9eff4389a740848f9a56ad749a4ae8.bin",
        "nuScenes, by Caesar et al. at Motional (CVPR 2020), for non-commercial use",
        _nuscenes,
    ),
    Source(
        "andyzeng/tsdf-fusion-python",
        "3f22a940d90f",
        "data",
        "The kitchen of 7-Scenes, by Shotton, Glocker et al. at Microsoft Research (2013), for non-commercial use",
        _kitchen,
    ),
    Source(
        "odedstein/meshes",
        "835213277571",
        "objects/boot/boot.obj",
        '"Harrison Work Boot", by inciprocal on Sketchfab and modified by Oded Stein, under CC BY 4.0',
        _boot,
    ),
)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.geometry.derive", description=__doc__)
    parser.add_argument("clones", type=Path, metavar="CLONES", help="holds a clone of each source's repository")
    parser.add_argument("voxels", type=Path, metavar="VOXELS", help="the folder to write")
    options = parser.parse_args(arguments)
    options.voxels.mkdir(parents=True, exist_ok=True)
    status = 0
    for source in SOURCES:
        clone = options.clones / source.repository.partition("/")[2]
        if not (clone / source.path).exists():
            status, where = 1, shlex.quote(str(clone.absolute()))
            commands = f"git clone https://github.com/{source.repository} {where} && git -C {where} checkout"
            print(f"{source.credit}: missing. Fetch it with\n  {commands} {source.commit}", file=sys.stderr)
            continue
        for name, voxels in source.derive(clone / source.path).items():
            voxels.write(options.voxels / f"{name}.npz")
            credit = f"Derived from {source.path} in github.com/{source.repository}. {source.credit}."
            (options.voxels / f"{name}.txt").write_text(credit + "\n")
            print(f"{name}: {len(voxels.positions):,} voxels. {credit}")
    return status


if __name__ == "__main__":
    sys.exit(main())
