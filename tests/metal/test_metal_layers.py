"""The Metal kernels against float64, through the public functions."""

import dataclasses
import math
import random

import pytest
import torch

import tapconv
from metal_support import DEVICE, METAL_PRECISIONS, check_case, check_exactly, every_precision
from problems import (
    ALGORITHMS,
    PRECISIONS,
    Case,
    Problem,
    assert_same_bits,
    cases,
    describe_faults,
    error_bound,
    make_sites,
    poisoned_memory,
    problem,
    random_case,
)
from tapconv._backends import native
from tapconv._backends.metal import conv, launch, sites
from tapconv._ops.epilogue import epilogue_of
from tapconv._testing import reference
from tapconv.compat.flex_gemm.ops import spconv
from tapconv.functional._conv import convolve
from test_activations import ACTIVATIONS, SCALE

QUICK_SEEDS, SEEDS = 40, 500


@every_precision
@cases(
    Case(150, 40, 70, (3, 3)),
    Case(150, 70, 9, (3, 2), stride=2, padding=1),
    Case(90, 12, 20, (2, 2), stride=2, transposed=True, onto=200),
)
def test_each_kind_of_layer(case, precision):
    check_case(case, precision)


@cases(
    Case(1, 1, 1),
    Case(64, 32, 64, (3,)),
    Case(65, 33, 65, (3,)),
    Case(70, 130, 135, (3,)),
    Case(100, 6, 9, (3, 3), groups=3),
    Case(100, 3, 5, (7, 5), dilation=(1, 2)),
    Case(70, 2, 3, (5, 5, 5)),
    Case(100, 3, 4, (3, 1, 3, 3)),
    Case(150, 5, 8, (3, 3), distinct=60),
    Case(150, 5, 8, (3, 2), stride=2, distinct=60, onto=40, onto_repeats=700),
    Case(0, 4, 4),
    Case(0, 4, 4, stride=2),
    Case(0, 4, 4, stride=2, onto=50),
    Case(50, 4, 4, stride=2, onto=0),
)
def test_awkward_shapes(case):
    check_exactly(case, "fp16")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_algorithm_runs_as_it_says(algorithm, capsys, request):
    case = Case(200, 8, 8)
    check_exactly(case, algorithm=algorithm)  # After this the guard has no more plans to print.
    tapconv.set_debug(True)
    request.addfinalizer(lambda: tapconv.set_debug(None))
    instance = problem(case, "cpu", None)
    instance.convolve(*(operand.to(DEVICE) for operand in instance.operands[:3]), algorithm)
    (plan,) = (line for line in capsys.readouterr().err.splitlines() if "metal/64x64" in line)
    assert ("masked" in plan) == (algorithm in ("auto", "masked", "masked_split_k"))
    assert ("splits=1" in plan.split()) == (algorithm in ("implicit", "masked", "explicit"))


def test_trellis_decoder_flow(monkeypatch):
    """A shell of voxels through FlexGEMM's interface and a layer norm, with each of its three algorithms."""
    radii = (torch.cartesian_prod(*[torch.arange(16)] * 3) - 7.5).norm(dim=1).view(1, 16, 16, 16)
    coords = ((radii <= 8) & (radii >= 6.75)).nonzero().int()
    features, weight, bias = torch.randn(len(coords), 32), torch.randn(32, 3, 3, 3, 32) / 30, torch.randn(32)
    operands = [operand.half() for operand in (features, weight, bias)]
    map = reference.submanifold_map(reference.Sites(coords, (16, 16, 16)), (3, 3, 3), (1, 1, 1))
    expected = reference.conv(map, *operands)
    bound = error_bound("fp16", expected, reference.conv(map, *(operand.abs() for operand in operands)), 27 * 32)

    features, weight, bias = (operand.to(DEVICE) for operand in operands)
    outputs = []
    for name in "IMPLICIT_GEMM", "MASKED_IMPLICIT_GEMM", "MASKED_IMPLICIT_GEMM_SPLITK":
        monkeypatch.setattr(spconv, "ALGORITHM", getattr(spconv.Algorithm, name))
        output, _ = spconv.sparse_submanifold_conv3d(features, coords.to(DEVICE), (1, 32, 16, 16, 16), weight, bias)
        normalized = torch.nn.functional.layer_norm(output, (32,), torch.ones_like(bias), torch.zeros_like(bias))
        assert (output.device.type, output.dtype, normalized.device.type) == (DEVICE, torch.float16, DEVICE)
        assert normalized.isfinite().all()
        assert not describe_faults(name, output.cpu(), expected, bound)
        outputs.append(output.float())
    assert max((output - outputs[0]).abs().max() for output in outputs[1:]) <= 2e-2


