"""The kernels of dense convolution against float64: the forward pass and all three gradients, in every layout."""

import itertools
import math

import pytest
import torch

from dense_problems import (
    FIRST,
    LAST,
    UNALIGNED,
    Case,
    Placement,
    Problem,
    assert_no_faults,
    problem,
    random_case,
    random_placement,
)
from problems import (
    FAMILIES,
    KERNELS,
    PRECISIONS,
    Operands,
    Results,
    cases,
    describe_faults,
    differentiate,
    every_precision,
    forcing,
    on_gpu,
)

# One of each kind, with widths that fill vectors and ones that do not.
GENERAL = Case((2, 72, 9, 16), 40, 3, padding=1)
ODD = Case((2, 13, 3, 7, 5), 19, (2, 3, 3), (1, 2, 1), (1, 0, 2), (1, 1, 2))
STRIDED = Case((2, 32, 150), 136, 5, stride=2, padding=2)
POINTWISE = Case((3, 64, 8, 7), 80, 1)
STEM = Case((2, 3, 21, 24), 24, 3, stride=2, padding=1)
GROUPED = Case((2, 32, 7, 8), 64, 3, padding=1, groups=8)
WIDE_GROUPS = Case((1, 48, 136), 72, 3, padding=1, groups=3)
DEPTHWISE = Case((2, 24, 3, 6, 8), 24, 3, padding=1, groups=24)
MULTIPLIER = Case((2, 5, 9, 11), 15, (4, 3), (2, 1), 2, groups=5)
KINDS = GENERAL, ODD, STRIDED, POINTWISE, STEM, GROUPED, WIDE_GROUPS, DEPTHWISE, MULTIPLIER


def kernel_names(device):
    return [name for owner, name in KERNELS if owner == device]


