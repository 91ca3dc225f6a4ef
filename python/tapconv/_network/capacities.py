"""The most sites that each level of a network will take."""

import math
from collections.abc import Sequence

from tapconv._backends.pytorch.reach import most_reads
from tapconv._grid import Geometry
from tapconv._network.file import Node, Program

_HEADROOM = 2
_STEP = 1024


def choose_capacities(program: Program, max_sites: int | Sequence[int] | None) -> list[int]:
    levels = program.levels
    if isinstance(max_sites, Sequence):
        if len(max_sites) != len(levels):
            raise ValueError(
                f"max_sites has {len(max_sites)} entries, but the network has {len(levels)} levels: "
                + ", ".join(node.name for node in levels)
            )
        return list(max_sites)

    examples = [node.fields["capacity"].example_rows for node in levels]
    first = max_sites or _rounded(_HEADROOM * examples[0])
    # A frame that is more scattered than the example has more coarse sites for each fine one.
    growth = max(1.25 * first / max(examples[0], 1), 1) if max_sites else _HEADROOM
    capacities = {levels[0]: first}
    for node, rows in zip(levels[1:], examples[1:], strict=True):
        capacities[node] = min(_rounded(growth * rows), _most_rows(node, capacities))
    return list(capacities.values())


def _most_rows(node: Node, capacities: dict[Node, int]) -> int:
    """What no frame can exceed."""
    rows = sum(_rows_of(source, capacities) for source in node.sources())
    return rows * most_reads(Geometry(*node.fields["geometry"]).reversed()) if "geometry" in node.fields else rows


def _rows_of(sites: Node, capacities: dict[Node, int]) -> int:
    return capacities[sites] if sites in capacities else _rows_of(sites.fields["sites"], capacities)


def _rounded(rows: float) -> int:
    return max(math.ceil(rows / _STEP), 1) * _STEP
