"""From a file's fields to one array, in the narrowest type that holds them."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from tapconv.scans.records import Field, ScanError

Origin = Sequence[float] | Literal["corner"] | None

_LARGEST_ERROR = 5e-4  # However coarse a file's numbers are, none moves by more: half a millimetre, in metres.
_STEP_OF_SPREAD = 2e-4


def assemble(fields: list[Field], origin: Origin) -> np.ndarray:
    """`[N, 3 + attributes]`, float32 if that holds every field, and float64 otherwise."""
    axes = [_find_axis(fields, axis) for axis in "xyz"]
    positions = [fields[index] for index in axes]
    if origin is not None:
        positions = _subtract(positions, origin)
    fields = positions + [field for index, field in enumerate(fields) if index not in axes]
    dtype = np.float32 if all(map(_fits_float32, fields)) else np.float64
    columns = [field.values if field.values.ndim == 2 else field.values[:, None] for field in fields]
    points = np.empty((len(columns[0]), sum(column.shape[1] for column in columns)), dtype)
    return np.concatenate(columns, axis=1, out=points, casting="unsafe")


def _find_axis(fields: list[Field], axis: str) -> int:
    names = [field.name for field in fields]
    found = [index for index, name in enumerate(names) if name == (axis if axis in names else axis.upper())]
    if not found:
        raise ScanError(f"the points have no {axis} field, only {', '.join(names)[:200] or 'lists'}")
    if len(found) > 1 or fields[found[0]].values.shape[1:] not in ((), (1,)):
        raise ScanError(f"each point must have exactly one {axis}")
    return found[0]


def _subtract(axes: list[Field], origin: Sequence[float] | Literal["corner"]) -> list[Field]:
    """Moves positions in float64. They may then be rounded by a small part of the scan's spread."""
    positions = np.column_stack([axis.values.astype(np.float64) for axis in axes])
    valid = positions[np.isfinite(positions).all(axis=1)]
    if not len(valid):
        return axes
    positions -= valid.min(axis=0) if isinstance(origin, str) else np.asarray(origin)
    sample = valid[:: len(valid) // 4096 + 1]
    spread = np.median(np.abs(sample - np.median(sample, axis=0)).max(axis=1))  # Strays do not widen a median.
    return [Field(axis.name, positions[:, i], _STEP_OF_SPREAD * float(spread)) for i, axis in enumerate(axes)]


def _fits_float32(field: Field) -> bool:
    """Whether the file's values come back when their float32 forms are rounded as the file rounds."""
    if np.can_cast(field.values.dtype, np.float32):
        return True
    values = field.values.astype(np.float64, copy=False)
    errors = np.abs(values.astype(np.float32) - values)
    inexact = errors > 0
    values, errors = values[inexact], errors[inexact]
    if (errors > _LARGEST_ERROR).any():
        return False
    if field.step != "decimal":
        return bool((errors <= field.step / 2).all())
    # An error hides in half a unit of some decimal place. The number fits if it has no digits beyond that place.
    noise = np.spacing(np.abs(values))
    units = values / 10 ** np.ceil(np.log10(np.maximum(2 * (errors - noise), noise)))
    return np.allclose(units, units.round(), rtol=1e-14, atol=0)
