"""The fused norms against their definitions in float64: results, gradients and running statistics."""

import math

import pytest
import torch

from problems import poisoned_memory
from tapconv._ops.batch_norm import BatchNorm, batch_norm
from tapconv._ops.epilogue import NO_EPILOGUE, Epilogue
from tapconv._ops.layer_norm import layer_norm

HALF, BFLOAT, FLOAT, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64
EPS = 1e-3
ACTIVATIONS = {
    NO_EPILOGUE: lambda x: x,
    Epilogue("relu"): torch.relu,
    Epilogue("leaky_relu", 0.25): lambda x: x.where(x > 0, x / 4),
    Epilogue("silu"): lambda x: x * x.sigmoid(),
    Epilogue("gelu"): lambda x: x / 2 * (1 + (x / math.sqrt(2)).erf()),
    Epilogue("gelu_tanh"): lambda x: x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()),
}
SHAPES = [(2, 1), (33, 5), (1000, 16), (2500, 96), (257, 264), (70, 1100), (9, 2056)]


def draw(shape, dtype, device, mean=0, offset=0):
    """`offset` takes the tensor off its alignment."""
    values = (torch.randn(math.prod(shape) + offset, dtype=DOUBLE) + mean).to(device, dtype)
    return values[offset:].view(shape).requires_grad_()


def exact(*tensors):
    return [None if x is None else x.detach().to("cpu", DOUBLE, copy=True).requires_grad_() for x in tensors]


def normalized(x, axis, weight, bias, statistics=None):
    mean, variance = statistics or (x.mean(axis, keepdim=True), x.var(axis, correction=0, keepdim=True))
    return (x - mean) / (variance + EPS).sqrt() * (1 if weight is None else weight) + (0 if bias is None else bias)


def assert_rounded(actual, expected, size=1.0):
    """One rounding to the result's dtype, and a few in the sums' dtype of numbers as large as `size` or the largest."""
    info, sums = torch.finfo(actual.dtype), torch.finfo(torch.promote_types(actual.dtype, FLOAT))
    slack = 16 * sums.eps * max(size, expected.abs().max().item()) + info.smallest_normal * info.eps
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=info.eps / 2, atol=slack)


def check(output, operands, arguments, activation, references, size=1.0):
    """`arguments` are the exact ones of the activation. Where one is nearly zero, either side of a kink is right."""
    expected = activation(arguments)
    assert_rounded(output.detach(), expected.detach(), size)
    grad = (torch.randn_like(expected) * (arguments.abs() > 1e-4)).to(output.dtype).detach()
    pairs = [(x, reference) for x, reference in zip(operands, references, strict=True) if x is not None]
    with poisoned_memory():
        grads = torch.autograd.grad(output, [x for x, _ in pairs], grad.to(output.device))
    for actual, wanted in zip(grads, torch.autograd.grad(expected, [x for _, x in pairs], grad.double()), strict=True):
        assert_rounded(actual, wanted, size * 4 * (math.sqrt(len(output)) if actual.dim() == 1 else 1))


@pytest.mark.parametrize("shape", [*SHAPES, (12, 9000)], ids=str)  # The last has more blocks than a GPU runs at once.
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize(
    ("dtype", "wide"), [(HALF, FLOAT), (HALF, HALF), (BFLOAT, FLOAT), (FLOAT, FLOAT), (DOUBLE, DOUBLE)], ids=str
)
def test_batch_norm(dtype, wide, training, shape, device):
    channels = shape[1]
    for turn, (epilogue, activation) in enumerate(ACTIVATIONS.items(), channels + training):
        input = draw(shape, dtype, device, mean=1, offset=turn % 5 == 0)
        weight, bias = (None if turn % 6 == skip else draw([channels], wide, device, offset=1) for skip in (1, 2))
        residual = draw(shape, dtype, device) if (turn + turn // 6) % 2 else None
        mean, variance = (torch.rand(channels, dtype=wide, device=device) + 0.5 for _ in "mv")
        batches, momentum = torch.tensor(3, device=device), 0.25 if turn % 3 else None
        x, w, b, r, old_mean, old_variance = exact(input, weight, bias, residual, mean, variance)

        norm = BatchNorm(mean, variance, batches, training, momentum, EPS)
        with poisoned_memory():
            output = batch_norm(input, weight, bias, residual, norm, epilogue)
        arguments = normalized(x, 0, w, b, None if training else (old_mean, old_variance)) + (0 if r is None else r)
        size = 4 / (x.var(0, correction=0).min().item() + EPS) ** 0.5
        check(output, [input, weight, bias, residual], arguments, activation, [x, w, b, r], size)
        assert batches == 3 + training
        assert_rounded(mean, old_mean.lerp(x.mean(0), training / 4).detach())
        assert_rounded(variance, old_variance.lerp(x.var(0), training / 4).detach())


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    "dtypes",
    [(HALF, FLOAT, HALF), (HALF, HALF, FLOAT), (FLOAT, FLOAT, BFLOAT), (BFLOAT,) * 3, (FLOAT,) * 3, (DOUBLE,) * 3],
    ids=str,
)
def test_layer_norm(dtypes, shape, device):
    for turn, (epilogue, activation) in enumerate(ACTIVATIONS.items(), shape[1]):
        input = draw(shape, dtypes[0], device, mean=1)
        weight, bias = (
            None if turn % 6 == skip else draw(shape[1:], dtypes[1], device, offset=turn % 5 == 0) for skip in (1, 2)
        )
        x, w, b = exact(input, weight, bias)
        with poisoned_memory():
            output = layer_norm(input, weight, bias, EPS, epilogue, dtypes[2])
        assert output.dtype == dtypes[2]
        size = 4 / (x.var(1, correction=0).min().item() + EPS) ** 0.5
        check(output, [input, weight, bias], normalized(x, 1, w, b), activation, [x, w, b], size)


