"""What a bound on each element's error cannot see: bias, long sums, and where values that are not finite end up."""

import itertools
import math

import pytest
import torch

import dense_problems
from dense_problems import channels_last, cudnn
from problems import DEVICES, FAMILIES, KERNELS, Case, Operands, Problem, differentiate, forcing, on_gpu, tf32
from tapconv import functional as F
from tapconv._backends import native

needs_gpu = pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU and a build with CUDA")
layouts = pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last], ids=["first", "last"])
LARGEST = torch.finfo(torch.float32).max


def bias_of(actual, expected):
    """The factor by which the results are too large, less one."""
    return ((actual.double() * expected).sum() / expected.square().sum()).item() - 1


def assert_rounded_to_tf32(results, expected):
    """Rounding both factors gives an error of 2.9e-4, and truncating them 7.7e-4."""
    for name, actual, exact in zip(("output", "input_grad", "weight_grad"), results, expected, strict=False):
        assert abs(bias_of(actual, exact)) < 1e-4, name
        assert (actual - exact).norm() / exact.norm() < 3.5e-4, name


def assert_same_places(actual, expected, label=""):
    """NaN and each infinity are exactly where they should be, and the other values are right."""
    scale = expected.nan_to_num(0, 0, 0).abs().clamp(min=1)
    tolerance = 1e-5 if actual.dtype is torch.float32 else 2e-3
    torch.testing.assert_close(
        actual.double() / scale, expected / scale, rtol=0, atol=tolerance, equal_nan=True, msg=lambda m: f"{label}: {m}"
    )


@forcing(on_gpu(KERNELS))
@layouts
@pytest.mark.parametrize("channels", [64, 20])
def test_dense_tf32_rounds_its_operands(channels, layout, device, kernel):
    case = dense_problems.Case((4, channels, 30, 30), channels, 3, padding=1)
    instance = dense_problems.problem(case, torch.float32, device)
    operands = Operands(*(layout(operand) if operand.dim() > 1 else operand for operand in instance.operands))
    with native.force(kernel), cudnn(allow_tf32=True):
        assert_rounded_to_tf32(differentiate(case.ours, operands), instance.expected)


@needs_gpu
def test_tiled_and_pointwise_tf32_round_their_operands():
    a, b = torch.randn(2, 256, 256, device="cuda")
    expected = a.double() @ b.double()
    with tf32(True), cudnn(allow_tf32=True):
        assert_rounded_to_tf32([F.tiled_matmul([[a]], [[b]])[0][0], F.conv1d(b, a[..., None])], [expected] * 2)


def small_integers(instance):
    """Without zeros, so that an infinity's products are infinite."""
    return Operands(*(torch.where(operand == 0, 1, operand) for operand in instance.operands))


