"""Lines of numbers, as in ASCII PLY and PCD files and in tables."""

import codecs
import csv
import json
import math
import re
from collections.abc import Callable, Collection, Sequence

import numpy as np

from tapconv.scans.records import ScanError, check_count

# What Microsoft's C library prints for values that are not finite, and what spreadsheets and R put for missing ones.
_NAN = re.compile(r"[-+]?(nan\(\w*\)|1\.#(qnan|snan|ind)0*)|#?n/?a|null|", re.IGNORECASE)
_INFINITY = re.compile(r"[-+]?1\.#inf0*", re.IGNORECASE)
_LINES_THAT_SHOW_A_FORMAT = 10


def as_utf8(data: bytes) -> bytes:
    """Recodes UTF-16 and UTF-32, and drops a byte-order mark. Other bytes stay, since a binary body may follow."""
    encoding = json.detect_encoding(data)
    if encoding.startswith("utf-8"):
        return data.removeprefix(codecs.BOM_UTF8)
    return data.decode(encoding, errors="replace").encode()


def split_lines(data: bytes) -> list[str]:
    """All the lines. The last is empty if the file ends with a line end."""
    text = data.decode(errors="replace").rstrip("\0\x1a").replace("\r\n", "\n").replace("\r", "\n")
    return text.split("\n")


def split_cells(line: str, delimiter: str | None) -> list[str]:
    """A delimiter of None stands for any white space."""
    if '"' not in line:
        return [cell.strip() for cell in line.split(delimiter)]
    line = line if delimiter else " ".join(line.split())
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter or " ", skipinitialspace=True))]
    except csv.Error:
        return [line]


def parse_number(cell: str) -> float | None:
    try:
        return float(cell)
    except ValueError:
        cell = cell.strip(' \t"').replace("\N{MINUS SIGN}", "-")
    if _NAN.fullmatch(cell):
        return math.nan
    try:
        return float(cell.partition("1")[0] + "inf" if _INFINITY.fullmatch(cell) else cell)
    except ValueError:
        return None


def parse_rows(
    lines: Sequence[str],
    width: int,
    place: Callable[[int], str],
    delimiter: str | None = None,
    ignored: Collection[int] = (),
) -> np.ndarray:
    """float64 `[lines, width]`. Errors name a line by `place`, and the `ignored` columns may hold anything."""
    try:
        table = np.loadtxt(lines, delimiter=delimiter, comments=None, quotechar='"', ndmin=2)
        if table.shape == (len(lines), width):
            return table
    except ValueError:
        pass

    # NumPy reads only plain numbers, and does not say in the file's terms what stopped it.
    def parse(index: int) -> list[float | None]:
        cells = split_cells(lines[index], delimiter)
        if len(cells) < width or any(cells[width:]):
            cut = "truncated: " if index == len(lines) - 1 and len(cells) < width else ""
            raise ScanError(f"{cut}{place(index)} has {len(cells)} values, not {width}: {lines[index][:80]!r}")
        row = [math.nan if column in ignored else parse_number(cell) for column, cell in enumerate(cells[:width])]
        if None in row:
            raise ScanError(
                f"{place(index)} is not all numbers: it has {cells[row.index(None)][:40]!r}, where a plain number such "
                "as -1234.5 belongs"
            )
        return row

    return np.fromiter((value for index in range(len(lines)) for value in parse(index)), float).reshape(-1, width)


def parse_points(lines: Sequence[str], claimed: int, width: int) -> np.ndarray:
    """The points of an ASCII PLY or PCD file."""
    check_count(claimed, len(lines))
    return parse_rows(lines, width, lambda index: f"point {index + 1:,}")


def nonblank_lines(body: bytes) -> list[str]:
    lines = split_lines(body)
    check_last_number(lines)
    return [line for line in lines if line.strip()]


def check_last_number(lines: Sequence[str]) -> None:
    """Refuses a file that stops without a line end, in a number that lacks decimals which those above it all have."""
    *above, last = (re.split(r"[\s;]|,(?=[-+]?\d*\.)", line)[-1] for line in lines[-100:])
    endings = [re.search(r"\d[.,](\d+)$", number) for number in above]
    decimals = {len(ending[1]) if ending else 0 for ending in endings}
    if len(above) < _LINES_THAT_SHOW_A_FORMAT or len(decimals) > 1 or not re.fullmatch(r"[-+\d.,]+", last):
        return
    if all("." in number or number.count(",") == 1 for number in above):
        ending = re.search(r"\.(\d*)$" if "." in above[0] else r",(\d*)$", last)
        if (len(ending[1]) if ending else 0) < decimals.pop():
            raise ScanError(
                f"truncated: the file stops at {last[-40:]!r}, with fewer decimals than the lines above; if that "
                "number is whole, end its line"
            )
