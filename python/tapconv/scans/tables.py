"""Text with a point on each line: `.xyz`, `.txt`, `.csv`, `.tsv` and `.pts`."""

import re

import numpy as np

from tapconv.scans.records import Field, ScanError, check_count
from tapconv.scans.text import as_utf8, check_last_number, parse_number, parse_rows, split_cells, split_lines

_DELIMITERS = (";", "|", "\t", ",", None)
_BLANK = ' \t,;|"\N{NO-BREAK SPACE}'
_COMMENT = re.compile(r"\s*\"?(//|%|#(?!N/A|#+[,;\t]|[A-Z/0]+[!?]))")  # A spreadsheet's errors start with # too.
_QUANTITY = re.compile(r"\W*\d[\d.,'\s]*\D{0,3}")  # a number, perhaps with thousands separators or a unit
_COUNT = re.compile(r"[0-9]{1,20}")
_LABEL = re.compile(r"[^\W\d][\w -]*")
_AXES = {
    axis: re.compile(rf"((pos|position|point|coord)[ ._]?)?{axis}([ _](coord|coordinate|[cm]?m))?|{others}")
    for axis, others in {"x": "easting|points[:_]0", "y": "northing|points[:_]1", "z": "elevation|points[:_]2"}.items()
}
_NAME_THEM = "start the file with a line that names its columns, with x, y and z among them"


