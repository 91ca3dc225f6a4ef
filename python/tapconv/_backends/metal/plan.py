"""How a convolution's two GEMMs are divided into jobs.

The plans are pure functions of the shapes, so results repeat their bits. Their constants have not been timed.
"""

from typing import NamedTuple

from tapconv._backends.metal.launch import ceil_div

BLOCK, BLOCK_K = 64, 32  # `kBlockM` and `kBlockN`, and `kBlockK`, in tile.h.
STAGE_COST = BLOCK * BLOCK * BLOCK_K

_ENOUGH_JOBS = 256  # A few for each core of the largest GPUs.
_LEAST_STAGES = 8  # A shorter share of a sum is not worth its part's trip through memory.
_MOST_SPLITS = 64


class Shape(NamedTuple):
    """The start of both kernels' `Product`."""

    rows: int
    taps: int
    groups: int
    inputs: int  # Of one group, as are the outputs.
    outputs: int


class Plan(NamedTuple):
    tiles: int
    stages: int  # Of one tile's whole sum.
    masked: bool
    splits: int


def plan_features(shape: Shape, algorithm: str, forced_splits: int) -> Plan:
    """`explicit` runs as `implicit`, which gives the same sums without storing the gathered rows."""
    tiles = ceil_div(shape.rows, BLOCK) * shape.groups * ceil_div(shape.outputs, BLOCK)
    stages = shape.taps * ceil_div(shape.inputs, BLOCK_K)
    if algorithm.endswith("split_k"):
        splits = max(2, _splits_to_fill(tiles, stages))
    else:
        splits = _splits_to_fill(tiles, stages) if algorithm == "auto" else 1
    return Plan(tiles, stages, _is_masked(algorithm), min(forced_splits or splits, stages))


def plan_wgrad(shape: Shape, algorithm: str, forced_splits: int) -> Plan:
    """It has few tiles and long sums, so every algorithm splits it."""
    tiles = shape.taps * shape.groups * ceil_div(shape.outputs, BLOCK) * ceil_div(shape.inputs, BLOCK)
    stages = ceil_div(shape.rows, BLOCK_K)
    return Plan(tiles, stages, _is_masked(algorithm), forced_splits or _splits_to_fill(tiles, stages))


def _is_masked(algorithm: str) -> bool:
    return algorithm == "auto" or algorithm.startswith("masked")


def _splits_to_fill(tiles: int, stages: int) -> int:
    return max(1, min(_ENOUGH_JOBS // max(tiles, 1), stages // _LEAST_STAGES, _MOST_SPLITS))
