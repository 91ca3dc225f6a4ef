"""Convolution problems with known answers, and how closely each precision must meet them."""

import contextlib
import dataclasses
import functools
import math
from typing import NamedTuple

import torch

import tapconv
from tapconv import _reference
from tapconv import functional as F
from tapconv.backends import native

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() and native.cuda_architectures() else ["cpu"]
PRECISIONS = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "tf32": torch.float32,
    "fp32": torch.float32,
    "fp64": torch.float64,
}


@dataclasses.dataclass(frozen=True)
class Case:
    rows: int
    inputs: int
    outputs: int
    kernel: tuple = (3, 3, 3)
    dilation: int | tuple = 1
    distinct: int | None = None  # How many different sites the rows lie on, if not one each.
    seed: int = 0

    def __str__(self):
        name = f"{self.rows}x{self.inputs}to{self.outputs}_k{'x'.join(map(str, self.kernel))}"
        if self.dilation != 1:
            name += "_d" + "x".join(map(str, torch.tensor(self.dilation).view(-1).tolist()))
        return name if self.distinct is None else f"{name}_on{self.distinct}"


class Operands(NamedTuple):
    features: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor
    output_grad: torch.Tensor


class Results(NamedTuple):
    output: torch.Tensor
    input_grad: torch.Tensor
    weight_grad: torch.Tensor
    bias_grad: torch.Tensor


def make_sites(rows, dimensions=3, distinct=None, seed=0):
    """Shuffled int32 coordinates and their grid, with unequal extents so that no two axes can be confused.

    Uniformly random sites would have almost no neighbours. Sample 0 goes from nearly empty to solid, and sample 1 is a
    stack of sheets, so some tiles need every tap and others few.
    """
    generator = torch.Generator().manual_seed(seed)
    distinct = rows if distinct is None else distinct
    side = round((1.2 * distinct) ** (1 / dimensions) - (dimensions - 1) / 2 + 0.5)
    grid = tuple(max(side, 1) + axis for axis in range(dimensions))
    cells = torch.cartesian_prod(*map(torch.arange, (2, *grid)))
    ramp = ((cells[:, 1] + 1) / grid[0]) ** 2
    sheets = (cells[:, -1] % 4 == 0) + 0.001
    priority = torch.where(cells[:, 0] == 0, ramp, sheets) / torch.empty(len(cells)).exponential_(generator=generator)
    chosen = priority.topk(distinct).indices
    chosen = torch.cat([chosen, chosen[torch.randint(max(distinct, 1), (rows - distinct,), generator=generator)]])
    return cells[chosen[torch.randperm(rows, generator=generator)]].int(), grid


def differentiate(function, operands):
    """The results of `function(features, weight, bias)`."""
    leaves = [operand.detach().requires_grad_() for operand in operands[:3]]
    output = function(*leaves)
    return Results(output.detach(), *torch.autograd.grad(output, leaves, operands.output_grad.to(output.dtype)))


@contextlib.contextmanager
def poisoned_memory():
    """PyTorch's deterministic mode fills new tensors with NaN, and the library's scratch bytes with 0xFF: also NaN."""
    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(previous)


@contextlib.contextmanager
def tf32(allowed):
    previous = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = previous


