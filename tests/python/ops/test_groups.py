"""Grouped and depthwise convolution against float64: the forward pass and all three gradients."""

import dataclasses

import pytest
import torch

from problems import (
    ALGORITHMS,
    FAMILIES,
    PRECISIONS,
    Case,
    Problem,
    assert_same_bits,
    cases,
    check_case,
    every_precision,
    forcing,
    on_gpu,
    problem,
)
from tapconv._backends import native


def depthwise(rows, channels, kernel=(3, 3, 3), **options):
    return Case(rows, channels, channels, kernel, groups=channels, **options)


@forcing(FAMILIES)
@every_precision
@cases(
    Case(600, 32, 64, groups=2),
    Case(600, 15, 21, groups=3),
    Case(300, 256, 320, groups=2),
    Case(300, 128, 128, groups=32),
    Case(600, 16, 48, groups=16),
    Case(600, 24, 8, groups=8),
    Case(600, 48, 24, groups=3, distinct=400, stride=2, padding=1),
    Case(200, 6, 12, (2, 2, 2), groups=6, stride=2, transposed=True),
)
def test_groups(case, precision, device, kernel):
    with native.force(kernel):
        check_case(case, device, precision)


@every_precision
@pytest.mark.parametrize("channels", [3, 16, 64, 72, 256, 320])
def test_depthwise_widths(channels, precision, device):
    check_case(depthwise(333, channels), device, precision)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize("channels", [3, 16, 64, 72, 256, 320])
@cases(
    depthwise(300, 1, (1, 1, 1)),
    depthwise(150, 1, (5, 5, 5)),
    depthwise(300, 1, (7, 3), dilation=2, distinct=200),
    depthwise(300, 1, stride=2, padding=1),
    depthwise(300, 1, (2, 2, 2), stride=2, distinct=200, onto=50, onto_repeats=30),
    depthwise(60, 1, stride=2, padding=1, transposed=True),
)
def test_depthwise_geometry(case, channels, precision, device):
    check_case(dataclasses.replace(case, inputs=channels, outputs=channels, groups=channels), device, precision)


@cases(depthwise(4000, 72), depthwise(4000, 64, dilation=3), depthwise(4000, 16, stride=2, padding=1))
def test_depthwise_rows_that_share_many_inputs_or_few(case, device):
    check_case(case, device, "fp16")


@forcing([("cpu", ""), *on_gpu(FAMILIES)])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@cases(Case(600, 48, 24, groups=3, distinct=400), depthwise(600, 16))
def test_algorithm(case, precision, algorithm, device, kernel):
    with native.force(kernel):
        check_case(case, device, precision, algorithm)


@pytest.mark.parametrize("groups", [2, 64])
def test_many_rows_are_right_and_repeat_their_bits(groups, device):
    rows = 100_000 if device == "cuda" else 3000
    instance = Problem(Case(rows, 64, 64, distinct=rows * 9 // 10, groups=groups), device, PRECISIONS["fp16"])
    first = instance.solve("fp16")
    instance.check(first, "fp16")
    for _ in range(20):
        assert_same_bits(instance.solve("fp16"), first)


@pytest.mark.parametrize("groups", [2, 16])
def test_nan_stays_in_its_group(groups, device):
    instance = Problem(Case(300, 16, 16, groups=groups), device, PRECISIONS["fp16"])
    instance.operands.features[0, 0] = instance.operands.output_grad[1, 15] = float("nan")
    for actual, expected in zip(instance.solve("fp16")[:2], instance.expected[:2], strict=True):
        assert expected.isnan().any(dim=0).sum() == 16 // groups
        assert actual.isnan().equal(expected.isnan())


@pytest.mark.parametrize("rows", [1000, 40_000])  # A GPU deals the patches of the second by their cost.
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_depthwise_channel_that_overflows_leaves_the_others_right(precision, rows, device):
    instance = Problem(depthwise(rows, 64), device, PRECISIONS[precision])
    clean = instance.solve(precision)
    instance.check(clean, precision)
    instance.operands.features[5, 0] = instance.operands.output_grad[700, 0] = float("inf")
    results = instance.solve(precision)
    for actual, expected, axis in zip(results[:3], clean[:3], (1, 1, 0), strict=True):
        assert not actual.select(axis, 0).isfinite().all()
        torch.testing.assert_close(actual.narrow(axis, 1, 63), expected.narrow(axis, 1, 63))


@pytest.mark.sanitizer
@pytest.mark.parametrize("precision", ["fp16", "fp32", "fp64"])
@cases(
    Case(300, 15, 21, groups=3),
    depthwise(0, 16),
    depthwise(300, 3),
    depthwise(35_000, 2, (3,)),
    depthwise(300, 72, distinct=200),
    depthwise(300, 16, stride=2, padding=1),
)
def test_each_kernel_briefly(case, precision, device):
    instance = problem(case, "cpu", None)
    instance.check(instance.solve(precision, device=device), precision)


@pytest.mark.sanitizer
def test_patches_that_overlap_briefly(device):
    """With so many bands of channels, a GPU's block takes several patches, and two do not fit side by side."""
    instance = problem(depthwise(1100, 2048), "cpu", None)
    instance.check(instance.solve("fp16", device=device), "fp16")
