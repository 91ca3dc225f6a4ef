"""What the Metal tests share."""

import functools

import pytest
import torch

from problems import PRECISIONS, problem
from tapconv._backends.metal import guard, launch

DEVICE = "mps" if torch.backends.mps.is_available() else "cpu"
METAL_PRECISIONS = ["fp16", "bf16", "fp32"]

every_precision = pytest.mark.parametrize("precision", METAL_PRECISIONS)
only_emulated = pytest.mark.skipif(DEVICE != "cpu", reason="needs the emulation")


def check_case(case, precision, algorithm="auto"):
    """The output and all gradients against float64, which MPS lacks: exactly on integers, and within bounds."""
    for dtype in None, PRECISIONS[precision]:
        instance = problem(case, "cpu", dtype)
        instance.check(instance.solve(precision, algorithm, DEVICE), precision)


def forget_kernels(monkeypatch):
    monkeypatch.setattr(guard, "_faults", {})
    monkeypatch.setattr(guard, "_warned", set())
    for name in "_library", "_function":
        monkeypatch.setattr(launch, name, functools.cache(getattr(launch, name).__wrapped__))


def edit_kernels(monkeypatch, old, new):
    """Changes the one place where `old` occurs in the shipped sources."""
    assert sum(path.read_text().count(old) for path in launch.KERNELS.iterdir()) == 1, old
    source_of = launch.source_of
    monkeypatch.setattr(launch, "source_of", lambda *arguments: source_of(*arguments).replace(old, new))