class Problem:
    """A case with operands on a device: normal numbers rounded to `dtype`, or small integers if that is None."""

    def __init__(self, case, device, dtype=None):
        self.case = case
        self.exact = dtype is None
        coords, self.grid = make_sites(case.rows, len(case.kernel), case.distinct, case.seed)
        self.coords = coords.to(device)

        generator = torch.Generator(device).manual_seed(case.seed)

        def draw(*shape):
            if self.exact:
                return torch.randint(-2, 3, shape, generator=generator, device=device, dtype=torch.float32)
            return torch.randn(shape, generator=generator, device=device, dtype=torch.float64).to(dtype)

        self.operands = Operands(
            features=draw(case.rows, case.inputs),
            weight=draw(case.outputs, *case.kernel, case.inputs),
            bias=draw(case.outputs),
            output_grad=draw(case.rows, case.outputs),
        )

    def reference(self, operands):
        def convolve(features, weight, bias):
            return _reference.submanifold_conv(features, self.coords, self.grid, weight, bias, self.case.dilation)

        return differentiate(convolve, Operands(*(operand.double() for operand in operands)))

    @functools.cached_property
    def expected(self):
        return self.reference(self.operands)

    @functools.cached_property
    def magnitudes(self):
        """For each result, the sum of its terms' absolute values: the scale of its rounding errors."""
        return self.reference([operand.abs() for operand in self.operands])

    def tensor(self, features=None):
        """On new sites, which have no maps yet."""
        features = self.operands.features if features is None else features
        return tapconv.SparseTensor(features, self.coords.to(features.device), self.grid, check=False)

    def convolve(self, features, weight, bias, algorithm="auto"):
        return F.submanifold_conv(self.tensor(features), weight, bias, self.case.dilation, algorithm=algorithm).features

    def solve(self, precision="fp32", algorithm="auto", device=None):
        operands = Operands(*(operand.to(device, PRECISIONS[precision]) for operand in self.operands))
        with tf32(precision == "tf32"), poisoned_memory():
            return differentiate(functools.partial(self.convolve, algorithm=algorithm), operands)

    def check(self, results, precision="fp32"):
        """Compares every element of every result, and reports all the results that are wrong."""
        taps = math.prod(self.case.kernel)
        terms = Results(taps * self.case.inputs, taps * self.case.outputs, self.case.rows, self.case.rows)
        faults = []
        for index, (name, actual) in enumerate(results._asdict().items()):
            expected = self.expected[index]
            assert (actual.shape, actual.dtype) == (expected.shape, PRECISIONS[precision]), name
            if self.exact:  # Every partial sum is an integer that float32 holds, so only the last rounding remains.
                expected, bound = expected.to(actual.dtype).double(), 0
            else:
                bound = error_bound(precision, expected, self.magnitudes[index], terms[index])
            faults += describe_faults(name, actual.to(expected.device), expected, bound)
        assert not faults, "\n".join([f"{self.case}, {precision}, {'integers' if self.exact else 'normals'}:", *faults])


def error_bound(precision, expected, magnitude, terms):
    """How far a sum of `terms` products with random signs may lie from `expected`.

    Rounded to nearest, such a sum errs by under one unit roundoff times `magnitude` in standard deviation, however long
    it is. Sixteen leave room for the tail, and are 1000 times less than what TF32 may lose. Tensor cores truncate their
    sums instead, which adds a bias that grows as the root of the length.
    """
    if precision == "fp64":
        return 2 * 16 * 2.0**-53 * magnitude  # The reference errs as much.
    if precision == "fp32":
        return 16 * 2.0**-24 * magnitude
    summation = (16 + math.sqrt(terms)) * 2.0**-24
    if precision == "tf32":
        return (summation + 2 * 2.0**-10) * magnitude  # Each factor is cut to 10 bits.
    info = torch.finfo(PRECISIONS[precision])
    return summation * magnitude + info.eps / 2 * expected.abs().clamp(min=info.smallest_normal)  # One rounding.


def describe_faults(name, actual, expected, bound):
    wrong = ~((actual - expected).abs() <= bound)  # NaN is wrong too.
    if not wrong.any():
        return []
    places = wrong.nonzero()
    first = tuple(places[0].tolist())
    spans = ", ".join(f"{axis.min()}..{axis.max()}" for axis in places.cpu().T)
    allowed = bound[first].item() if torch.is_tensor(bound) else bound
    return [
        f"{name} {list(actual.shape)}: {len(places)} wrong, {actual.isnan().sum()} of them NaN, within [{spans}]; "
        f"{list(first)} is {actual[first].item():.9g}, not {expected[first].item():.9g} +- {allowed:.3g}"
    ]


def assert_same_bits(actual, expected):
    for name, left, right in zip(Results._fields, actual, expected, strict=True):
        assert left.dtype == right.dtype, name
        assert torch.equal(left, right), describe_faults(name, left.double(), right.double(), 0)


# The reference costs far more than the operation, so tests that share a problem are run next to each other.
problem = functools.lru_cache(maxsize=12)(Problem)


def check_case(case, device, precision, algorithm="auto"):
    """The forward pass and all three gradients: exactly on small integers, and within bounds on normal numbers."""
    for dtype in None, PRECISIONS[precision]:
        instance = problem(case, device, dtype)
        instance.check(instance.solve(precision, algorithm), precision)
