"""All that the benchmark takes from beyond tapconv's public interface.

That is the float64 reference, the timers and tolerances that it shares with `tapconv run`, and three things that
Python's users cannot do: force a kernel, build a map without running a layer, and capture a network's frame.
"""

import tapconv
from tapconv._backends.native import force
from tapconv._grid import Geometry
from tapconv._testing import reference
from tapconv._testing.measure import (
    DEFAULT_PRECISIONS,
    PRECISIONS,
    Precision,
    Work,
    batch_ms,
    choose_device,
    device_name,
    falling_back,
    in_float64,
    reference_device,
    reference_results,
    wall_ms,
    worst_error,
    worst_errors,
)
from tapconv._testing.replay import Replay
from tapconv._testing.table import format_table

__all__ = [
    "DEFAULT_PRECISIONS",
    "PRECISIONS",
    "Geometry",
    "Precision",
    "Replay",
    "Work",
    "batch_ms",
    "build_map",
    "choose_device",
    "device_name",
    "falling_back",
    "force",
    "format_table",
    "in_float64",
    "reference",
    "reference_device",
    "reference_results",
    "wall_ms",
    "worst_error",
    "worst_errors",
]


def build_map(sites: tapconv.Sites, geometry: Geometry, submanifold: bool, training: bool) -> object:
    """What a layer's first call on these sites does before its product, created sites included."""
    if submanifold:  # The one map serves every pass.
        return sites._submanifold_map(geometry.kernel, geometry.dilation)
    return sites._map_onto(sites._reached(geometry), geometry, training, False)
