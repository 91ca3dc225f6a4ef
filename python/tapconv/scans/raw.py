"""Headerless `.bin` files, whose layout only their values can reveal.

Each column of a scan has a distribution of its own, so the stream of values is periodic, and its period is the number
of columns. A G-test of each value's size against its place in the period measures how well a width explains the file.
"""

import math

import numpy as np

from tapconv.scans.records import Field, ScanError, plausible, unnamed_fields

KITTI_COLUMNS = 4  # x y z reflectance
NUSCENES_COLUMNS = 5  # x y z intensity ring

_WIDTHS = range(2, 33)
_WIDEST_MULTIPLE = 400
_SAMPLE = 8192
_BINS = 8
_LEAST_EVIDENCE = 0.2  # for each value; a divisor of a very wide point has less
_ENOUGH_POINTS = 32  # to overrule the width that the file's name suggests
# Shares of a period's evidence. A divisor with nearly all of it is the period, and one with much of it is a rival, as
# is an unrelated width with a little evidence of its own.
_NEARLY_ALL, _MUCH, _A_LITTLE = 0.95, 0.6, 0.1
_ADVICE = "give their number of columns (columns=N, or --columns N)"


def read(data: bytes, columns: int | None, nuscenes: bool) -> list[Field]:
    if len(data) % 4:
        raise ScanError(f"truncated: {len(data):,} bytes are not a whole number of float32 or float64 values")
    values = _values(data, columns)
    width = columns or _find_width(values, NUSCENES_COLUMNS if nuscenes else KITTI_COLUMNS)
    if len(values) % width:
        misfit = f"{len(data):,} bytes are not whole points of {width} {values.dtype} values"
        raise ScanError(f"truncated: {misfit}" if columns else f"{misfit}: unless the file is truncated, {_ADVICE}")
    table = values.reshape(-1, width)
    if not plausible(table[:, :3]):
        raise _not_floats()
    if columns:
        period, clear = _period(_evidence(values))
        if clear and period >= 3 and len(values) >= _ENOUGH_POINTS * period and period % columns and columns % period:
            raise ScanError(f"the values repeat in kind every {period} columns, so a point cannot have {columns}")
    elif width == 3 or _alternates(table):  # Three columns look the same as the pairs of positions in a scene flow.
        raise ScanError(f"the points may have {width} values each, or a multiple of that: {_ADVICE}")
    return unnamed_fields(table)


def _not_floats() -> ScanError:
    return ScanError(
        "the values do not look like x, y, z and intensity or other attributes, in little-endian float32 or float64; "
        "convert the file to .npy"
    )


