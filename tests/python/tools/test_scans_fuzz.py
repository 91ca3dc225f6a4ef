"""Damaged files give points or a `ScanError`, and nothing else.

TAPCONV_FUZZ_SECONDS asks for a long run, and TAPCONV_FUZZ_SEED for other cases.
"""

import contextlib
import itertools
import os
import random
import re
import struct
import time

import numpy as np
import pytest

import scan_files as files
from memory_cap import memory_cap, process_bytes
from tapconv import read_points
from tapconv.scans import ScanError

SHORT_RUN = 2000
ADDRESS_SPACE = 4 * 10**9
NUMBERS = [0, 1, 2, 3, 7, 255, 65535, 2**24, 2**31 - 1, 2**31, 2**32 - 1, 2**63 - 1, 2**64 - 1]
WORDS = [
    *(str(number).encode() for number in [*NUMBERS, -1, 10**30, "9" * 5000, 0.5, "1e999", "1,5", "²"]),
    *b'x X z _ rgb rgba list uchar int double float vertex face element property ascii binary F U nan " ; , #'.split(),
    *b"binary_compressed binary_big_endian end_header DATA COUNT POINTS WIDTH FIELDS True () O V0 S3 [ (".split(),
    *(b"", b"\0", b"\t", b"\r", b"\n", b"\xff\xfe"),
]


def samples():
    cloud = np.random.default_rng(0).integers(0, 2000, (40, 4)) / 8
    fields = dict(zip("xyz", cloud.T, strict=False)) | {"rgb": np.arange(40, dtype=np.uint32), "pair": cloud[:, :2]}
    found = [
        ("a.npy", files.npy(cloud)),
        ("a.npy", files.npy(np.zeros(3, [("x", "f4"), ("y", "f8"), ("z", "i2"), ("n", "f4", (3,))]))),
        ("a.npz", files.npz(points=cloud[:3], label=np.arange(3))),
        ("a.npz", files.npz(np.savez_compressed, **fields)),
        ("a.bin", cloud.astype(np.float32).tobytes()),
        ("a.pts", b"12\n" + files.text(cloud[:12])),
        ("a.csv", b'Title\n"x","y","z","i"\n' + files.text(cloud[:6], ",")),
        ("a.txt", b"//X;Y;Z;I\n" + files.text(cloud[:6], ";").replace(b".", b",")),
    ]
    for encoding in ("ascii", "binary_little_endian", "binary_big_endian"):
        found.append(("a.ply", files.ply(encoding, faces=[(0, 1, 2), (0, 1, 2, 3)])))
        found.append(("a.ply", files.ply_with_lists(encoding, (3, 2, 4, 0))))
    for encoding in ("ascii", "binary", "binary_compressed"):
        with contextlib.suppress(pytest.skip.Exception):
            found.append(("a.pcd", files.pcd_of(encoding, fields)))
    for point_format, compress in itertools.product((3, 7), (False, True)):
        with contextlib.suppress(pytest.skip.Exception):
            found.append(("a.las", files.las(cloud[:, :3], point_format, compress)))
    return found


def damage(data, choices):
    """One change, most often near the start, where the header is."""
    at = choices.randrange(min(len(data), choices.choice([128, 600, len(data)]))) if data else 0
    match choices.randrange(8):
        case 0:
            return data[:at] + choices.randbytes(1) + data[at + 1 :]
        case 1:
            number = struct.pack("<Q", choices.choice(NUMBERS))[: choices.choice([1, 2, 4, 8])]
            return data[:at] + number + data[at + len(number) :]
        case 2:
            return data[:at] + data[at + choices.choice([1, 4, len(data)]) :]
        case 3:
            return data[:at] + choices.choice(WORDS) + data[at:]
        case 4:
            lines = data.split(b"\n")
            source, target = (choices.randrange(min(len(lines), 16)) for _ in range(2))
            lines[target : target + choices.randrange(2)] = lines[source : source + choices.randrange(2)]
            return b"\n".join(lines)
        case _:
            word = re.compile(choices.choice([rb"\w+", rb"\d+"])).search(data, at)
            return data[: word.start()] + choices.choice(WORDS) + data[word.end() :] if word else data


@pytest.mark.filterwarnings("ignore")
def test_damaged_files_raise_only_scan_errors(tmp_path, caplog):
    caplog.set_level("CRITICAL")
    seconds, seed = float(os.environ.get("TAPCONV_FUZZ_SECONDS", 0)), os.environ.get("TAPCONV_FUZZ_SEED", "0")
    originals, end = samples(), time.monotonic() + seconds
    cases = refused = 0
    # A CUDA context may have reserved more than the cap already. Then the readers get a gigabyte beyond it.
    with memory_cap("cpu", max(ADDRESS_SPACE - process_bytes()[0], 10**9)):
        while time.monotonic() < end if seconds else cases < SHORT_RUN:
            choices = random.Random(f"{seed}/{cases}")
            name, data = choices.choice(originals)
            for _ in range(choices.choice([1, 1, 2, 4])):
                data = damage(data, choices)
            (path := tmp_path / name).write_bytes(data)
            try:
                points = read_points(path, origin=choices.choice([None, "corner"]))
                assert len(points) > 0 and points.shape[1] >= 3
            except ScanError:
                refused += 1
            except Exception as error:
                raise AssertionError(f"case {cases} of seed {seed}, kept as {path}") from error
            cases += 1
    print(f"{cases:,} cases, {refused:,} refused")
    assert 0 < refused < cases
