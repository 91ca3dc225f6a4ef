"""Strided, transposed and inverse convolution against float64: sites, row order, values and all three gradients."""

import random

import pytest
import torch

import tapconv
from problems import (
    ALGORITHMS,
    DEVICES,
    FAMILIES,
    PRECISIONS,
    Case,
    DenseProblem,
    Operands,
    Problem,
    assert_same_bits,
    cases,
    check_case,
    differentiate,
    every_precision,
    forcing,
    on_gpu,
    problem,
    random_case,
)
from tapconv import functional as F
from tapconv._backends import native
from tapconv._testing import reference

PIPELINES = [("cpu", ""), *on_gpu(FAMILIES)]
either_direction = pytest.mark.parametrize("function", [F.sparse_conv, F.sparse_conv_transpose])


@pytest.mark.parametrize("onto", [None, 300])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("seed", range(32))
def test_random_geometry(seed, transposed, onto, device):
    dimensions = 1 + seed % 4
    case = random_case(seed, dimensions, transposed=transposed, onto=onto)
    choose = random.Random(str(case))
    precision = choose.choice(list(PRECISIONS))
    for dtype in None, PRECISIONS[precision]:
        instance = (DenseProblem if dimensions < 4 else Problem)(case, "cpu", dtype)
        with native.force(choose.choice(["", *native.kernel_names(device)]), choose.choice([0, 0, 2, 5])):
            instance.check(instance.solve(precision, choose.choice(ALGORITHMS), device), precision)


@forcing(FAMILIES)
@every_precision
@cases(
    Case(1500, 16, 32, stride=2, padding=1),
    Case(1500, 64, 128, (2, 2, 2), stride=2),
    Case(700, 128, 96, (1, 1, 3), stride=(1, 1, 2)),
    Case(500, 5, 33, (5, 5, 5), stride=2, padding=1),
    Case(300, 33, 16, (2, 2, 2), stride=2, transposed=True),
    Case(300, 64, 32, stride=2, padding=1, transposed=True, onto=1500),
)
def test_common_layers(case, precision, device, kernel):
    with native.force(kernel):
        check_case(case, device, precision)


@forcing(PIPELINES)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@cases(
    Case(900, 32, 24, stride=2, padding=1),
    Case(900, 16, 16, stride=2, padding=1, distinct=500),
    Case(900, 16, 5, stride=1, onto=400, onto_repeats=300),
    Case(900, 16, 16, (2, 2, 2), stride=2, distinct=30, onto=8, onto_repeats=400),
    Case(400, 5, 16, stride=2, padding=1, transposed=True, distinct=200, onto=700, onto_repeats=300),
)
def test_algorithms_and_duplicates_on_either_side(case, precision, algorithm, device, kernel):
    with native.force(kernel):
        check_case(case, device, precision, algorithm)


