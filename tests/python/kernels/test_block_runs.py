"""Runs of blocks, and the copies of their weights, against definitions in float64."""

import itertools
import random

import pytest
import torch

import tapconv
from problems import DEVICES, KERNELS, forcing, make_sites, poisoned_memory
from tapconv import _core
from tapconv._backends import native
from tapconv._ops.block_run import BlockRun, Step
from tapconv._ops.conv import Layer, conv
from tapconv._ops.epilogue import NO_EPILOGUE, Epilogue
from tapconv._testing import reference

DOUBLE, EPS = torch.float64, 1e-3
ACTIVATIONS = {"none": lambda x: x, "relu": torch.relu, "silu": lambda x: x * x.sigmoid()}


def step(input, residual=None, activation="none", training=True, groups=1, algorithm="auto"):
    return Step(input, residual, groups, algorithm, training, 0.1, EPS, Epilogue(activation))


# The number of inputs, the steps, and which of them are pointwise.
RUNS = {
    "one": (1, [step(0, None, "relu")], []),
    "outer-residual": (2, [step(0, None, "silu"), step(2, 1, "relu")], []),
    "outer-residual-alone": (2, [step(0, 1)], []),
    "chain": (1, [step(0, 0, "silu"), step(1, 0, "relu", False), step(2, 1, "relu")], []),
    "projection": (1, [step(0, None, "relu"), step(0), step(1, 2, "relu"), step(3), step(4, 3, "relu")], [1]),
    "late-reader": (1, [step(0), step(0, 1, "silu"), step(1, 2), step(3, 1, "relu", False)], [3]),
    "no-addend": (1, [step(0, groups=2), step(1, 0), step(2, algorithm="explicit"), step(3, 2)], []),
    "inference": (1, [step(0, None, "relu", False), step(0, None, "none", False), step(1, 2, "silu", False)], [1]),
}