def read(data: bytes) -> list[Field]:
    lines = split_lines(as_utf8(data))
    check_last_number(lines)
    rows = [i for i, line in enumerate(lines) if line.strip(_BLANK) and not _COMMENT.match(line)]
    delimiter = _find_delimiter([lines[i] for i in rows[len(rows) // 2 :]])
    first = next(i for i in rows if _is_point(lines[i], delimiter))
    counts = [i for i in rows if _COUNT.fullmatch(lines[i].strip(_BLANK))]
    if counts and counts[0] < first:  # A PTS file has a count before each of its scans.
        rows = sorted(set(rows) - set(counts))
        check_count(sum(int(lines[i].strip(_BLANK)) for i in counts), sum(i >= first for i in rows))
    rows = [i for i in rows if i >= first]
    body = [lines[i] for i in rows]
    if delimiter != "," or '"' in body[len(body) // 2]:
        body = _with_decimal_points(body, delimiter)

    sample = [split_cells(line, delimiter) for line in body[:: len(body) // 1000 + 1]]
    width = len(sample[0])
    while not sample[0][width - 1] and width > min(map(len, sample)):  # Only some lines end with a separator.
        width -= 1
    columns = [[cells[i] for cells in sample if i < len(cells) and cells[i]] for i in range(width)]
    words = {i for i, cells in enumerate(columns) if cells and not any(map(_is_quantity, cells))}
    names = _find_names(lines[:first], delimiter, width, sum(map(bool, columns)))
    ignored = {i for i in words if (names[i] not in _AXES if names else i == 0 or i > 2)}
    table = parse_rows(body, width, lambda index: f"line {rows[index] + 1:,}", delimiter, ignored)

    kept = [i for i in range(width) if i not in ignored and (columns[i] or not np.isnan(table[:, i]).all())]
    if names:
        # A column without a name is a row index if it comes first, as pandas writes it.
        named = [i for i in range(width) if i not in ignored and (names[i] or (i > 0 and i in kept))]
        return [Field(names[i], table[:, i], "decimal") for i in named]
    start = int(bool(columns[0]) and 0 in ignored and all(map(_LABEL.fullmatch, columns[0])))
    if lost := [i for i in range(start, min(start + 3, width)) if i not in kept]:
        raise ScanError(f"column {lost[0] + 1} may be a position, but holds no plain numbers: {_NAME_THEM}")
    _check_unnamed(table[:, kept], [sample[0][i] for i in kept], delimiter)
    return [Field("xyz"[n] if n < 3 else str(n), table[:, i], "decimal") for n, i in enumerate(kept)]


def _is_number(cell: str) -> bool:
    return bool(cell) and parse_number(cell.replace(",", ".", 1)) is not None


def _is_quantity(cell: str) -> bool:
    return _is_number(cell) or bool(_QUANTITY.fullmatch(cell))


def _find_delimiter(lines: list[str]) -> str | None:
    for line in lines[:100]:
        for delimiter in _DELIMITERS:
            if sum(map(_is_number, split_cells(line, delimiter))) >= 3:
                return delimiter
    example = f", such as {lines[0][:80]!r}," if lines else ""
    raise ScanError(f"the file holds no points: its lines{example} do not have three plain numbers for x, y and z")


def _is_point(line: str, delimiter: str | None) -> bool:
    """Whether a line is meant as a point, so that a damaged first point is reported, and not skipped as a title."""
    cells = [cell for cell in split_cells(line, delimiter) if cell]
    numeric = sum(map(_is_quantity, cells))
    return numeric >= 3 or (len(cells) > 1 and 2 * numeric > len(cells))


def _with_decimal_points(lines: list[str], delimiter: str | None) -> list[str]:
    """Replaces decimal commas, unless they may as well group thousands."""
    text = "\n".join(lines)
    if "," not in text:
        return lines
    edge = '"' if delimiter == "," else r'\s;|"'
    comma = re.compile(rf"(?<![^{edge}])([-+\N{{MINUS SIGN}}]?\d+),(\d+(?:[eE][-+]?\d+)?)(?![^{edge}])")
    example = comma.search(text)
    if example is None:
        return lines
    grouped = all(re.fullmatch(r"\D?[1-9]\d{0,2},\d{3}", number[0]) for number in comma.finditer(text))
    point = re.search(r"(?<![\w.])\d+\.\d[\d,]*(?![\w.])", text)
    if point or (grouped and delimiter != ";"):
        marks = " and ".join(repr(number[0][:40]) for number in (example, point) if number)
        raise ScanError(
            f"the marks in {marks} may set off decimals or thousands: save the file with decimal points and no "
            "thousands separators"
        )
    return comma.sub(r"\1.\2", text).split("\n")


def _find_names(preamble: list[str], delimiter: str | None, width: int, filled: int) -> list[str] | None:
    """The columns' names, if a line above the points gives them."""
    lines = [line for line in preamble if line.strip(_BLANK) and not _COUNT.fullmatch(line.strip(_BLANK))]
    for line in reversed(lines):
        bare = re.sub(r"^ *[#/%]+ *(\w+: )?| *(\([^()]*\)|\[[^][]*\])", "", line.lower())
        for separator in (delimiter, *_DELIMITERS):
            names = [name.lstrip("#/ ") for name in split_cells(bare, separator)]
            for axis, pattern in _AXES.items():
                if axis not in names:
                    names = [axis if pattern.fullmatch(name) else name for name in names]
            if set(_AXES) <= set(names):
                if any(names[width:]) or len(names) < filled:
                    raise ScanError(f"the header {line[:80]!r} has {len(names)} names, but the points {width} values")
                return (names + [""] * width)[:width]
    for line in lines[-2:]:
        first, *others = split_cells(line, delimiter)
        if not _COMMENT.match(line) and filled - sum(map(bool, others)) in ((1,) if first else (0, 1)):
            raise ScanError(f"the header {line[:80]!r} does not say which columns are positions: name them x, y and z")
    return None


def _check_unnamed(table: np.ndarray, first_cells: list[str], delimiter: str | None) -> None:
    """Refuses numberings of the rows or the columns, which would pass for coordinates."""
    if table.shape[1] < 3:
        raise ScanError(f"the points have only {table.shape[1]} numbers each")
    if len(table) < 2:
        return
    fractions = (table[1:, 1:3] % 1 > 0).any()
    # pandas numbers an array's columns from 0, and leaves the cell above its row index empty.
    numbered = first_cells == [str(column) for column in range(len(first_cells))]
    indexed = not first_cells[0] and all(map(_COUNT.fullmatch, first_cells[1:]))
    if indexed or (numbered and (delimiter or (table % 1 > 0).any())):
        raise ScanError(f"the first line may be a point or number the columns: in its place, {_NAME_THEM}")
    counting = table.shape[1] > 3 and (np.diff(table[:, 0]) == 1).all() and table[0, 0] % 1 == 0
    if fractions and counting and (len(table) >= 5 or first_cells[0] in ("0", "1")):
        raise ScanError(f"the first column may be x or number the points: {_NAME_THEM}")
