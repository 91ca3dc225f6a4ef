"""Times tapconv beside its peers, and checks every result against float64.

The cases are in benchmarks/workloads.py, and docs/performance.md describes the suites. The exit status is 1 if tapconv
fails a case or gets one wrong.
"""

import argparse
import fnmatch
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import geometry, provenance
from benchmarks.internals import DEFAULT_PRECISIONS, PRECISIONS, choose_device, force
from benchmarks.peers import PEERS, default_peers
from benchmarks.reports import summary
from benchmarks.run import Run, Settings
from benchmarks.suites.cases import SUITES, Case, cases_of


def recorded_times(path: str) -> dict[str, Any]:
    try:
        times = json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error}") from error
    if not isinstance(times, dict) or "device" not in times:
        raise argparse.ArgumentTypeError(f'{path} must hold an object with a "device", and times by suite and case')
    return times


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "mps", "cpu"], help="default: cuda where there is one")
    add("--suites", nargs="+", choices=SUITES, default=SUITES[:1], help="default: submanifold")
    add("--cases", nargs="+", default=["*"], metavar="NAME", help="names or patterns, such as 'lidar-*' (default: all)")
    add(
        "--peers",
        nargs="+",
        choices=[*PEERS, "none"],
        help="default: the installed GPU libraries, fallback on mps, or pytorch",
    )
    add("--dtype", choices=PRECISIONS, help="default: fp32 on the CPU; fp16 on a GPU, or bf16 where a table says so")
    add("--passes", choices=["forward", "all"], help="default: all on a GPU, forward on the CPU")
    add("--voxels", type=Path, metavar="FOLDER", help="real scans from benchmarks.geometry.derive (default: generated)")
    add("--recorded", type=recorded_times, metavar="FILE", help="also compare with earlier fp16 GPU times of peers")
    add("--commit", help="the commit to name in the results (default: the clone's)")
    add("--kernel", default="", help="force the kernels whose names start with this, such as sm80 or avx2")
    add("--splits", type=int, default=0, help="force this many parts of each sum on a GPU")
    add("--output", type=Path, default=Path("build/benchmark"), help="folder for the results (default: %(default)s)")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser()
    options = parser.parse_args(arguments)
    try:
        device = choose_device(options.device)
    except ValueError as error:
        parser.error(str(error))
    dtype = options.dtype or DEFAULT_PRECISIONS[device.type]
    if options.recorded and (device.type, dtype) != ("cuda", "fp16"):
        parser.error(f"--recorded holds times in fp16 on a GPU, but this run is in {dtype} on {device}")

    known = {name: case for suite in options.suites for name, case in cases_of(suite, device.type).items()}
    for pattern in options.cases:
        if not fnmatch.filter(known, pattern):
            parser.error(f"no case matches {pattern!r}; there are {', '.join(known)}")
    cases = {name: known[name] for pattern in options.cases for name in fnmatch.filter(known, pattern)}
    try:  # Now, and not minutes into the run.
        for case in cases.values():
            if isinstance(case, Case):
                geometry.load(case.geometry, options.voxels)
    except ValueError as error:
        parser.error(str(error))

    settings = Settings(
        device,
        dtype=dtype,
        training=options.passes == "all" if options.passes else device.type != "cpu",
        peers=[peer for peer in options.peers or default_peers(device.type) if peer != "none"],
        kernel=options.kernel,
        splits=options.splits,
        voxels=options.voxels,
        recorded=options.recorded,
        commit=options.commit or provenance.current_commit(),
        output=options.output,
    )
    settings.output.mkdir(parents=True, exist_ok=True)
    run = Run(settings)
    with PRECISIONS[settings.dtype].switches(), force(kernel=options.kernel, splits=options.splits):
        run.measure(cases)
    print(f"\n{summary.markdown(run.results)}\nSaved in {settings.output}")
    return 0 if run.passed() else 1


if __name__ == "__main__":
    sys.exit(main())
