"""Reading point clouds from files."""

import os
from pathlib import Path

import numpy as np
import torch

from tapconv.scans import arrays, las, pcd, ply, raw, tables
from tapconv.scans.points import Origin, assemble
from tapconv.scans.records import Field, ScanError
from tapconv.scans.text import as_utf8

__all__ = ["ScanError", "read_points"]

# A file's first bytes outrank its name.
_SIGNATURES = {
    (b"ply\n", b"ply\r"): ply.read,
    (b"# .PCD", b"VERSION "): pcd.read,
    (b"LASF",): las.read,
    (b"\x93NUMPY",): arrays.read_npy,
    (b"PK\x03\x04\x14\0", b"PK\x03\x04\x2d\0"): arrays.read_npz,
}
_SUFFIXES = {
    ".ply": ply.read,
    ".pcd": pcd.read,
    ".las": las.read,
    ".laz": las.read,
    ".npy": arrays.read_npy,
    ".npz": arrays.read_npz,
    **dict.fromkeys([".xyz", ".txt", ".csv", ".tsv", ".pts"], tables.read),
}


def read_points(path: str | os.PathLike[str], *, origin: Origin = None, columns: int | None = None) -> torch.Tensor:
    """Reads a `.bin`, NumPy, PLY, PCD, LAS, LAZ or text file.

    Args:
        path: The file. LAS, LAZ and compressed PCD need the `scans` extra.
        origin: A position to subtract, or "corner" for the least x, y and z in the file. It brings survey coordinates
            near zero, where float32 can hold them.
        columns: The values per point of a `.bin` file whose contents leave that in doubt.

    Returns:
        A CPU tensor [N, 3 + attributes], x y z first, in the file's order. NaN points keep their rows. It is float32
        if that holds the file's values, and float64 otherwise.

    Raises:
        ScanError: The file is empty, truncated, malformed, ambiguous or of an unknown format.
    """
    if origin is not None and not (
        origin == "corner" if isinstance(origin, str) else np.shape(origin) == (3,) and np.isfinite(origin).all()
    ):
        raise ValueError(f"origin must be a finite x, y and z, or 'corner', not {origin!r}")
    if columns is not None and columns < 3:
        raise ValueError(f"columns must be 3 or more, not {columns}")
    path = Path(path)
    try:
        # Invalid points may hold signalling NaNs or huge values, which NumPy warns of when it converts them.
        with np.errstate(all="ignore"):
            return torch.from_numpy(assemble(_read_fields(path, columns), origin))
    except ScanError as error:
        raise ScanError(f"{path}: {error}") from error.__cause__


def _read_fields(path: Path, columns: int | None) -> list[Field]:
    data = path.read_bytes()
    if not data:
        raise ScanError("the file is empty")
    suffix = path.suffix.lower()
    start = as_utf8(data[:64])
    read = next((read for marks, read in _SIGNATURES.items() if start.startswith(marks)), _SUFFIXES.get(suffix))
    if read:
        return read(data)
    if suffix == ".bin":
        return raw.read(data, columns, nuscenes=path.name.lower().endswith(".pcd.bin"))
    raise ScanError(f"unknown format: expected .bin, .pcd.bin, {', '.join(_SUFFIXES)}")