@pytest.mark.parametrize("seed", range(90))
def test_random_geometry(seed, device):
    """Exactly in every precision, and within bounds on normal numbers in one. The kernels and splits take turns."""
    case, names = random_case(seed), ["", *kernel_names(device)]
    faults = []
    for turn, precision in enumerate(PRECISIONS, seed * (len(PRECISIONS) + 2)):
        kernel, splits = names[turn % len(names)] if turn % 3 else "", (0, 0, 1, 2, 5)[turn // 3 % 5]
        faults += problem(case).trial(device, precision, random_placement(turn), kernel, splits)
    precision = list(PRECISIONS)[seed // 3 % len(PRECISIONS)]
    assert_no_faults(faults + Problem(case, PRECISIONS[precision]).trial(device, precision, random_placement(-seed)))


@forcing(KERNELS)
@every_precision
def test_each_kernel(precision, device, kernel):
    trials = itertools.product([GENERAL, ODD, STRIDED, POINTWISE, GROUPED, DEPTHWISE], [FIRST, LAST])
    assert_no_faults(
        [fault for case, placement in trials for fault in problem(case).trial(device, precision, placement, kernel)]
    )


@forcing(FAMILIES)
@cases(*KINDS)
def test_accuracy(case, device, kernel):
    faults = []
    for precision, placement in itertools.product(PRECISIONS, [FIRST, LAST]):
        faults += problem(case, PRECISIONS[precision]).trial(device, precision, placement, kernel)
    assert_no_faults(faults)


@forcing(on_gpu(FAMILIES))
@pytest.mark.parametrize("splits", [1, 3, 16], ids="splits{}".format)
def test_splits(splits, device, kernel):
    faults = []
    for case, precision, placement in itertools.product(KINDS, ["fp16", "fp32"], [FIRST, LAST]):
        faults += problem(case).trial(device, precision, placement, kernel, splits)
    assert_no_faults(faults)


@cases(*KINDS)
def test_every_mixture_of_layouts(case, device):
    mixtures = [Placement("".join(layouts) * 2) for layouts in itertools.product("fl", repeat=3)]
    faults = []
    for precision, placement in itertools.product(["bf16", "fp32"], [*mixtures, *UNALIGNED, Placement("ffflll")]):
        faults += problem(case).trial(device, precision, placement)
    assert_no_faults(faults)


@cases(*KINDS)
def test_any_subset_of_the_gradients(case, device):
    faults = []
    for wanted, placement in itertools.product(itertools.product([False, True], repeat=3), [FIRST, LAST]):
        faults += problem(case).trial(device, "fp16", placement, wanted=wanted)
    assert_no_faults(faults)


@cases(
    Case((1, 1, 1), 1, 1),
    Case((3, 16, 1, 1), 24, 3, padding=1),
    Case((2, 8, 4, 5), 8, (4, 5)),
    Case((2, 8, 3, 4), 16, 1, padding=3),
    Case((2, 16, 9, 10), 8, 1, stride=4),
    Case((1, 8, 4, 20, 20), 16, (2, 4, 4), stride=(2, 4, 4)),
    Case((2, 8, 5, 6), 8, 2, stride=2**30),
    Case((2, 8, 5, 6), 8, (1, 2), dilation=(2**30, 1)),
    Case((1, 8, 9, 9), 8, 3, padding=18, dilation=18),
    Case((1, 8, 300), 16, 131, padding="same"),
    Case((1, 8, 12, 12), 8, 9, padding=4),
    Case((1, 2, 5, 6, 7), 8, 5, padding=2),
    Case((1, 8, 20, 20), 8, 13, padding=6, groups=8),
    Case((1, 4, 1500), 4, 301, padding=300, groups=4),
    Case((300, 8, 2), 8, 2, padding="same"),
    Case((1, 520, 5), 264, 3, padding=1),
)
def test_awkward_geometry(case, device):
    faults = []
    for precision, placement in itertools.product(["fp16", "fp32"], [FIRST, LAST]):
        faults += problem(case).trial(device, precision, placement)
    assert_no_faults(faults)


@forcing(on_gpu(FAMILIES))
@cases(
    Case((6, 64, 83, 96), 136, 3, padding=1),
    Case((2, 32, 9, 77, 61), 24, 3, stride=(1, 2, 2), padding=1),
    Case((3, 136, 20_008), 264, 1),
    Case((70, 72, 9, 16), 51, 1),
    Case((2, 3, 6, 112, 112), 64, 3, padding=1),
    Case((8, 64, 56, 56), 128, 3, padding=1, groups=16),
    Case((16, 96, 56, 56), 96, 7, padding=3, groups=96),
)
def test_layers_that_fill_the_gpu(case, device, kernel):
    instance, faults = Problem(case, None, device), []
    for precision, placement in itertools.product(["bf16", "fp32"], [FIRST, LAST]):
        faults += instance.trial(device, precision, placement, kernel)
    assert_no_faults(faults)


@forcing(FAMILIES)
@pytest.mark.parametrize("operand", ["features", "output_grad"])
def test_nan_stays_in_its_group_and_window(operand, device, kernel):
    faults = []
    for case in GENERAL, STRIDED, STEM, GROUPED, WIDE_GROUPS, DEPTHWISE, MULTIPLIER:
        instance = Problem(case)
        poisoned = getattr(instance.operands, operand)
        # In the middle no tap reads padding, whose product with NaN may be either skipped or NaN.
        poisoned[(0, *(extent // 2 for extent in poisoned.shape[1:]))] = math.nan
        for precision, placement in itertools.product(["fp16", "fp32"], [FIRST, LAST]):
            results, label = instance.solve(device, precision, placement, kernel)
            for name, actual, expected in zip(Results._fields, results, instance.expected, strict=True):
                marked = (tensor.to("cpu", actual.dtype).double().nan_to_num(0.5) for tensor in (actual, expected))
                faults += describe_faults(f"{case}, {precision}, {label}, NaN as 0.5: {name}", *marked, 0)
    assert_no_faults(faults)


@cases(*KINDS, Case((4, 16, 40, 40), 16, 3, padding=1), Case((4, 16, 40, 40), 16, 3, groups=16))
def test_repeats_have_the_same_bits(case, device):
    for precision, placement in itertools.product(["fp16", "fp32"], [FIRST, LAST]):
        (first, label), (second, _) = (
            problem(case, PRECISIONS[precision]).solve(device, precision, placement) for _ in range(2)
        )
        for name, left, right in zip(Results._fields, first, second, strict=True):
            assert torch.equal(left, right), f"{case}, {precision}, {label}: {name}"


@pytest.mark.sanitizer
@forcing(KERNELS)
def test_each_kernel_briefly(device, kernel):
    assert_no_faults(
        problem(GENERAL).trial(device, "fp16", FIRST, kernel, 1)
        + problem(STRIDED).trial(device, "bf16", LAST, kernel, 3)
        + problem(ODD).trial(device, "fp32", UNALIGNED[0], kernel)
    )


@pytest.mark.sanitizer
@cases(*KINDS)
def test_each_kind_briefly(case, device):
    """Through the Python functions, where the arrays have no guards that would hide a stray read from the sanitizer."""
    instance = problem(case)
    for precision, move in itertools.product(["fp16", "fp64"], [1, -1]):
        features, weight, bias, output_grad = instance.on(device, precision)
        laid_out = [array.movedim(1, move).contiguous().movedim(move, 1) for array in (features, weight, output_grad)]
        results = differentiate(case.ours, Operands(*laid_out[:2], bias, laid_out[2]))
        instance.check(results, precision, f"channels at axis {move}")
