"""Times OpenPCDet's backbone and Pointcept's SpUNet on a GPU as exported networks, each replayed as one CUDA graph."""

import argparse
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import tapconv
import tapconv.compat
from benchmarks import geometry
from benchmarks.internals import Replay, format_table, wall_ms
from benchmarks.programs import models

Function = Callable[[Tensor, Tensor], Tensor]


def detector(clone: Path, coords: Tensor) -> Function:
    model = models.detector(clone, lambda *_: coords, False).model

    def function(features: Tensor, coords: Tensor) -> Any:
        outputs = model({"voxel_features": features, "voxel_coords": coords, "batch_size": 1})
        return outputs["encoded_spconv_tensor"].features

    return function


def segmenter(clone: Path, coords: Tensor) -> Function:
    model = models.segmenter(clone, lambda *_: coords, False).model
    return lambda features, coords: model({"feat": features, "grid_coord": coords[:, 1:], "offset": coords[:, 0]})


CASES = {"detector": (detector, "lidar_sweeps", 5), "segmenter": (segmenter, "room", 6)}


def measure(name: str, clones: Path, voxels: Path | None) -> Iterator[list[str]]:
    """A row for the whole scan, and for two frames with a fifth of its rows."""
    make, scan, channels = CASES[name]
    coords = torch.from_numpy(geometry.coordinates(geometry.load(scan, voxels), 1)).cuda()
    features = torch.randn(len(coords), channels, dtype=torch.float16, device=coords.device)
    function = make(clones / models.CLONES[name][0], coords)
    with tempfile.TemporaryDirectory() as folder:
        tapconv.export(function, (features, coords), path := Path(folder, "net.tap"))
        replay = Replay(tapconv.load(path, coords.device), (features, coords))

    by_angle = torch.atan2(*(coords[:, 2:] - coords[:, 2:].float().mean(0)).T).argsort()
    every = torch.arange(len(coords), device=coords.device)
    frames = {"whole": every, "sector": by_angle[: len(coords) // 5].sort().values, "thinned": every[::5]}
    for frame, rows in frames.items():
        inputs = features[rows], coords[rows]
        replay.set_inputs(inputs)
        ms = wall_ms(replay.launch, coords.device)
        (output,) = replay.outputs()
        expected = function(*inputs).float()
        error = (output - expected).norm() / expected.norm()
        yield [name, frame, f"{len(inputs[0]):,}", f"{ms:.3f}", f"{replay.bytes / 2**20:.0f}", f"{error:.1e}"]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.programs.exported", description=__doc__)
    parser.add_argument("clones", type=Path, metavar="CLONES", help="a folder with clones of OpenPCDet and Pointcept")
    parser.add_argument("--voxels", type=Path, metavar="FOLDER", help="real scans (default: generated geometry)")
    options = parser.parse_args(arguments)
    models.require(parser, options.clones, CASES)
    tapconv.compat.install("spconv")
    torch.manual_seed(0)
    with torch.no_grad():
        rows = [row for name in CASES for row in measure(name, options.clones, options.voxels)]
    print(format_table(["network", "frame", "sites", "ms", "MiB", "difference from PyTorch"], rows, labels=2))


if __name__ == "__main__":
    main()