@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize(("shape", "dtype"), [((900_001, 8), FLOAT), ((170_001, 80), HALF)], ids=str)
def test_more_rows_than_shared_memory_keeps(shape, dtype, activation, device):
    operands = input, weight, _, residual = [
        draw(shape, dtype, device),
        draw(shape[1:], FLOAT, device),
        None,
        draw(shape, dtype, device),
    ]
    x, w, _, r = references = exact(*operands)
    norm, epilogue = BatchNorm(None, None, None, True, 0.1, EPS), Epilogue(activation)
    with poisoned_memory():
        output = batch_norm(input, weight, None, residual, norm, epilogue)
    check(output, operands, normalized(x, 0, w, None) + r, ACTIVATIONS[epilogue], references, 4)


@pytest.mark.parametrize("first_row", [3000.0, -1e5], ids=["like", "outlier"])
def test_a_large_mean_leaves_the_variance_its_digits(first_row, device):
    input = draw((300_000, 8), FLOAT, device, mean=3000).detach()
    input[0] = first_row
    mean, variance = torch.zeros(2, 8, device=device)
    batch_norm(input, None, None, None, BatchNorm(mean, variance, None, True, 1.0, EPS), NO_EPILOGUE)
    torch.testing.assert_close(mean.double(), input.double().mean(0), rtol=4 * 2.0**-24, atol=0)
    torch.testing.assert_close(variance.double(), input.double().var(0), rtol=3e-5, atol=0)


def test_nan_stays_in_its_channel_or_row(device):
    input = torch.randn(500, 16, device=device)
    input[7, 3] = math.nan
    relu, spoilt = Epilogue("relu"), input.isnan()
    by_channel = batch_norm(input, None, None, None, BatchNorm(None, None, None, True, 0.1, EPS), relu)
    assert torch.equal(by_channel.isnan(), spoilt.any(0, keepdim=True).expand_as(input))
    assert torch.equal(layer_norm(input, None, None, EPS, relu, HALF).isnan(), spoilt.any(1, True).expand_as(input))


def test_bits_repeat_on_any_number_of_threads(device):
    operands = draw((20_000, 24), FLOAT, device), draw([24], FLOAT, device), draw([24], FLOAT, device)

    def run(threads):
        torch.set_num_threads(threads)
        y = batch_norm(*operands, None, BatchNorm(None, None, None, True, 0.1, EPS), Epilogue("relu"))
        y = layer_norm(y, *operands[1:], EPS, Epilogue("silu"), FLOAT)
        return y, *torch.autograd.grad(y.square().sum(), operands)

    for other in [run(threads) for threads in (3, 2, 1)]:
        torch.testing.assert_close(other, run(1), rtol=0, atol=0)


def statistics(device, training):
    return BatchNorm(*torch.ones(2, 3, dtype=DOUBLE, device=device), None, training, 0.1, EPS)


def test_layer_norm_has_second_derivatives(device):
    operands = [draw(shape, DOUBLE, device) for shape in [(4, 5), [5], [5]]]
    assert torch.autograd.gradgradcheck(lambda *x: layer_norm(*x, EPS, Epilogue("silu"), DOUBLE), operands)


@pytest.mark.parametrize(
    ("rows", "channels", "dtype", "message"),
    [
        (1, 3, DOUBLE, "more than 1 value per channel when training"),
        (5, 4, DOUBLE, r"running_mean must have shape \[4\], not \[3\]"),
        (5, 3, FLOAT, "running_mean is float64, but input is float32"),
        (5, 3, torch.int32, "input must be float16, bfloat16, float32 or float64, not int32"),
    ],
)
def test_bad_arguments_are_refused(rows, channels, dtype, message, device):
    input = torch.ones(rows, channels, dtype=dtype, device=device)
    with pytest.raises(ValueError, match=message):
        batch_norm(input, None, None, None, statistics(device, True), NO_EPILOGUE)


@pytest.mark.sanitizer
@pytest.mark.parametrize("shape", [(0, 8), (700, 24), (300, 7), (5, 1160)], ids=str)
def test_briefly(shape, device):
    operands = draw(shape, HALF, device), draw(shape[1:], FLOAT, device), draw(shape[1:], FLOAT, device)
    y = batch_norm(*operands, operands[0], BatchNorm(None, None, None, True, 0.1, EPS), Epilogue("relu"))
    grads = torch.autograd.grad(layer_norm(y, *operands[1:], EPS, Epilogue("silu"), HALF).sum(), operands)
    assert all(grad.isfinite().all() for grad in grads)
