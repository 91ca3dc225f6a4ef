"""What the readers share: fields, errors, optional libraries, and holding a file to its header's claims.

Every reader compares what a header claims with the file's length before it allocates. A file that is longer than its
header says is as wrong as one that is shorter: the count or the types are not the true ones.
"""

import contextlib
import importlib
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Literal, NamedTuple

import numpy as np

_LARGEST_PAGE = 65536


class Field(NamedTuple):
    """One property of all the points."""

    name: str
    values: np.ndarray  # [N] or [N, count]
    step: float | Literal["decimal"] = 0.0  # what the file rounds to: nothing, a scale, or each number's last digit


class ScanError(ValueError):
    """A scan file that cannot be read, with the reason."""


def unnamed_fields(table: np.ndarray, step: float | Literal["decimal"] = 0.0) -> list[Field]:
    """The columns of `[N, 3 + attributes]`."""
    return [*(Field(axis, table[:, i], step) for i, axis in enumerate("xyz")), Field("attributes", table[:, 3:], step)]


def require(module: str, format_name: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        message = f"reading {format_name} files needs the scans extra: pip install 'tapconv[scans]' ({error})"
        raise ImportError(message) from error


@contextlib.contextmanager
def decoding(format_name: str) -> Iterator[None]:
    """Turns whatever a library raises on a malformed file into a `ScanError`, with the library's error as its cause."""
    try:
        yield
    except (ScanError, MemoryError, ImportError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in a Rust library is no `Exception`.
        raise ScanError(f"not a valid {format_name} file: it is damaged, truncated or of another format") from error


def split_header(data: bytes, last_keyword: str) -> tuple[list[list[str]], bytes]:
    """The words of each header line, up to the one that starts with `last_keyword`, and the bytes that follow."""
    end = re.search(rb"(?<![^\r\n])[ \t]*%b\b[^\r\n]*(\r*\n|\r)" % last_keyword.encode(), data, re.IGNORECASE)
    if end is None:
        raise ScanError(f"the header has no complete {last_keyword} line: the file is truncated or of another format")
    lines = (line.decode(errors="replace").split() for line in data[: end.end()].splitlines())
    return [words for words in lines if words], data[end.end() :]


def parse_count(word: str, meaning: str) -> int:
    if not re.fullmatch(r"[0-9]{1,20}", word):
        raise ScanError(f"{meaning} must be a whole number, not {word[:40]!r}")
    return int(word)


def check_count(claimed: int, present: int) -> None:
    if present < claimed:
        raise ScanError(f"truncated: the header promises {claimed:,} points, but the file holds {max(present, 0):,}")
    if present > claimed:
        raise ScanError(f"the header promises {claimed:,} points, but the file holds {present:,}: correct the header")
    if claimed == 0:
        raise ScanError("the file holds no points")


def check_end(rest: bytes, claimed: int) -> None:
    """Allows only a line end, or the zeros with which PCL fills a page, after the last record."""
    if len(rest) > _LARGEST_PAGE or rest.rstrip(b"\0") not in (b"", b"\n", b"\r\n"):
        raise ScanError(
            f"{len(rest):,} bytes follow the {claimed:,} points that the header describes: its count or its types are "
            "wrong"
        )


def plausible(positions: np.ndarray) -> bool:
    """Whether `[N, 3]` can be lengths. Bytes that are read as the wrong type give astronomical and vanishing values."""
    sample = np.abs(positions[:: len(positions) // 4096 + 1].astype(np.float64)).max(axis=1)
    sizes = sample[np.isfinite(sample) & (sample > 0) & (sample != np.finfo(np.float32).max)]
    return bool(np.count_nonzero((sizes < 1e-12) | (sizes > 1e12)) <= 0.05 * len(sizes))


def check_byte_order(fields: list[Field]) -> None:
    axes = [field.values for field in fields if field.name.lower() in ("x", "y", "z")]
    if axes and not plausible(np.column_stack(axes)) and plausible(np.column_stack([a.byteswap() for a in axes])):
        raise ScanError("the positions make sense only in the other byte order: the header is wrong")
