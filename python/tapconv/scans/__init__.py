"""Reading point clouds from files."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from tapconv.scans import arrays, las, pcd, ply
from tapconv.scans.records import Fields, ScanError

__all__ = ["ScanError", "read_points"]

Origin = Sequence[float] | Literal["corner"] | None

# A file's first bytes outrank its name.
_SIGNATURES = {
    (b"ply\n", b"ply\r"): ply.read,
    (b"# .PCD", b"VERSION "): pcd.read,
    (b"LASF",): las.read,
    (b"\x93NUMPY",): arrays.read_npy,
}
_SUFFIXES = {".ply": ply.read, ".pcd": pcd.read, ".las": las.read, ".npy": arrays.read_npy}


def read_points(path: str | os.PathLike[str], *, origin: Origin = None, columns: int | None = None) -> torch.Tensor:
    """Reads a KITTI `.bin`, nuScenes `.pcd.bin`, `.npy`, PLY, PCD or LAS file.

    Args:
        path: The file. PLY, PCD and LAS need the `scans` extra.
        origin: A position to subtract before rounding to float32, or "corner" for the least x, y and z in the file.
            Survey coordinates need one: float32 spaces values near five million half a unit apart.
        columns: The float32 values per point of a `.bin` file, if not KITTI's four or, for `.pcd.bin`, nuScenes' five.

    Returns:
        A float32 CPU tensor [N, 3 + attributes], x y z first, in the file's order. NaN points keep their rows.

    Raises:
        ScanError: The file is empty, truncated, malformed or of an unknown format.
    """
    if origin is not None and not (origin == "corner" if isinstance(origin, str) else len(origin) == 3):
        raise ValueError(f"origin must be x, y and z, or 'corner', not {origin!r}")
    path = Path(path)
    try:
        fields = _read_fields(path, columns)
        if missing := [axis for axis in "xyz" if axis not in fields]:
            raise ScanError(f"the points have no {' or '.join(missing)} field, only {', '.join(fields)}")
    except ScanError as error:
        raise ScanError(f"{path}: {error}") from error.__cause__

    # Invalid points may hold signalling NaNs or huge values, which NumPy warns of when it converts them.
    with np.errstate(invalid="ignore", over="ignore"):
        positions = _positions(np.stack([fields.pop(axis) for axis in "xyz"], axis=1, dtype=np.float64), origin, path)
        return torch.from_numpy(np.stack([*positions.T, *fields.values()], axis=1, dtype=np.float32))


def _read_fields(path: Path, columns: int | None) -> Fields:
    data = path.read_bytes()
    if not data:
        raise ScanError("the file is empty")
    suffix = path.suffix.lower()
    read = next((read for marks, read in _SIGNATURES.items() if data.startswith(marks)), _SUFFIXES.get(suffix))
    if read:
        return read(data)
    if suffix == ".bin":
        return arrays.read_bin(data, columns, nuscenes=path.name.lower().endswith(".pcd.bin"))
    raise ScanError(f"unknown format: expected .bin, .pcd.bin, {', '.join(_SUFFIXES)}")


def _positions(exact: np.ndarray, origin: Origin, path: Path) -> np.ndarray:
    """Moves float64 positions to `origin`, and warns if float32 is about to blur them."""
    finite = np.isfinite(exact).all(axis=1)
    if not finite.any():
        return exact
    if origin is not None:
        exact -= exact[finite].min(axis=0) if isinstance(origin, str) else np.asarray(origin)
    valid = exact[finite]
    blur = np.abs(valid - valid.astype(np.float32)).max()
    if blur > 1e-6 * np.ptp(valid, axis=0).max() > 0:
        message = f"{path}: float32 moves points by up to {blur:.2g} this far from zero; pass origin='corner'"
        warnings.warn(message, stacklevel=3)
    return exact
