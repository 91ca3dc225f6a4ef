"""The `tapconv` command."""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from tapconv import compat
from tapconv._testing.measure import PRECISIONS
from tapconv.cli import execute, info, run


def main(arguments: Sequence[str] | None = None) -> int:
    options = _make_parser().parse_args(arguments)
    try:
        if options.command == "info":
            info.show()
        elif options.command == "exec":
            execute.execute(options.program, options.module, options.only)
        else:
            run.run(options.scan, options.voxel_size, options.device, options.dtype, options.columns)
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (ValueError, ImportError, RuntimeError, MemoryError) as error:
        return _fail(str(error) or type(error).__name__)
    except KeyboardInterrupt:
        return 130
    return 0


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tapconv", description="Sparse convolution for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the back ends, instruction sets and GPU architectures")

    summary = "voxelise a scan, run a small U-Net forward and backward, and check three layers against float64"
    add = commands.add_parser("run", help=summary, description=summary).add_argument
    add(
        "scan", nargs="?", type=Path, help="a .bin, NumPy, PLY, PCD, LAS, LAZ or text file (default: a generated sweep)"
    )
    add("--voxel-size", type=_length, metavar="SIZE", help="in the scan's unit (default: suited to its density)")
    add("--device", help="cpu, cuda or cuda:N (default: the best one)")
    add("--dtype", choices=PRECISIONS, help="default: fp16 on a GPU, fp32 on the CPU")
    add("--columns", type=int, metavar="N", help="values per point of a .bin file (default: as its contents show)")

    summary = "run a Python program and its workers with tapconv in place of the libraries that they import"
    usage = "%(prog)s [--only NAME]... (SCRIPT | -m MODULE) [ARGUMENT]..."
    add = commands.add_parser("exec", help=summary, description=summary, usage=usage).add_argument
    add("--only", action="append", default=[], choices=compat.NAMES, help="replace only this one; may be repeated")
    add("-m", dest="module", action="store_true", help="run a module, as python -m does")
    add("program", nargs=argparse.REMAINDER, help="the script or module, and its arguments")
    return parser


def _length(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a positive number such as 0.05, not {text!r}")


def _fail(message: str) -> int:
    print(f"tapconv: {message.splitlines()[0]}", file=sys.stderr)
    return 1
