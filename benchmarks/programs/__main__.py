"""Times five unedited programs on a GPU: on spconv or FlexGEMM, on tapconv's adapters, and after tapconv.compile."""

import argparse
import itertools
import json
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import provenance
from benchmarks.programs import LIBRARIES, SAVED, TITLES
from benchmarks.programs.measure import measure
from benchmarks.programs.models import require


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.programs", description=__doc__)
    add = parser.add_argument
    add("clones", type=Path, metavar="CLONES", help="a folder with clones of OpenPCDet, Pointcept and TRELLIS.2")
    add("--voxels", type=Path, metavar="FOLDER", help="real scans, as benchmarks.geometry.derive writes them")
    add("--cases", nargs="+", choices=TITLES, default=list(TITLES), help="default: all")
    add("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES, help="default: all")
    add("--save", action="store_true", help="keep a whole run for benchmarks.publish")
    options = parser.parse_args(arguments)
    if options.save and (set(options.cases), set(options.libraries)) != (set(TITLES), set(LIBRARIES)):
        parser.error("--save needs all cases and all libraries")
    require(parser, options.clones, (name.split("-")[0] for name in options.cases))

    cases: dict[str, dict[str, Any]] = {name: {} for name in options.cases}
    for name, library in itertools.product(options.cases, options.libraries):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            figures = process.submit(measure, name, library, options.clones, options.voxels).result()
        cases[name][library] = figures
        print(name, library, *(f"{key}={value:.2f}" for key, value in figures.items()), flush=True)
    if options.save:
        setup = provenance.machine(torch.device("cuda")) | {
            "commit": provenance.current_commit(),
            "geometry": "real scans" if options.voxels else "generated geometry",
            "versions": provenance.versions(["spconv", "flex_gemm", "triton"]),
        }
        SAVED.write_text(json.dumps({"setup": setup, "cases": cases}, indent=1) + "\n")


if __name__ == "__main__":
    main()
