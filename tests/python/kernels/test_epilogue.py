"""A residual and ReLU in the forward pass's epilogue, on every kernel, against float64."""

import math
from unittest import mock

import pytest
import torch

from problems import (
    ALGORITHMS,
    CHAINING,
    FAMILIES,
    KERNELS,
    PRECISIONS,
    Case,
    cases,
    describe_faults,
    error_bound,
    every_precision,
    forcing,
    on_gpu,
    poisoned_memory,
    problem,
    tf32,
)
from tapconv import _core
from tapconv._backends import native

EPILOGUES = [(True, True), (True, False), (False, True)]  # Whether there is a residual, and a ReLU.


def convolve(instance, precision, device, bias, residual, relu, algorithm="auto"):
    """The native back end's forward pass, on the map that the case's layer builds."""
    features, weight = (operand.to(device, PRECISIONS[precision]) for operand in instance.operands[:2])
    with tf32(precision == "tf32"), mock.patch.object(_core, "conv", wraps=_core.conv) as spy:
        instance.apply(instance.tensor(features), weight, algorithm=algorithm)
    map, *_, options = spy.call_args.args
    with poisoned_memory():
        return _core.conv(map, features, weight, bias, residual, ("relu" if relu else "none", 0), options)


def check_problem(instance, precision, device, algorithm="auto"):
    case, dtype = instance.case, PRECISIONS[precision]
    # The integers are large enough that rounding a 16-bit sum before the addition would show.
    bias, residual = instance.operands.bias.double(), instance.operands.output_grad.double()
    shift = 2048 if instance.exact else 0
    bias, residual = (bias + shift).to(dtype), (residual - shift).to(dtype)
    products = instance.expected.output - instance.operands.bias.double()
    for has_residual, relu in EPILOGUES:
        has_bias = has_residual or not instance.exact  # Or the shift would leave ReLU nothing to do.
        terms = [term for term, wanted in ((bias, has_bias), (residual, has_residual)) if wanted]
        expected = products + sum(term.double() for term in terms)
        expected = expected.clamp(min=0) if relu else expected
        if instance.exact:
            expected, bound = expected.to(dtype).double(), 0
        else:
            magnitude = instance.magnitudes.output + residual.abs() * has_residual
            bound = error_bound(precision, expected, magnitude, math.prod(case.kernel) * case.inputs // case.groups)
        operands = bias.to(device) if has_bias else None, residual.to(device) if has_residual else None
        actual = convolve(instance, precision, device, *operands, relu, algorithm)
        assert (actual.shape, actual.dtype) == (expected.shape, dtype)
        name = f"{'integers' if instance.exact else 'normals'}, residual={has_residual}, relu={relu}"
        faults = describe_faults(name, actual.to(expected.device), expected, bound)
        assert not faults, faults[0]


def check(case, precision, device, algorithm="auto"):
    for dtype in None, PRECISIONS[precision]:
        check_problem(problem(case, device, dtype), precision, device, algorithm)


@forcing(KERNELS)
@every_precision
@cases(
    Case(1, 1, 1),
    Case(777, 3, 5),
    Case(777, 5, 16),
    Case(641, 16, 24),
    Case(1024, 32, 32),
    Case(900, 64, 64),
    Case(515, 33, 72),
    Case(300, 72, 256),
    Case(300, 16, 321),
)
def test_width(case, precision, device, kernel):
    with native.force(kernel):
        check(case, precision, device)


@forcing(on_gpu(KERNELS))
@pytest.mark.parametrize("splits", [1, 3, 4, 16], ids="splits{}".format)
@every_precision
@cases(Case(777, 16, 5), Case(900, 64, 64), Case(515, 256, 72), Case(400, 64, 48, groups=2))
def test_splits(case, precision, splits, device, kernel):
    with native.force(kernel, splits):
        check(case, precision, device)


@forcing(CHAINING)
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_chained_splits(precision, device, kernel):
    with native.force(kernel, 3):
        check(Case(515, 768, 256), precision, device)


@forcing(on_gpu(KERNELS))
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_many_tiles_per_block(precision, device, kernel):
    with native.force(kernel):
        check(Case(150_001, 32, 96), precision, device)


@forcing(FAMILIES)
@every_precision
@cases(
    Case(600, 32, 64, groups=4),
    Case(600, 9, 15, groups=3),
    Case(600, 5, 5, groups=5),
    Case(600, 64, 64, groups=64),
    Case(600, 264, 264, groups=264),
    Case(600, 24, 24, (5, 5, 5), groups=24),
    Case(600, 8, 24, groups=8),
    Case(600, 16, 32, distinct=400),
    Case(600, 16, 32, stride=2, padding=1),
    Case(600, 32, 32, groups=32, stride=2),
    Case(200, 32, 24, (2, 2, 2), stride=2, transposed=True),
    Case(200, 32, 16, (2, 2, 2), stride=2, transposed=True, onto=700, onto_repeats=3),
    Case(0, 8, 16, stride=2, onto=20),
    Case(0, 8, 8, groups=8, stride=2, onto=20),
    Case(0, 8, 16),
)
def test_kind_of_layer(case, precision, device, kernel):
    with native.force(kernel):
        check(case, precision, device)


@forcing([("cpu", ""), *on_gpu(FAMILIES)])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_algorithm(precision, algorithm, device, kernel):
    with native.force(kernel):
        check(Case(900, 64, 64), precision, device, algorithm)


@forcing(FAMILIES)
@pytest.mark.parametrize("splits", [1, 3], ids="splits{}".format)
@every_precision
@cases(Case(300, 64, 32), Case(300, 64, 5), Case(300, 32, 32, groups=32))
def test_relu_keeps_nan_and_infinity(case, precision, splits, device, kernel):
    instance = problem(case, device, None)
    bias, residual = (operand.to(PRECISIONS[precision], copy=True) for operand in instance.operands[2:])
    residual[::3, 0], residual[1::3, 1], residual[2::3, 2], residual[::7, 3] = math.nan, math.inf, -math.inf, -math.nan
    with native.force(kernel, splits):
        actual = convolve(instance, precision, device, bias, residual, True)
    expected = (instance.expected.output + residual).relu().to(actual.dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("layout", ["misaligned", "transposed", "expanded"])
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@cases(Case(300, 16, 32), Case(300, 32, 32, groups=32))
def test_a_residual_may_lie_anywhere(case, precision, layout, device):
    instance = problem(case, device, None)
    bias, values = (operand.to(PRECISIONS[precision]) for operand in instance.operands[2:])
    residual = {
        "misaligned": torch.cat([bias[:1], values.flatten()])[1:].view_as(values),
        "transposed": values.T.contiguous().T,
        "expanded": values[:1].expand_as(values),
    }[layout]
    actual = convolve(instance, precision, device, bias, residual, True)
    assert torch.equal(actual.double(), (instance.expected.output + residual).relu())


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda residual: residual[1:], ValueError, r"residual must have the output's shape \[30, 6\], not \[29, 6\]"),
        (lambda residual: residual.half(), ValueError, "residual is float16, but output is float32"),
        (lambda residual: residual.tolist(), TypeError, "residual must be a tensor, not list"),
    ],
)
def test_a_bad_residual_is_refused(spoil, error, message, device):
    instance = problem(Case(30, 4, 6), device, None)
    with pytest.raises(error, match=message):
        convolve(instance, "fp32", device, None, spoil(instance.operands.output_grad), False)


# The references stay on the CPU here, since a sanitizer slows PyTorch's many small kernels too.
@pytest.mark.sanitizer
@forcing(FAMILIES)
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize(
    ("case", "splits"), [(Case(300, 72, 40), 1), (Case(300, 16, 33), 3), (Case(300, 24, 24, groups=24), 0)], ids=str
)
def test_briefly(case, splits, precision, device, kernel):
    with native.force(kernel, splits):
        check_problem(problem(case, "cpu", None), precision, device)