@forcing(PIPELINES)
@pytest.mark.parametrize("algorithm", ["auto", "masked_split_k", "explicit"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize(("rows", "onto"), [(0, None), (0, 0), (0, 50), (50, 0)])
def test_no_rows_on_either_side(rows, onto, groups, transposed, algorithm, device, kernel):
    instance = problem(Case(rows, 4, 4, groups=groups, stride=2, transposed=transposed, onto=onto), "cpu", None)
    assert not instance.expected.weight_grad.any()
    with native.force(kernel):
        instance.check(instance.solve("fp16", algorithm, device), "fp16")


def test_input_that_reaches_nothing_gives_an_empty_output_of_the_same_batch(device):
    features = torch.ones(2, 1, device=device, requires_grad=True)
    x = tapconv.SparseTensor(features, torch.tensor([[0, 1], [2, 3]], device=device), (4,))
    y = F.sparse_conv(x, torch.ones(3, 1, 1, device=device), stride=2)
    y.features.sum().backward()
    assert (y.features.shape, y.spatial_shape, y.batch_size) == ((0, 3), (2,), 3)
    assert features.grad.tolist() == [[0], [0]]


def test_far_corner_of_a_vast_grid(device):
    coords = torch.tensor([[31, 65535, 65535]], device=device)
    x = tapconv.SparseTensor(torch.ones(1, 1, device=device), coords, (65536, 65536))
    weight = torch.arange(4.0, device=device).view(1, 2, 2, 1)
    down = F.sparse_conv(x, weight, stride=2)
    up = F.sparse_conv_transpose(down, weight, stride=2)
    assert (down.coords.tolist(), down.features.tolist()) == ([[31, 32767, 32767]], [[3]])
    assert up.coords.tolist() == [[31, 65534, 65534], [31, 65534, 65535], [31, 65535, 65534], [31, 65535, 65535]]
    assert up.features.flatten().tolist() == [0, 3, 6, 9]


@pytest.mark.parametrize("transposed", [False, True])
def test_many_shuffled_rows_come_out_in_order(transposed, device):
    check_case(Case(10_000 if transposed else 60_000, 2, 3, stride=2, padding=1, transposed=transposed), device, "fp32")


@forcing(PIPELINES)
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize("transposed", [False, True])
def test_repeats_have_equal_bits(transposed, precision, device, kernel):
    rows, channels = (50_000, 128) if device == "cuda" else (500, 16)
    case = Case(rows, channels, channels, (2, 2, 2), distinct=rows * 9 // 10, stride=2, transposed=transposed)
    instance = Problem(case, device, PRECISIONS[precision])
    with native.force(kernel):
        first = instance.solve(precision)
        for _ in range(25):
            assert_same_bits(instance.solve(precision), first)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_nan_reaches_only_its_neighbours(precision, device):
    instance = Problem(Case(500, 8, 16, stride=2, padding=1), device, PRECISIONS[precision])
    instance.operands.features[0] = instance.operands.output_grad[0] = torch.nan
    for actual, expected in zip(instance.solve(precision)[:2], instance.expected[:2], strict=True):
        assert 0 < expected.isnan().any(dim=1).sum() <= 27
        assert torch.equal(actual.isnan(), expected.isnan())


@pytest.mark.sanitizer
@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("distinct", [None, 200])
def test_inverse_layer_on_the_paired_layers_map(distinct, groups, device):
    case = Case(300, 8, 8, distinct=distinct, groups=groups, stride=2, padding=1)
    instance = problem(case, "cpu", None)
    up = reference.conv_map(instance.output, instance.input, case.geometry._replace(transposed=True))
    operands = instance.operands._replace(output_grad=instance.operands.features)

    def exactly(features, weight, bias):
        return reference.conv(up, instance.convolve_exactly(features, weight, bias), weight, bias)

    def down_and_up(features, weight, bias):
        x = instance.tensor(features)
        y = F.sparse_conv_transpose(instance.apply(x, weight, bias), weight, bias, 2, 1, groups=groups, sites=x)
        assert y.sites is x.sites
        return y.features

    results = differentiate(down_and_up, Operands(*(operand.to(device) for operand in operands)))
    assert_same_bits(
        [result.cpu().double() for result in results], differentiate(exactly, Operands(*(o.double() for o in operands)))
    )


@pytest.mark.sanitizer
@pytest.mark.parametrize("precision", ["fp16", "fp32", "fp64"])
@cases(
    Case(300, 8, 16, stride=2, padding=1),
    Case(100, 5, 8, (2, 2, 2), distinct=80, stride=2, transposed=True),
    Case(300, 8, 8, (5, 3, 3), distinct=200, stride=(2, 1, 1), onto=100, onto_repeats=50),
)
def test_each_map_briefly(case, precision, device):
    instance = problem(case, "cpu", None)
    instance.check(instance.solve(precision, device=device), precision)


@pytest.mark.sanitizer
@either_direction
@pytest.mark.parametrize("batch_size", [None, 2])
def test_unchecked_bad_coordinates_do_no_harm(function, batch_size, device):
    instance = problem(Case(300, 8, 8), "cpu", None)
    coords = instance.coords.clone()
    for row, value in enumerate([-1, max(instance.grid), 2**30, -(2**31), 2**31 - 1] * 8):
        coords[row, row % 4] = value
    features, weight = (operand.to(device, copy=True).requires_grad_() for operand in instance.operands[:2])
    x = tapconv.SparseTensor(features, coords.to(device), instance.grid, batch_size, check=False)
    for y in function(x, weight, stride=2), function(x, weight, padding=1, sites=x):
        gradients = torch.autograd.grad(y.features.sum(), (features, weight))
        assert all(result.isfinite().all() for result in (y.features, *gradients))


@either_direction
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: {"stride": 0}, ValueError, "stride must be positive"),
        (lambda x: {"stride": (2, 2)}, ValueError, "stride must be one integer or 3"),
        (lambda x: {"stride": 2**40}, ValueError, "stride"),
        (lambda x: {"padding": -1}, ValueError, "padding must be zero or positive"),
        (lambda x: {"padding": "same"}, TypeError, "padding must hold integers"),
        (lambda x: {"sites": x.coords}, TypeError, "sites must be a tapconv.Sites"),
        (lambda x: {"sites": x, "stride": 2}, ValueError, "grid"),
        (lambda x: {"sites": tapconv.Sites(x.coords[:, :2], (99,))}, ValueError, "grid"),
        (lambda x: {"x": x.with_features(x.features[:, :3])}, ValueError, "3 channels"),
    ],
)
def test_bad_arguments_raise_and_do_no_harm(change, error, message, function, device):
    instance = problem(Case(100, 4, 6, stride=2), device, None)
    x, (_, weight, bias, _) = instance.tensor(), instance.operands
    with pytest.raises(error, match=message):
        function(**{"x": x, "weight": weight, **change(x)})
    assert torch.equal(instance.apply(x, weight, bias).features.double(), instance.expected.output)


