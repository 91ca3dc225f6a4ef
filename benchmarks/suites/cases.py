"""The suites of cases that a workloads folder gives."""

import json
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.suites import networks
from benchmarks.suites.dense import DenseCase, DenseLayer, TileSizes
from benchmarks.suites.problems import Conv, Sites

SUITES = ("submanifold", "strided", "depthwise", "networks", "dense", "tiled", "scaling")
CPU_GEOMETRIES = ("lidar", "room", "object256")
CPU_WIDTHS = (16, 32, 64, 128)
DEPTHWISE_GEOMETRIES = ("object256", "object512", "object1024")
DEPTHWISE_WIDTHS = (64, 256)
SCALING_BATCHES = {"cuda": (3, 31, 310), "cpu": (1, 10)}  # Of LiDAR scans, up to 20 million sites.
DTYPE_NAMES = {"float16": "fp16", "bfloat16": "bf16"}
LARGE_PRODUCT_FLOPS = 1e11
CPU_SHRINKAGE = 4  # Of every side of a large product's tiles.


class Case(NamedTuple):
    suite: str
    geometry: str
    batch: int
    model: Conv | networks.Network


class Workloads:
    """A folder with a `workloads.py`, which docs/development.md describes, and optionally `baselines/h100.json`."""

    def __init__(self, folder: Path) -> None:
        self._definitions = runpy.run_path(str(folder / "workloads.py"))
        self._baselines = folder / "baselines" / "h100.json"

    def cases(self, suite: str, device: torch.device) -> Mapping[str, Case | DenseCase]:
        if suite == "dense":
            return {
                name: _dense_case(size, entry)
                for size in ("small", "large")
                for name, entry in self._definitions[f"DENSE_{size.upper()}"].items()
            }
        if suite == "tiled":
            return {name: _tiled_case(TileSizes(*entry), device) for name, entry in self._definitions["TILED"].items()}
        if suite == "networks":
            return {name: Case(suite, *entry) for name, entry in networks.NETWORKS.items()}
        if suite == "depthwise":
            return {
                f"depthwise-{name}-{width}": Case(suite, name, 1, Conv(width, width, groups=width))
                for name in DEPTHWISE_GEOMETRIES
                for width in DEPTHWISE_WIDTHS
            }
        if suite == "scaling":
            return {
                f"scans-{batch}": Case(suite, "lidar", batch, Conv(32, 32)) for batch in SCALING_BATCHES[device.type]
            }
        if suite == "submanifold" and device.type == "cpu":
            return {
                f"{name}-{width}": Case(suite, name, 1, Conv(width, width))
                for name in CPU_GEOMETRIES
                for width in CPU_WIDTHS
            }
        fields = Conv._fields[: 5 if suite == "strided" else 3]
        return {
            name: Case(suite, entry.geometry, entry.batch, Conv(*(getattr(entry, field) for field in fields)))
            for name, entry in self._definitions[suite.upper()].items()
        }

    def sites(self, case: Case, device: torch.device) -> Sites:
        coords, grid = self._definitions["coordinates"](case.geometry, case.batch)
        return Sites(torch.from_numpy(coords).to(device), tuple(grid), case.batch)

    def recorded(self) -> dict[str, Any] | None:
        """The peers' fp16 times from an earlier run, by suite and case, if the folder has them."""
        return json.loads(self._baselines.read_text()) if self._baselines.exists() else None


def _dense_case(size: str, entry: Any) -> DenseCase:
    layer = DenseLayer(*(getattr(entry, field) for field in DenseLayer._fields))
    return DenseCase("dense", size, DTYPE_NAMES[entry.dtype], layer)


def _tiled_case(sizes: TileSizes, device: torch.device) -> DenseCase:
    large = sizes.flops >= LARGE_PRODUCT_FLOPS
    if large and device.type == "cpu":
        sizes = TileSizes(*([side // CPU_SHRINKAGE for side in sides] for sides in sizes))
    return DenseCase("tiled", "large" if large else "small", "bf16", sizes)
