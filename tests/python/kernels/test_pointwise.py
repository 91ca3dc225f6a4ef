"""Hopper's kernel for layers of one tap, against float64."""

import pytest
import torch

from problems import DEVICES, KERNELS, PRECISIONS, describe_faults, forcing, poisoned_memory
from tapconv import _core
from tapconv._backends import native
from tapconv._ops.block_run import BlockRun, Step
from tapconv._ops.conv import Layer, conv
from tapconv._ops.epilogue import Epilogue

POINTWISE = "sm90/pointwise"
ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: x.clamp(min=0),
    "silu": lambda x: x / (1 + (-x).exp()),
    "gelu": lambda x: x / 2 * (1 + (x / 2**0.5).erf()),
}
# The other devices run the same cases with the kernels that they choose.
pytestmark = forcing([(device, POINTWISE if (device, POINTWISE) in KERNELS else "") for device in DEVICES])
precisions = pytest.mark.parametrize("precision", ["fp16", "bf16"])


def operands(rows, inputs, outputs, device, precision):
    """Features, weights, bias and residual, whose sums are exact in float32 and lie where the activations bend."""
    features, *others = (
        torch.randint(-2, 3, shape, device=device).to(PRECISIONS[precision])
        for shape in [(rows, inputs), (outputs, inputs), (outputs,), (rows, outputs)]
    )
    return features, *(x / 16 for x in others)


def assert_rounded(actual, expected, slack=0.0):
    bound = expected.abs() * (torch.finfo(actual.dtype).eps / 2 + slack) + slack
    assert not (faults := describe_faults("output", actual, expected, bound)), faults[0]


def check_layer(shape, precision, device, activations=ACTIVATIONS):
    features, weight, bias, residual = operands(*shape, device, precision)
    products, layer = features.double() @ weight.double().T, Layer(_core.identity_map(features))
    for activation in activations:
        for addends in (None, None), (bias, residual):
            with poisoned_memory():
                output = conv(features, weight[:, None], *addends, layer, Epilogue(activation))
            expected = ACTIVATIONS[activation](products + sum(x.double() for x in addends if x is not None))
            assert_rounded(output, expected, 1e-5 * (activation in ("silu", "gelu")))


@pytest.mark.sanitizer
@precisions
@pytest.mark.parametrize("shape", [(1, 1, 1), (130, 72, 259), (200, 512, 128)], ids=str)
def test_briefly(shape, precision, device, kernel):
    with native.force(kernel):
        check_layer(shape, precision, device)


@pytest.mark.sanitizer
def test_stages_pass_from_one_warpgroup_to_another(device, kernel):
    with native.force(kernel):
        check_layer((1100, 320, 4096), "fp16", device, ["none"])


@precisions
@pytest.mark.parametrize("inputs", [5, 64, 100, 192, 256, 300, 384, 448, 512])
def test_each_length_of_sum(inputs, precision, device, kernel):
    rows = 60_001 if kernel else 601
    with native.force(kernel):
        check_layer((rows, inputs, 200 + inputs), precision, device, ["relu", "silu"])


def test_a_large_layer_takes_the_kernel_unasked(device, kernel, capfd):
    _core.print_plans(True)
    try:
        check_layer((4_400_000 if kernel else 4400, 40, 72), "fp16", device, ["none"])
    finally:
        _core.print_plans(False)
    assert (POINTWISE in capfd.readouterr().err) == bool(kernel)


def test_rows_that_are_not_finite_spoil_no_others(device, kernel):
    features, weight, *_ = operands(300, 72, 136, device, "fp16")
    features[1::2] = torch.nan
    with native.force(kernel):
        output = conv(features, weight[:, None], None, None, Layer(_core.identity_map(features)), Epilogue())
    assert output[1::2].isnan().all()
    assert_rounded(output[::2], features[::2].double() @ weight.double().T)


@precisions
@pytest.mark.parametrize("training", [False, True], ids=["folded", "statistics"])
@pytest.mark.parametrize("rows", [pytest.param(300, marks=pytest.mark.sanitizer), 40_001])
def test_batch_norm(rows, training, precision, device, kernel):
    features, weight, bias, _ = operands(rows, 96, 264, device, precision)
    sums = features.double() @ weight.double().T + bias
    running = [*torch.rand(2, 264, device=device) + 0.5]
    if training:
        sums = sums.to(features.dtype).double()
    mean, variance = (sums.mean(0), sums.var(0, correction=0)) if training else (x.double() for x in running)
    run = BlockRun(1, [Step(0, None, 1, "auto", training, 1.0, 0.01, Epilogue())])
    with native.force(kernel, 1), poisoned_memory():
        output = run([None], [*running, None], features, weight.T.contiguous(), bias, None, None)
    assert_rounded(output, (sums - mean) / (variance + 0.01).sqrt(), 1e-4)
    torch.testing.assert_close(running[0].double(), mean, rtol=1e-6, atol=1e-6)