class Case:
    def __init__(self, name, device, rows=12, width=4, dtype=DOUBLE, parameter_dtype=DOUBLE):
        self.inputs, self.steps, self.pointwise = RUNS[name]
        self.run = BlockRun(self.inputs, self.steps)
        coords, grid = make_sites(rows)
        self.map = reference.submanifold_map(reference.Sites(coords, grid), (3, 3, 1), (1, 1, 1))
        built = tapconv.Sites(coords.to(device), grid)._submanifold_map((3, 3, 1), (1, 1, 1))
        self.maps = [None if index in self.pointwise else built for index in range(len(self.steps))]
        self.operands = [torch.randn(rows, width).to(device, dtype) for _ in range(self.inputs)]
        for map, block in zip(self.maps, self.steps, strict=True):
            weight = torch.randn((width, width) if map is None else (width, 3, 3, 1, width // block.groups))
            parameters = weight / width**0.5, *torch.rand(3, width) + 0.5
            self.operands += [parameter.to(dtype).to(device, parameter_dtype) for parameter in parameters]
        self.statistics = torch.ones(width, dtype=parameter_dtype, device=device)

    def __call__(self, *operands):
        buffers = [x for _ in self.steps for x in (self.statistics.clone(), self.statistics.clone(), None)]
        return self.run(self.maps, buffers, *operands)

    def defined(self, *operands):
        values, parameters = [x.cpu().double() for x in operands[: self.inputs]], iter(operands[self.inputs :])
        for map, block in zip(self.maps, self.steps, strict=True):
            weight, bias, scale, shift = (x.cpu().double() for x in itertools.islice(parameters, 4))
            x = values[block.input]
            if map is None:
                sums = x @ weight
            else:
                taps = torch.stack(
                    [torch.block_diag(*tap.chunk(block.groups)) for tap in weight.flatten(1, 3).unbind(1)]
                )
                sums = torch.zeros_like(x)
                for matrix, (rows, sources) in zip(taps, self.map.taps, strict=True):
                    sums = sums.index_add(0, rows, x[sources] @ matrix.T)
            sums = sums + bias
            mean, variance = (sums.mean(0), sums.var(0, correction=0)) if block.training else (1, 1)
            y = (sums - mean) / (variance + EPS) ** 0.5 * scale + shift
            values.append(
                ACTIVATIONS[block.epilogue.activation](y if block.residual is None else y + values[block.residual])
            )
        return values[-1].to(operands[0].device)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", RUNS)
def test_a_run_is_one_node_with_derivatives_of_every_order(name, seed, device):
    case = Case(name, device)
    operands = case.operands
    torch.testing.assert_close(case(*operands), case.defined(*operands), rtol=1e-10, atol=1e-10)
    wanted = random.Random(seed).sample(operands, max(len(operands) >> seed, 1))
    for operand in wanted:
        operand.requires_grad_()

    def derivatives(output):
        loss = output.sin().sum()
        with poisoned_memory():
            plain = torch.autograd.grad(loss, wanted, retain_graph=True)
        first = torch.autograd.grad(loss, wanted, create_graph=True)
        return output, plain, first, torch.autograd.grad(sum(grad.square().sum() for grad in first), wanted)

    output = case(*operands)
    assert {type(node).__name__ for node, _ in output.grad_fn.next_functions if node} == {"AccumulateGrad"}
    torch.testing.assert_close(derivatives(output), derivatives(case.defined(*operands)), rtol=1e-8, atol=1e-8)


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [6, 32, 128, 256])
@pytest.mark.parametrize("name", ["late-reader", "no-addend", "inference"])
def test_16_bit_runs_with_float32_parameters(name, width, dtype, device):
    case = Case(name, device, 700, width, dtype, torch.float32)
    operands = [operand.requires_grad_() for operand in case.operands]
    output, expected = case(*operands), case.defined(*operands)
    with torch.no_grad():
        unrecorded = case(*operands)
    grad = (torch.randn_like(expected) * (expected > 0.25)).to(dtype)  # Clear of the last ReLU's kink.
    with poisoned_memory():
        grads = torch.autograd.grad(output, operands, grad)
    references = torch.autograd.grad(expected, operands, grad.double())
    assert [x.dtype for x in grads] == [x.dtype for x in operands]
    # A rounding may take an argument of an inner ReLU across its kink.
    error = torch.finfo(dtype).eps ** (0.5 if name == "inference" else 1) * 4
    for actual, wanted in zip([output, unrecorded, *grads], [expected, expected, *references], strict=True):
        assert (actual - wanted).norm() <= error * max(wanted.norm(), grad.double().norm())


def check_statistics(device, dtype, rows, width, groups=1):
    """A training block's norm, against the float64 one of what its convolution gives alone."""
    coords, grid = make_sites(rows)
    map = tapconv.Sites(coords.to(device), grid)._submanifold_map((3, 3, 1), (1, 1, 1))
    input = torch.randn(rows, 16).to(device, dtype)
    weight, bias = (torch.randn(width, 3, 3, 1, 16 // groups) / 8).to(input), (torch.randn(width) * 3).to(input)
    sums = conv(input, weight, bias, None, Layer(map, groups), NO_EPILOGUE).cpu().double()

    def results():
        running = [*torch.zeros(2, width, device=device)]
        run = BlockRun(1, [step(0, groups=groups)._replace(momentum=1.0)])
        with poisoned_memory():
            output = run([map], [*running, None], input, weight, bias, None, None)
        return [x.cpu() for x in (output, *running)]

    output, *running = first = results()
    torch.testing.assert_close(results(), first, rtol=0, atol=0)
    torch.testing.assert_close(running[0].double(), sums.mean(0), rtol=1e-6, atol=1e-6)
    # Sums about zero may be off by as much as rounding to float16 adds to a variance.
    assert ((running[1] - sums.var(0)).abs() <= 1e-5 * sums.var(0) + 2.0**-21 * sums.mean(0) ** 2).all()
    expected = (sums - sums.mean(0)) / (sums.var(0, correction=0) + EPS).sqrt()
    torch.testing.assert_close(output.double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-4)


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("dtype", "width", "groups"), [(torch.float16, 16, 1), (torch.bfloat16, 29, 1), (torch.float16, 280, 2)]
)
@forcing(KERNELS)
def test_statistics_from_every_epilogue(dtype, width, groups, device, kernel):
    with native.force(kernel, 1):
        check_statistics(device, dtype, 1100, width, groups)


@pytest.mark.parametrize(("rows", "width"), [(1_100_001, 32), (400_001, 96)])
@pytest.mark.parametrize("device", DEVICES[1:])
def test_statistics_of_a_large_output(rows, width, device):
    check_statistics(device, torch.float16, rows, width)


def test_a_run_leaves_its_inputs_and_its_gradient_alone(device):
    case = Case("projection", device)
    operands = [operand.requires_grad_() for operand in case.operands]
    grad = torch.randn_like(operands[0])
    before = [x.detach().clone() for x in (grad, *operands)]
    output = case(*operands)
    first, second = (torch.autograd.grad(output, operands, grad, retain_graph=True) for _ in range(2))
    torch.testing.assert_close([first, [grad, *operands]], [second, before], rtol=0, atol=0)


@pytest.mark.sanitizer
@pytest.mark.parametrize("seed", range(40))
def test_rearranged_weights_are_pytorchs(seed, device):
    draw = random.Random(seed)
    shape = [draw.choice([1, 2, 3, 8, 13, 32]) for _ in range(draw.randint(1, 4))]
    source, target = draw.choices([torch.float16, torch.bfloat16, torch.float32], k=2) if seed % 8 else [DOUBLE] * 2
    weight = torch.randn(1 + torch.Size(shape).numel()).to(device, source)[1:].view(shape)
    view = weight.permute(draw.sample(range(len(shape)), len(shape)))
    with poisoned_memory():
        result = _core.rearranged(weight, view.shape, view.stride(), target)
    assert torch.equal(result, view.to(target))
    with pytest.raises(ValueError, match="cannot be read as"):
        _core.rearranged(weight, [2, *view.shape], [weight.numel(), *view.stride()], target)
