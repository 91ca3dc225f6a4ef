"""Each activation of the epilogue, on every kernel of sparse and of dense convolution, against its definition."""

import math

import pytest
import torch

import dense_problems
import tapconv
from problems import KERNELS, PRECISIONS, Case, describe_faults, error_bound, forcing, problem
from tapconv import nn
from tapconv._backends import native
from tapconv._ops.epilogue import epilogue_of
from tapconv.functional._conv import convolve

ACTIVATIONS = [
    (torch.nn.ReLU(), lambda x: x * (x > 0)),
    (torch.nn.LeakyReLU(0.3), lambda x: x.where(x > 0, 0.3 * x)),
    (torch.nn.LeakyReLU(-1.0), abs),
    (torch.nn.SiLU(), lambda x: x / (1 + (-x).exp())),
    (torch.nn.GELU(), lambda x: x / 2 * (1 + (x / math.sqrt(2)).erf())),
    (torch.nn.GELU("tanh"), lambda x: x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())),
]
SCALE = 2.0**-4  # Keeps the sums exact, and where the activations bend.
precisions = pytest.mark.parametrize("precision", ["fp16", "fp32", "fp64"])


def check(actual, layer, definition, sums, precision):
    expected = definition(sums.double())
    bound = error_bound(precision, expected, sums.abs(), terms=1)
    assert not (faults := describe_faults(str(layer), actual.cpu(), expected, bound)), faults[0]


@forcing(KERNELS)
@precisions
def test_sparse(precision, device, kernel):
    wide = [(Case(300, 64, 72), 1), (Case(300, 64, 64), 3), (Case(200, 16, 256), 1)]
    for case, splits in *wide, (Case(300, 16, 16), 1), (Case(300, 24, 24, groups=24), 0):
        instance = problem(case, "cpu", None)
        features, weight, bias, residual = (x.to(device, PRECISIONS[precision]) for x in instance.operands)
        x = instance.tensor(features)
        sums = (instance.expected.output + instance.operands.output_grad) * SCALE
        options = 1, 0, 1, case.groups, None, "auto", None, x.with_features(residual * SCALE)
        for layer, definition in ACTIVATIONS:
            with native.force(kernel, splits):
                y = convolve(x, weight * SCALE, bias * SCALE, *options, epilogue_of(layer))
            check(y.features, layer, definition, sums, precision)


@forcing(KERNELS)
@precisions
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["first", "last"])
def test_dense(layout, precision, device, kernel):
    for inputs, outputs, groups, splits in (72, 40, 1, 0), (72, 40, 1, 3), (3, 24, 1, 0), (16, 16, 16, 0):
        instance = dense_problems.problem(dense_problems.Case((2, inputs, 5, 8), outputs, 3, padding=1, groups=groups))
        features, weight, bias, _ = instance.on(device, precision)
        conv = nn.Conv2d(inputs, outputs, 3, padding=1, groups=groups)
        conv.weight.data, conv.bias.data = weight * SCALE, bias * SCALE
        for layer, definition in ACTIVATIONS:
            fused = tapconv.fuse(nn.Sequential(conv, layer))
            assert isinstance(fused[1], torch.nn.Identity)
            with native.force(kernel, splits), dense_problems.cudnn(allow_tf32=False):
                y = fused(features.contiguous(memory_format=layout))
            check(y.detach(), layer, definition, instance.expected.output * SCALE, precision)


@pytest.mark.parametrize(("layer", "definition"), ACTIVATIONS, ids=[str(layer) for layer, _ in ACTIVATIONS])
def test_a_fused_layer_has_the_gradients_of_the_definition(layer, definition, device):
    instance = problem(Case(100, 4, 6), "cpu", torch.float64)
    x = instance.tensor(instance.operands.features.to(device).clone().requires_grad_())
    conv = nn.SubmanifoldConv3d(4, 6, 3, device=device, dtype=torch.float64)
    fused = tapconv.fuse(nn.Sequential(conv, layer))
    assert isinstance(fused[1], torch.nn.Identity)
    actual = torch.autograd.grad(fused(x).features.sin().sum(), [x.features, *fused.parameters()])
    expected = torch.autograd.grad(definition(conv(x).features).sin().sum(), [x.features, *conv.parameters()])
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-12)
