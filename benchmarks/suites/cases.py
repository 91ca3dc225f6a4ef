"""The cases of each suite on a device."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import geometry, workloads
from benchmarks.suites import networks
from benchmarks.suites.dense import DenseCase, TileSizes
from benchmarks.suites.problems import Conv, Sites

SUITES = ("submanifold", "strided", "depthwise", "networks", "dense", "tiled", "scaling")
LARGE_PRODUCT_FLOPS = 1e11
CPU_SHRINKAGE = 4  # Of every side of a large product's tiles.


class Case(NamedTuple):
    suite: str
    geometry: str
    batch: int
    model: Conv | networks.Network

    def sites(self, voxels: Path | None, device: torch.device) -> Sites:
        """From the real scans in `voxels`, or else generated."""
        sample = geometry.load(self.geometry, voxels)
        return Sites(torch.from_numpy(geometry.coordinates(sample, self.batch)).to(device), sample.grid, self.batch)


def cases_of(suite: str, device_type: str) -> Mapping[str, Case | DenseCase]:
    on_cpu = device_type != "cuda"  # A Mac gets the CPU's cases, since its float64 reference runs there.
    if suite == "dense":
        sizes = {"small": workloads.DENSE_SMALL, "large": workloads.DENSE_LARGE}
        return {
            name: DenseCase(suite, size, layer.dtype, layer)
            for size, layers in sizes.items()
            for name, layer in layers.items()
        }
    if suite == "tiled":
        return {name: _tiled_case(TileSizes(*entry), on_cpu) for name, entry in workloads.TILED.items()}
    if suite == "networks":
        entries = workloads.CPU_NETWORKS if on_cpu else workloads.NETWORKS
        return {
            name: Case(suite, sites, batch, getattr(networks, network)())
            for name, (sites, batch, network) in entries.items()
        }
    layers = {
        "submanifold": workloads.CPU_SUBMANIFOLD if on_cpu else workloads.SUBMANIFOLD,
        "strided": workloads.STRIDED,
        "depthwise": workloads.CPU_DEPTHWISE if on_cpu else workloads.DEPTHWISE,
        "scaling": workloads.CPU_SCALING if on_cpu else workloads.SCALING,
    }[suite]
    return {name: Case(suite, layer.geometry, layer.batch, Conv(*layer[2:])) for name, layer in layers.items()}


def _tiled_case(sizes: TileSizes, on_cpu: bool) -> DenseCase:
    large = sizes.flops >= LARGE_PRODUCT_FLOPS
    if large and on_cpu:
        sizes = TileSizes(*([side // CPU_SHRINKAGE for side in sides] for sides in sizes))
    return DenseCase("tiled", "large" if large else "small", "bf16", sizes)