@pytest.mark.parametrize(
    ("function", "options"), [(F.sparse_conv, {"dilation": 4}), (F.sparse_conv_transpose, {"padding": 4})]
)
def test_geometry_without_an_output_grid_is_refused(function, options):
    x = tapconv.SparseTensor(torch.ones(1, 1), torch.tensor([[0, 1]]), (4,))
    with pytest.raises(ValueError, match="grid"):
        function(x, torch.ones(1, 3, 1), **options)


COARSE, MIDDLE, FINE = (180, 180, 5), (719, 719, 21), (1439, 1439, 41)


@pytest.mark.skipif("cuda" not in DEVICES, reason="too large for a CPU")
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize(
    ("case", "samples", "grid"),
    [
        (Case(390_558, 16, 32, stride=2, padding=1), 4, FINE),
        (Case(390_558, 16, 32, stride=2, padding=(1, 1, 0)), 4, FINE),
        (Case(256_723, 32, 64, stride=2, padding=(1, 1, 0)), 4, MIDDLE),
        (Case(56_535, 128, 128, (1, 1, 3), stride=2, padding=1), 4, COARSE),
        (Case(56_535, 128, 128, (1, 1, 3), stride=(1, 1, 2)), 1, COARSE),
        (Case(56_535, 1024, 1024, (1, 1, 3), stride=2, padding=1), 4, COARSE),
        (Case(56_535, 1024, 1024, (1, 1, 3), stride=2, padding=(1, 1, 0)), 4, COARSE),
        (Case(56_535, 1024, 1024, (1, 1, 3), stride=(1, 1, 2)), 1, COARSE),
        (Case(56_535, 16, 32, (5, 5, 5), stride=2, padding=1), 4, COARSE),
        (Case(56_535, 16, 32, (5, 5, 5), stride=2, padding=(1, 1, 0)), 4, COARSE),
    ],
    ids=str,
)
def test_bevfusion_layers_at_full_size_on_cuda(case, samples, grid, precision):
    """On uniformly random sites."""
    drawn = torch.stack([torch.randint(extent, (2 * case.rows,), device="cuda") for extent in (samples, *grid)], dim=1)
    coords = drawn.unique(dim=0).int()
    coords = coords[torch.randperm(len(coords), device="cuda")[: case.rows]]
    for dtype in None, PRECISIONS[precision]:
        instance = Problem(case, "cuda", dtype, (coords, grid))
        instance.check(instance.solve(precision), precision)
