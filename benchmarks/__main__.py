"""Times tapconv beside its peers, and checks every result against float64.

The submanifold and strided suites are tables of FOLDER/workloads.py, except that the CPU's submanifold cases are that
file's lidar, room and object256 geometry at 16 to 128 channels. The depthwise suite compares each pass with a full
convolution, and the networks suite runs three published networks. The dense and tiled suites are tables too, and their
peer is PyTorch. The scaling suite runs one layer on ever more sites. The exit status is 1 if tapconv fails a
case or gets one wrong.
"""

import argparse
import fnmatch
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.internals import DEFAULT_PRECISIONS, PRECISIONS, choose_device, force
from benchmarks.peers import DEFAULT_PEERS, PEERS
from benchmarks.reports import summary
from benchmarks.run import Run, Settings
from benchmarks.suites.cases import SUITES, Workloads


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER", help="holds workloads.py, its data, and optionally baselines/h100.json")
    add("--device", choices=["cuda", "cpu"], help="default: cuda where there is one")
    add("--suites", nargs="+", choices=SUITES, default=SUITES[:1], help="default: submanifold")
    add("--cases", nargs="+", default=["*"], metavar="NAME", help="names or patterns, such as 'lidar-*' (default: all)")
    add("--peers", nargs="+", choices=[*PEERS, "none"], help="default: the GPU libraries, or pytorch on the CPU")
    add("--dtype", choices=PRECISIONS, help="default: fp32 on the CPU; fp16 on a GPU, or bf16 where a table says so")
    add("--passes", choices=["forward", "all"], help="default: all on a GPU, forward on the CPU")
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
    if not (options.folder / "workloads.py").is_file():
        parser.error(f"{options.folder} holds no workloads.py")

    workloads = Workloads(options.folder)
    known = {name: case for suite in options.suites for name, case in workloads.cases(suite, device).items()}
    for pattern in options.cases:
        if not fnmatch.filter(known, pattern):
            parser.error(f"no case matches {pattern!r}; there are {', '.join(known)}")
    cases = {name: known[name] for pattern in options.cases for name in fnmatch.filter(known, pattern)}

    settings = Settings(
        device,
        dtype=options.dtype or DEFAULT_PRECISIONS[device.type],
        training=options.passes == "all" if options.passes else device.type == "cuda",
        peers=[peer for peer in options.peers or DEFAULT_PEERS[device.type] if peer != "none"],
        kernel=options.kernel,
        output=options.output,
    )
    settings.output.mkdir(parents=True, exist_ok=True)
    run = Run(workloads, settings)
    with PRECISIONS[settings.dtype].switches(), force(kernel=options.kernel, splits=options.splits):
        run.measure(cases)
    print(f"\n{summary.markdown(run.results)}\nSaved in {settings.output}")
    return 0 if run.passed() else 1


if __name__ == "__main__":
    sys.exit(main())
