"""What a results file says of the machine, the software and the source that it was measured with."""

import datetime
import functools
import importlib.metadata
import os
import platform
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from benchmarks.internals import device_name

_distributions = functools.cache(importlib.metadata.packages_distributions)  # It reads every package's list of files.


def current_commit() -> str:
    """It ends in `-dirty` if tracked files have changed."""
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.check_output(command, cwd=Path(__file__).parent, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):  # A copy of the source need not be a clone.
        return "unknown"


def machine(device: torch.device) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    return {
        "date": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds"),
        "device": device_name(device),
        "device_type": device.type,
        "host": device_name(torch.device("cpu")),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda if on_gpu else None,
        "cudnn": torch.backends.cudnn.version() if on_gpu else None,
    }


def versions(packages: Iterable[str]) -> dict[str, str]:
    """By distribution, whose name may tell the build, as `spconv-cu126` does."""
    distributions = _distributions()
    return {name: importlib.metadata.version(name) for package in packages for name in distributions.get(package, ())}
