"""What the readers share: errors, optional libraries, and holding a file to its header's claims.

The decoding libraries trust headers. Given a short file they return fewer points, allocate what is claimed, or fail
obscurely, so every reader checks the length first.
"""

import contextlib
import importlib
import re
from collections.abc import Iterator
from types import ModuleType

import numpy as np

Fields = dict[str, np.ndarray]  # one value per point under each name, in the file's order


class ScanError(ValueError):
    """A scan file that cannot be read, with the reason."""


def require(module: str, format_name: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        message = f"reading {format_name} files needs the scans extra: pip install 'tapconv[scans]' ({error})"
        raise ImportError(message) from error


@contextlib.contextmanager
def decoding(format_name: str) -> Iterator[None]:
    """Turns whatever a library raises on a malformed file into a `ScanError` of one line."""
    try:
        yield
    except (ScanError, MemoryError, ImportError):
        raise
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise ScanError(f"not a valid {format_name} file ({reason})") from error


def split_header(data: bytes, last_keyword: str) -> tuple[list[list[str]], bytes]:
    """The words of each header line, up to the one that starts with `last_keyword`, and the bytes that follow."""
    end = re.search(rb"^[ \t]*%b\b.*\n" % last_keyword.encode(), data, re.MULTILINE)
    if end is None:
        raise ScanError(f"the header has no complete {last_keyword} line: the file is truncated or of another format")
    lines = data[: end.end()].removeprefix(b"\xef\xbb\xbf").splitlines()
    return [line.decode(errors="replace").split() for line in lines if line.strip()], data[end.end() :]


def check_count(claimed: int, present: int) -> None:
    if claimed <= 0:
        raise ScanError("the file holds no points")
    if present < claimed:
        raise ScanError(f"truncated: the header promises {claimed:,} points, but the file holds {max(present, 0):,}")


def binary_records(body: bytes, count: int, size: int) -> bytes:
    """The first `count` records of `size` bytes."""
    check_count(count, len(body) // size)
    return body[: count * size]


def text_records(body: bytes, count: int, width: int) -> bytes:
    """The first `count` lines of `width` values, with single spaces and no blank lines."""
    lines = [line for line in body.splitlines() if line.strip()]
    cut_short = bool(lines) and len(lines) <= count and len(lines[-1].split()) < width
    check_count(count, len(lines) - cut_short)
    records = []
    for number, line in enumerate(lines[:count], 1):
        values = line.split()
        try:
            found = len([float(value) for value in values])
        except ValueError:
            raise ScanError(f"point {number:,} is not all numbers: {line[:80].decode(errors='replace')!r}") from None
        if found != width:
            raise ScanError(f"point {number:,} has {found} values, but the header lists {width}")
        records.append(b" ".join(values))
    return b"\n".join(records) + b"\n"