@forcing(FAMILIES)
@pytest.mark.parametrize("value", [-math.inf, math.inf, math.nan, LARGEST, -LARGEST])
@pytest.mark.parametrize("scale", [0.37, 0.25, 12345.6], ids="scale{}".format)
def test_float32_carries_an_extreme_feature_as_plain_arithmetic_does(scale, value, device, kernel):
    if abs(value) == LARGEST:
        scale = min(scale, 0.49)  # The products must be finite.
    sparse = Problem(Case(200, 16, 24), device)
    dense = dense_problems.Problem(dense_problems.Case((1, 24, 9, 9), 24, 3), device=device)
    a, b = torch.ones(2, 40, 40, device=device)
    b = b * (torch.randint_like(b, 2) * 2 - 1) * scale
    with native.force(kernel), cudnn(allow_tf32=False, enabled=False):
        for instance, ours, exact in (
            (sparse, sparse.convolve, sparse.convolve_exactly),
            (dense, dense.case.ours, dense.case.theirs),
        ):
            features, weight, bias, _ = small_integers(instance)
            features.view(-1)[features.numel() // 2 + 40] = value
            weight = weight * scale
            actual, expected = ours(features, weight, bias), exact(features.double(), weight.double(), bias.double())
            assert_same_places(actual / max(100 * scale, 1), expected / max(100 * scale, 1))
        a[3, 5] = value
        for left, right in (a, b), (b, a):
            product = F.tiled_matmul([[left]], [[right]])[0][0]
            assert_same_places(product / max(100 * scale, 1), left.double() @ right.double() / max(100 * scale, 1))


@forcing(on_gpu(FAMILIES))
@layouts
def test_tf32_keeps_the_largest_feature_finite(layout, device, kernel):
    input = torch.ones(1, 32, 8, 8, device=device)
    input[0, 0, 4, 4] = LARGEST
    weight = torch.full((32, 32, 3, 3), 0.25, device=device)
    with native.force(kernel), cudnn(allow_tf32=True):
        output = F.conv2d(layout(input), layout(weight))
    torch.testing.assert_close(output.double(), torch.conv2d(input.double(), weight.double()), rtol=1e-3, atol=0)


@layouts
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "case",
    [
        dense_problems.Case((2, 8, 9, 11), 8, 3, groups=8),
        dense_problems.Case((1, 4, 20, 13), 8, (7, 5), groups=4),
        dense_problems.Case((1, 8, 12, 12), 8, 3, stride=2, groups=8),
        dense_problems.Case((1, 8, 13, 12), 8, 3, dilation=2, groups=2),
        dense_problems.Case((1, 3, 37), 3, 5, groups=3),
        dense_problems.Case((1, 2, 5, 6, 7), 2, 3),
        dense_problems.Case((1, 24, 9, 10), 16, 3),
        dense_problems.Case((1, 24, 9, 10), 16, 2, stride=3),
    ],
    ids=str,
)
def test_nan_reaches_only_the_results_that_it_is_a_term_of(case, dtype, layout, device):
    instance = dense_problems.Problem(case, device=device)
    kernels = ["", *(name for name in native.kernel_names(device) if not name.startswith("sm"))]
    for spoilt, corner in itertools.product([0, 3], [0, -1]):
        operands = [operand.to(dtype, copy=True) for operand in instance.operands]
        operands[spoilt][(0, 1, *[corner] * case.dimensions)] = math.nan
        operands = Operands(*(layout(operand) if operand.dim() > 1 else operand for operand in operands))
        expected = instance.reference(operands)
        for kernel in kernels:
            with native.force(kernel):
                results = differentiate(case.ours, operands)
            for name, actual, exact in zip(results._fields, results, expected, strict=True):
                assert_same_places(actual, exact, f"{name} on {kernel!r}, NaN at {corner} of operand {spoilt}")


def positive(*shape, dtype, device):
    return (torch.rand(shape, device=device) / 4).to(dtype)


@forcing(FAMILIES)
@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_a_long_tiled_sum_does_not_shrink(precision, device, kernel):
    side, dtype = 64 if device == "cuda" else 4, torch.float16 if precision == "fp16" else torch.float32
    a, b = (positive(side, 2**20, dtype=dtype, device=device) for _ in range(2))
    with native.force(kernel), tf32(precision == "tf32"):
        [[product]] = F.tiled_matmul([[a]], [[b.t()]])
    assert abs(bias_of(product, a.double() @ b.double().t())) < 5e-4


@forcing(on_gpu(FAMILIES))
def test_long_sums_do_not_shrink_where_the_tiles_fill_the_chip(device, kernel):
    """Splitting then gains no speed. Every operand is the same number, so that it needs little memory."""
    value = torch.tensor(0.0513, dtype=torch.float16, device=device)
    length = 2**19
    expected = length * value.double().item() ** 2
    with native.force(kernel):
        [[product]] = F.tiled_matmul([[value.repeat(2048, length)]], [[value.repeat(length, 2304)]])
        input = value.repeat(1, length, 2048).transpose(1, 2)
        weight = value.repeat(2304, 2048, 1).requires_grad_()
        output = F.conv1d(input, weight)
        (weight_grad,) = torch.autograd.grad(output, weight, torch.empty_like(output).fill_(value))
    for result in product, weight_grad:
        assert (result.double() / expected - 1).abs().max() < 1e-3


@needs_gpu
@pytest.mark.parametrize("algorithm", ["auto", "implicit", "masked"])
def test_a_long_sparse_sum_does_not_shrink(algorithm):
    instance = Problem(Case(64, 2**15, 8), "cuda", torch.float16)
    features, weight = (operand.abs() / 8 for operand in instance.operands[:2])
    output = instance.convolve(features, weight, None, algorithm)
    assert abs(bias_of(output, instance.convolve_exactly(features.double(), weight.double(), None))) < 5e-4
