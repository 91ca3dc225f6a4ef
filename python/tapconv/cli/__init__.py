"""The `tapconv` command."""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from tapconv import compat
from tapconv._testing.measure import PRECISIONS
from tapconv.cli import execute, info, run, run_network


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _make_parser()
    options = parser.parse_args(arguments)
    try:
        if options.command == "info":
            info.show()
        elif options.command == "exec":
            execute.execute(options.program, options.module, options.only)
        elif options.command == "convert":
            _convert(parser, options)
        else:
            _run(parser, options)
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (ValueError, ImportError, RuntimeError, MemoryError, OverflowError) as error:
        return _fail(str(error) or type(error).__name__)
    except KeyboardInterrupt:
        return 130
    return 0


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    network, scan = options.network, options.scan
    if scan is None and not (network and run_network.is_network(network)):
        run.run(network, options.voxel_size, options.device, options.dtype, options.columns)
    elif options.dtype:
        parser.error("--dtype does not apply to a network file, which has its own")
    else:
        run_network.run(network, scan, options.voxel_size, options.device, options.columns)


def _convert(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    from tapconv._network.convert import Voxels, convert  # The passes import much that other commands do not need.

    if (options.voxel_size is None) != (options.bounds is None):
        parser.error("--voxel-size and --bounds go together")
    voxels = options.bounds and Voxels(options.voxel_size, options.bounds)
    dtype = PRECISIONS[options.dtype].dtype
    convert(options.model, options.network, dtype, options.max_sites, voxels, options.leaky_slope)


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tapconv", description="Sparse convolution for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the back ends, instruction sets and GPU architectures")

    summary = "voxelise a scan, run a small U-Net forward and backward, and check three layers against float64"
    summary += "; or run a network file on the scan, and time its nodes"
    add = commands.add_parser("run", help=summary, description=summary).add_argument
    add("network", nargs="?", type=Path, help="a .tap file from tapconv.export or tapconv convert")
    add(
        "scan", nargs="?", type=Path, help="a .bin, NumPy, PLY, PCD, LAS, LAZ or text file (default: a generated sweep)"
    )
    add("--voxel-size", type=_length, metavar="SIZE", help="in the scan's unit (default: suited to its density)")
    add("--device", help="cpu, mps, cuda or cuda:N (default: cuda where there is one, else cpu)")
    add("--dtype", choices=PRECISIONS, help="default: fp16 on a GPU, fp32 on the CPU")
    add("--columns", type=int, metavar="N", help="values per point of a .bin file (default: as its contents show)")

    summary = "make a network file from a sparse backbone in the ONNX dialect of NVIDIA's libspconv"
    add = commands.add_parser("convert", help=summary, description=summary).add_argument
    add("model", type=Path, help="the .onnx file")
    add("network", type=Path, help="the .tap file to write")
    add("--dtype", choices=("fp16", "bf16", "fp32"), default="fp16", help="default: fp16")
    add("--max-sites", type=int, metavar="N", help="the input's capacity (default: the first layer's output_bound)")
    add("--voxel-size", type=_length, nargs=3, metavar=("X", "Y", "Z"), help="with --bounds: take points, not voxels")
    add("--bounds", type=float, nargs=6, metavar=("X0", "Y0", "Z0", "X1", "Y1", "Z1"), help="the voxels' two corners")
    add("--leaky-slope", type=float, metavar="SLOPE", help="that of LeakyReLU layers, which the dialect does not store")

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