@every_precision
@pytest.mark.parametrize("splits", [1, 2])
def test_each_activation_with_a_residual(splits, precision):
    instance = problem(Case(70, 16, 24, (3,)), "cpu", None)
    features, weight, bias, residual = (operand.to(DEVICE, PRECISIONS[precision]) for operand in instance.operands)
    sums = (instance.expected.output + instance.operands.output_grad) * SCALE
    x = instance.tensor(features)
    options = 1, 0, 1, 1, None, "auto", None, x.with_features(residual * SCALE)
    for layer, definition in ACTIVATIONS:
        with native.force(splits=splits), poisoned_memory():
            y = convolve(x, weight * SCALE, bias * SCALE, *options, epilogue_of(layer))
        bound = error_bound(precision, definition(sums), sums.abs(), terms=1)
        assert not describe_faults(str(layer), y.features.cpu(), definition(sums), bound)


def test_activations_over_their_whole_range():
    values = torch.cat([torch.linspace(-12, 12, 2001), torch.tensor([-3e38, -1e20, -90, 90, 1e20, 3e38, math.nan])])
    x = tapconv.SparseTensor(torch.ones(1, 1, device=DEVICE), torch.zeros(1, 2, dtype=torch.int32, device=DEVICE), (1,))
    for layer, definition in ACTIVATIONS:
        y = convolve(
            x, values.view(-1, 1, 1).to(DEVICE), None, 1, 0, 1, 1, None, "auto", None, None, epilogue_of(layer)
        )
        actual, expected = y.features[0].cpu(), definition(values[:-1].double())
        assert not describe_faults(
            str(layer), actual[:-1], expected, error_bound("fp32", expected, values[:-1].abs(), 1)
        )
        assert actual[-1].isnan()


def test_nan_reaches_only_the_results_that_it_is_a_term_of():
    instance = Problem(Case(150, 5, 7, (3, 3)), "cpu", torch.float32)
    instance.operands.features[instance.coords[:, 0].argmax(), 2] = instance.operands.output_grad[1, 3] = math.nan
    for actual, expected in zip(instance.solve(device=DEVICE), instance.expected, strict=True):
        assert 0 < expected.isnan().sum() < expected.numel()
        assert torch.equal(actual.cpu().isnan(), expected.isnan())


def test_repeats_have_equal_bits():
    instance = Problem(Case(300, 8, 8, (3, 3), distinct=200), "cpu", torch.float32)
    assert_same_bits(*(instance.solve("fp32", "masked_split_k", DEVICE) for _ in range(2)))


def test_long_work_is_cut_into_launches_with_waits_between(monkeypatch):
    case = Case(300, 5, 70, (3, 2), stride=(1, 2), padding=1)
    check_exactly(case)  # After this the guard launches nothing.
    waits, synchronize = [], torch.mps.synchronize
    monkeypatch.setattr(torch.mps, "synchronize", lambda: waits.append(synchronize()))
    monkeypatch.setattr(launch, "_MOST_QUEUED", 1)  # Each job is a launch.
    monkeypatch.setattr(conv, "_MOST_STAGES", 2)
    monkeypatch.setattr(sites, "_MOST_CELLS", 400)
    with native.force(splits=2):
        check_exactly(case)
    assert len(waits) > 100


def draw_case(choose):
    dimensions = choose.randint(1, 4)
    fixed = {"transposed": choose.random() < 0.4, "onto": choose.choice([None, None, 30, 300])}
    case = random_case(choose.getrandbits(32), dimensions, **fixed)
    if choose.random() < 0.4:
        odd = tuple(size | 1 for size in case.kernel)
        case = dataclasses.replace(case, kernel=odd, stride=None, padding=0, transposed=False, onto=None)
    # Depthwise layers have no kernel, so each group gets several outputs.
    widths = {"inputs": case.inputs, "outputs": max(case.outputs, 2 * case.groups)}
    widths[choose.choice(list(widths))] += case.groups * choose.choice([0, choose.randint(0, 80)])
    return dataclasses.replace(case, **widths)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.long] * (seed >= QUICK_SEEDS)) for seed in range(SEEDS)]
)
def test_random_layer(seed):
    choose = random.Random(seed)
    case, precision = draw_case(choose), choose.choice(METAL_PRECISIONS)
    coords, grid = make_sites(case.rows, len(case.kernel), case.distinct, case.seed)
    farthest = choose.choice([0, 100, 2 ** min(28, 52 // len(grid))])
    shift = [choose.randint(0, farthest) for _ in grid]
    shifted = coords + coords.new_tensor([0, *shift]), tuple(map(sum, zip(grid, shift, strict=True)))
    instance = Problem(case, "cpu", choose.choice([None, PRECISIONS[precision]]), shifted)
    with native.force(splits=choose.choice([0, 0, 0, 1, 2, 5])):
        instance.check(instance.solve(precision, choose.choice(ALGORITHMS), DEVICE), precision)
