"""Measures the generated geometry beside the real scans, and saves that for docs/performance.md."""

import argparse
import json
from pathlib import Path

from benchmarks.geometry import SCANS, density, load


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.geometry", description=__doc__)
    parser.add_argument("voxels", type=Path, metavar="VOXELS", help="the folder that benchmarks.geometry.derive wrote")
    folder = parser.parse_args().voxels
    try:
        real = {name: load(name, folder) for name in SCANS}
    except ValueError as error:
        parser.error(str(error))
    found = {name: {"generated": density.measure(load(name)), "real": density.measure(real[name])} for name in SCANS}
    density.SAVED.write_text(json.dumps(found, indent=1) + "\n")
    for name, kinds in found.items():
        for kind, figures in kinds.items():
            print(f"{name}, {kind}: rows {figures['rows']}, taps {figures['taps']}")


if __name__ == "__main__":
    main()