def _values(data: bytes, columns: int | None) -> np.ndarray:
    """The file as float32 or as float64."""
    singles = np.frombuffer(data, "<f4")
    # The low half of a float32 is noise, which as a float16 is beyond 8,192 one time in eight.
    halves = np.unique(np.frombuffer(data, "<u2")[: 2 * _SAMPLE : 2])
    if len(halves) >= 400 and np.mean((halves & 0x7FFF) >= 0x7000) < 0.02:
        raise _not_floats()
    if len(data) % 8:
        return singles

    # The low half of a float64 is noise too, which as a float32 is often astronomical. A float64 that was once
    # a float32 has zeros there.
    doubles = np.frombuffer(data, "<f8")
    if not (singles[::2].view("<u4") & 0x1FFFFFFF).any() and (singles[1::2].view("<u4") & 0x1FFFFFFF).any():
        if columns and len(doubles) % columns:
            return singles
        rounded = np.isin(singles[::2], (-2, 0, 2)).all()
        if rounded and columns and columns % 2 == 0 and _period(_evidence(doubles))[0] % columns:
            raise ScanError("the values may be round float64 or, with every x and z 0 or 2, float32: convert to .npy")
        return doubles
    low = np.abs(singles[: 2 * _SAMPLE : 2])
    if not (low > 1e12).any():
        return singles
    width = columns or max(_period(_evidence(singles))[0], 3)
    return singles if plausible(singles[: len(singles) // width * width].reshape(-1, width)[:, :3]) else doubles


def _evidence(values: np.ndarray, widths: range = _WIDTHS) -> dict[int, float]:
    """For each width, the G statistic less what chance would give."""
    places = np.random.default_rng(0).choice(len(values), min(len(values), _SAMPLE), replace=False, shuffle=False)
    sample = values[places]
    edges = np.sort(sample)[np.arange(1, _BINS) * len(sample) // _BINS]
    bins = np.searchsorted(edges, sample) + np.searchsorted(edges, sample, side="right")  # Ties get their own bin.
    _, bins, totals = np.unique(bins, return_inverse=True, return_counts=True)
    evidence = {1: 0.0}
    for width in (width for width in widths if 2 * width <= len(values)):
        counts = np.bincount(places % width * len(totals) + bins, minlength=width * len(totals)).reshape(width, -1)
        expected = counts.sum(axis=1, keepdims=True) * totals / len(sample)
        statistic = 2 * np.nansum(counts * np.log(counts / expected))
        evidence[width] = float(statistic) - 1.5 * (width - 1) * (len(totals) - 1) - 20
    return evidence


def _period(evidence: dict[int, float]) -> tuple[int, bool]:
    """The width that explains the values best, which is 1 if none does, and whether it has no rival."""
    best = max(evidence, key=evidence.__getitem__)
    period = next(w for w in evidence if best % w == 0 and evidence[w] >= _NEARLY_ALL * evidence[best])
    others = [w for w in evidence if w >= 3 and w % period]
    rivalled = any(evidence[w] > _MUCH * evidence[period] for w in others) or any(
        evidence[w] - evidence[math.gcd(w, period)] > _A_LITTLE * evidence[period] for w in others
    )
    return period, period > 1 and not rivalled


def _find_width(values: np.ndarray, usual: int) -> int:
    evidence = _evidence(values)
    period, clear = _period(evidence)
    # Lasers that fire in turn make the period a multiple of the width.
    for width in (KITTI_COLUMNS, NUSCENES_COLUMNS):
        strong = period % width == 0 and evidence[width] > _MUCH * evidence[period]
        interleaved = width == usual and period > width and _holds_positions(values, period, width)
        enough = width == usual or len(values) >= _ENOUGH_POINTS * width
        if strong and enough and (interleaved or _is_typical(values, width)):
            return width
    if period == usual or (clear and period >= 3 and len(values) >= _ENOUGH_POINTS * period):
        if _holds_up(values, period, usual, evidence):
            return period
    elif period % usual and (_is_typical(values, usual) or (period == 1 and _is_unrivalled(values, usual))):
        return usual
    misfit = f" (if they have {usual}, it is truncated)" if len(values) % usual else ""
    raise ScanError(f"the file does not show how many values its points have{misfit}: {_ADVICE}")


def _alternates(table: np.ndarray) -> bool:
    """Whether every second, third or fifth row differs in kind from the others, as the parts of a wider point do."""
    rows = np.nan_to_num(table.astype(np.float64))
    steps = np.linalg.norm(np.diff(rows[:, :3], axis=0), axis=1)
    traits = [*rows.T, np.linalg.norm(rows[:, :3], axis=1), steps]
    for parts in (2, 3, 5):
        pairs = ((trait[::parts], trait[part::parts]) for trait in traits for part in range(1, parts))
        if len(rows) > 8 * parts and any(_differ(*pair) for pair in pairs) and not _fire_in_turn(rows, parts):
            return True
    return False


def _differ(first: np.ndarray, second: np.ndarray) -> bool:
    """A Kolmogorov-Smirnov test, which chance passes once in 50,000 times, and which ignores slight differences."""
    samples = [np.sort(values[:: len(values) // _SAMPLE + 1]) for values in (first, second)]
    below = [np.searchsorted(sample, np.concatenate(samples), side="right") / len(sample) for sample in samples]
    return bool(np.abs(below[0] - below[1]).max() > max(0.2, 2.4 * math.sqrt(2 / len(samples[1]))))


def _fire_in_turn(rows: np.ndarray, parts: int) -> bool:
    """Whether each row lies above or below the last as the origin sees them, or nuScenes' ring numbers count up."""
    if rows.shape[1] == NUSCENES_COLUMNS and np.mean(np.diff(rows[:, -1]) == 1) > 0.7:
        return True
    x, y, z = rows[:, :3].T
    across, up = (np.abs(np.diff(angles)) for angles in (np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))))
    return all(np.median(up[part::parts]) > 4 * np.median(across[part::parts]) + 1e-3 for part in range(parts))


def _holds_up(values: np.ndarray, period: int, usual: int, evidence: dict[int, float]) -> bool:
    """Whether a period is neither a part of a very wide point, nor several points of a sweep or a lattice."""
    if evidence[period] < _LEAST_EVIDENCE * min(len(values), _SAMPLE):
        return False
    if max(_evidence(values, range(period, _WIDEST_MULTIPLE, period)).values()) > 2 * evidence[period]:
        return False
    divisors = [w for w in range(3, period) if period % w == 0 and evidence[w] > _A_LITTLE * evidence[period]]
    if any(_holds_positions(values, period, width) for width in divisors):
        return False
    return period == usual or all(len(np.unique(values[axis::period])) > _BINS for axis in range(3))


def _holds_positions(values: np.ndarray, period: int, start: int) -> bool:
    """Whether three columns resemble the first three: in scale, in being whole numbers, and in staying within 1."""
    table = np.nan_to_num(values[: min(len(values) // period, _SAMPLE) * period].reshape(-1, period))
    blocks = table[:, :3], table[:, start : start + 3]
    first, second = (np.abs(block).max() for block in blocks)
    whole = [(block % 1 == 0).all() for block in blocks]
    return bool(first / 20 < second < first * 20 and whole[0] == whole[1] and (first > 1.001) == (second > 1.001))


def _is_typical(values: np.ndarray, width: int) -> bool:
    """Whether the points end with KITTI's hundredths up to 1, or with nuScenes' ring numbers."""
    if len(values) % width:
        return False
    sample = values.reshape(-1, width)[:: len(values) // _SAMPLE + 1]
    last, positions = sample[:, -1], sample[:, :3]
    known = np.arange(101) / 100 if width == KITTI_COLUMNS else np.arange(256)
    whole = (positions % 1 == 0).all(axis=1) & positions.any(axis=1)  # Such rows are colours or labels.
    listed = np.isin(np.column_stack([positions, last]).astype(np.float32), known.astype(np.float32))
    return bool(listed[:, -1].all() and listed[:, :3].mean() < 0.5 and whole.mean() < 0.2)


def _is_unrivalled(values: np.ndarray, width: int) -> bool:
    """Whether a file too small or too even to have a period suits its name, and no other common width as well."""
    if values.dtype != np.float32 or len(values) % width or len(values) % 3 == 0 or len(values) % 7 == 0:
        return False
    if len(values) <= 4 * width:
        return bool((values[3::width] >= 0).all())
    return bool(((values >= 0) & (values <= 1)).all())
