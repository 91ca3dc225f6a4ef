"""scikit-build-core as the build back end, with nvcc from NVIDIA's Python packages where the machine has none."""

import importlib.metadata
import os
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

import nvidia_compiler


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_wheel(config_settings) + nvidia_compiler.requirements(config_settings)


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_editable(config_settings) + nvidia_compiler.requirements(config_settings)


def build_wheel(wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None) -> str:  # type: ignore[no-redef]
    _offer_nvcc(config_settings)
    return build.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_editable(wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None) -> str:  # type: ignore[no-redef]
    _offer_nvcc(config_settings)
    return build.build_editable(wheel_directory, config_settings, metadata_directory)


def _offer_nvcc(config_settings: Any) -> None:
    """Without build isolation the package may be missing, and CMake then says that it has no nvcc."""
    if nvidia_compiler.requirements(config_settings):
        for package in importlib.metadata.distributions(name="nvidia-cuda-nvcc"):
            os.environ.setdefault("CUDACXX", str(package.locate_file("nvidia/cu13/bin/nvcc")))
