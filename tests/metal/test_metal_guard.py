"""Kernels that are wrong, or that Metal refuses, give way to the fallback."""

import concurrent.futures
import re
import warnings

import pytest
import torch

import tapconv
from emulation.compiler import kernels_in
from metal_support import DEVICE, EMULATED, check_exactly, edit_kernels, only_emulated
from problems import Case
from tapconv._backends import choice
from tapconv._backends.metal import guard, launch
from tapconv.cli import info

pytestmark = [pytest.mark.usefixtures("first_use"), pytest.mark.under("address")]
CASE = Case(80, 5, 7, (3, 2), stride=2, distinct=60)
CONV, GRADS = "convolution in float32", "convolution's gradients in float32"

# For each kernel: a change that makes it wrong, and what must then fall back.
WRONG = {
    "hash_sites": (
        "maps.metal",
        "min_explicit(buckets + bucket, int(row)",
        "min_explicit(buckets + bucket, 0",
        ["maps"],
    ),
    "find_neighbors": ("maps.metal", "stencil.taps + tap] = source;", "stencil.taps + tap % 32] = source;", ["maps"]),
    "mask_slabs": ("maps.metal", "slot < first_slot + kSlab", "slot < first_slot + 1", ["maps"]),
    "list_reached_cells": ("sites.metal", "count++] = cell;", "count++] = cell & 0xffffffff;", ["site creation"]),
    "decode_cells": ("sites.metal", "values[0] = int(cell);", "values[0] = 0;", ["site creation"]),
    "features": ("features.metal", "m >= extent.m ||", "m >= extent.m / 8 * 8 ||", [CONV, GRADS]),
    "wgrad": ("wgrad.metal", "min(kBlockK, product.rows - first_slot)", "min(31, product.rows - first_slot)", [GRADS]),
    "sum_parts": ("sums.metal", "int(at % shape.channels), bias", "0, bias", [CONV]),
    "sum_rows": ("sums.metal", "parts[at] = sum;", "if (at > 0) parts[at] = sum;", [GRADS]),
    "sum_repeats": ("sums.metal", "= sum + block;", "= sum - block;", [GRADS]),
}


def fallen_back(precision="fp32"):
    """Runs a right layer twice, and returns the subject and the reason of each warning."""
    tapconv.set_conv_backend("auto")
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(2):
            check_exactly(CASE, precision)
    pattern = f"tapconv falls back to its pytorch back end for (.+) on {DEVICE}[:0]*: (.+)"
    return [match.groups() for warning in seen if (match := re.match(pattern, str(warning.message), re.DOTALL))]


def shipped_kernels():
    return {name for path in launch.KERNELS.iterdir() for name in kernels_in(path.read_text())}


def test_every_kernel_is_made_wrong_here():
    assert set(WRONG) == shipped_kernels()


@pytest.mark.parametrize("kernel", WRONG)
def test_a_wrong_kernel_falls_back_with_one_warning(kernel, monkeypatch, tmp_path):
    *edit, subjects = WRONG[kernel]
    edit_kernels(monkeypatch, tmp_path, *edit)
    found = fallen_back()
    assert [subject for subject, _ in found] == subjects
    assert all("the CPU's" in reason for _, reason in found)


def test_a_dtype_that_does_not_compile_falls_back_alone(monkeypatch):
    monkeypatch.setitem(launch.ELEMENTS, torch.bfloat16, "no_such_type")
    found = fallen_back("bf16")
    assert [subject for subject, _ in found] == ["convolution in bfloat16", "convolution's gradients in bfloat16"]
    assert all("no_such_type" in reason for _, reason in found)
    assert fallen_back("fp32") == []


def test_asking_for_kernels_that_do_not_compile_raises(monkeypatch, tmp_path):
    edit_kernels(monkeypatch, tmp_path, "sites.metal", "long cell = cells[row];", "long cell = cells[row]")
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"(?s)does not work for site creation.*expected ';'"):
            check_exactly(CASE)


@only_emulated
def test_a_gpu_with_other_simdgroups_falls_back(monkeypatch):
    monkeypatch.setattr("emulation.emulator._Kernel.thread_execution_width", 64)
    found = dict(fallen_back())
    assert list(found) == ["site creation", "maps"]
    assert "simdgroups of 64" in found["maps"]


def test_an_old_pytorch_falls_back(monkeypatch):
    monkeypatch.delattr(torch.mps, "compile_shader")
    monkeypatch.setattr(choice, "_faults", {})
    monkeypatch.setattr(choice, "_warned", set())
    tapconv.set_conv_backend("auto")
    with pytest.warns(UserWarning, match=r"need PyTorch 2\.7"):
        check_exactly(CASE)


def test_lack_of_memory_is_no_verdict(monkeypatch):
    def exhaust(*_):
        raise RuntimeError("MPS backend out of memory")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=r"^MPS backend out of memory"):
        patch.setattr(launch, "_function", exhaust)
        guard.admits("maps", torch.device(DEVICE))
    assert guard.admits("maps", torch.device(DEVICE))


@only_emulated
def test_the_trials_launch_every_kernel_once_for_all_threads(emulator):
    def admit_all(_):
        device = torch.device(DEVICE)
        without_features = guard.admits("maps", device) and guard.admits("site creation", device)
        subjects = "convolution", "convolution's gradients"
        return without_features and all(guard.admits(subject, device, torch.float16) for subject in subjects)

    before = emulator.launches.copy()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(admit_all, range(4)))
    launches = emulator.launches - before
    assert set(launches) == shipped_kernels()
    assert launches["decode_cells"] == 2  # Its trial has two geometries.


def test_a_trial_ignores_the_callers_modes_and_draws_no_numbers():
    state = torch.get_rng_state()
    with torch.device("meta"), torch.inference_mode(), torch.autocast(DEVICE, torch.bfloat16):
        assert guard.admits("maps", torch.device(DEVICE))
        assert guard.admits("convolution", torch.device(DEVICE), torch.float16)
    assert torch.equal(torch.get_rng_state(), state)


def test_info_says_that_the_kernels_have_run_only_in_emulation(capsys):
    info.show()
    lines = capsys.readouterr().out.splitlines()
    assert any(re.match("Metal .*only in emulation", line) for line in lines)
    assert EMULATED or any(re.match("Back end, mps +native", line) for line in lines)
