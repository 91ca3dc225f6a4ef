"""Decides whether a build takes nvcc from NVIDIA's Python packages. As a script, it prints the requirement, if any."""

import ctypes
import os
import platform
import re
import shlex
import shutil
import sys
from collections.abc import Mapping

Settings = Mapping[str, str | list[str]]

_LEAST_DRIVER = 13_000  # NVIDIA's packages of CUDA 12 have no nvcc.


def _toolkit() -> str:
    """Every driver for CUDA 13 runs what 13.0 compiles, its PTX included. But before 13.2, `rsqrt` clashes with that of
    glibc 2.42."""
    glibc = tuple(map(int, re.findall(r"\d+", platform.libc_ver()[1])))
    return f"cuda-toolkit[nvcc,cccl]=={'13.2' if glibc >= (2, 42) else '13.0'}.*"


def requirements(settings: Settings | None = None) -> list[str]:
    """`settings` are pip's `--config-settings`."""
    definitions = _cmake_definitions(settings or {})
    wanted = definitions.get("TAPCONV_CUDA", "AUTO").upper()
    if sys.platform != "linux" or wanted in ("OFF", "0", "FALSE", "NO", "N") or _has_nvcc(definitions):
        return []
    driver = driver_version()
    if driver is None:  # Then the build is for another machine, if it is for a GPU at all.
        return [] if wanted == "AUTO" else [_toolkit()]
    if driver >= _LEAST_DRIVER:
        return [_toolkit()]
    fault = (
        f"There is no nvcc on the PATH, and this driver runs only up to CUDA {driver // 1000}.{driver % 1000 // 10}, "
        "for which NVIDIA's Python packages have none. Install a CUDA 12 toolkit, or a driver from 580 on."
    )
    if wanted != "AUTO":
        raise SystemExit(fault)
    print(f"{fault} tapconv is built for the CPU alone.", file=sys.stderr)
    return []


def driver_version() -> int | None:
    """The newest CUDA that the driver runs, such as 13020 for 13.2. Asking does not start CUDA."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    return version.value if driver.cuDriverGetVersion(ctypes.byref(version)) == 0 else None


def _has_nvcc(definitions: Mapping[str, str]) -> bool:
    """In any of the places where CMake looks."""
    if definitions.get("CMAKE_CUDA_COMPILER") or os.environ.get("CUDACXX") or shutil.which("nvcc"):
        return True
    return "CUDA_PATH" in os.environ and bool(shutil.which(os.path.join(os.environ["CUDA_PATH"], "bin", "nvcc")))


def _cmake_definitions(settings: Settings) -> dict[str, str]:
    """From each way of giving one to scikit-build-core. The later ones here win."""
    given = {
        key.removeprefix("skbuild."): value if isinstance(value, str) else ";".join(value)
        for key, value in settings.items()
    }
    defines = [f"{key.removeprefix('cmake.define.')}={given[key]}" for key in given if key.startswith("cmake.define.")]
    defines += os.environ.get("SKBUILD_CMAKE_DEFINE", "").split(";")
    arguments = [f"-D{define}" for define in defines]
    arguments += os.environ.get("SKBUILD_CMAKE_ARGS", given.get("cmake.args", "")).split(";")
    arguments += shlex.split(os.environ.get("CMAKE_ARGS", ""))
    matches = (re.fullmatch(r"(?:-D)?\s*(\w+)(?::\w+)?=(.*)", argument.strip()) for argument in arguments)
    return {match[1]: match[2] for match in matches if match}


if __name__ == "__main__":
    print(*requirements())
