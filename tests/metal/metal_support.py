"""What the Metal tests share."""

import functools

import pytest
import torch

from problems import PRECISIONS, problem
from tapconv._backends.metal import guard, launch

EMULATED = not torch.backends.mps.is_available()
DEVICE = "cpu" if EMULATED else "mps"
METAL_PRECISIONS = ["fp16", "bf16", "fp32"]

every_precision = pytest.mark.parametrize("precision", METAL_PRECISIONS)
only_emulated = pytest.mark.skipif(not EMULATED, reason="needs the emulation")


def check_case(case, precision, algorithm="auto"):
    """The output and all gradients: exactly on integers, and within bounds on normals. MPS could not hold float64."""
    check_exactly(case, precision, algorithm)
    instance = problem(case, "cpu", PRECISIONS[precision])
    instance.check(instance.solve(precision, algorithm, DEVICE), precision)


def check_exactly(case, precision="fp32", algorithm="auto"):
    instance = problem(case, "cpu", None)
    instance.check(instance.solve(precision, algorithm, DEVICE), precision)


def forget_kernels(monkeypatch):
    monkeypatch.setattr(guard, "_faults", {})
    monkeypatch.setattr(guard, "_warned", set())
    for name in "_library", "_function":
        monkeypatch.setattr(launch, name, functools.cache(getattr(launch, name).__wrapped__))


def edit_kernels(monkeypatch, folder, file, old, new):
    """Has the back end read a copy of its sources, in which the one `old` of a file has become `new`."""
    for path in launch.KERNELS.iterdir():
        text = path.read_text()
        assert path.name != file or text.count(old) == 1, old
        (folder / path.name).write_text(text.replace(old, new) if path.name == file else text)
    monkeypatch.setattr(launch, "KERNELS", folder)
