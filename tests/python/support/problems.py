"""Convolution problems with known answers, and how closely each precision must meet them."""

import contextlib
import dataclasses
import functools
import math
import operator
import random
import re
from typing import NamedTuple

import pytest
import torch

import tapconv
from tapconv import _core
from tapconv import functional as F
from tapconv._arguments import per_axis
from tapconv._backends import native
from tapconv._grid import Geometry
from tapconv._testing import reference

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() and _core.cuda_architectures() else ["cpu"]
KERNELS = [(device, name) for device in DEVICES for name in native.kernel_names(device)]
# A GPU's pipelines, within which the planner chooses, and the CPU's instruction sets.
FAMILIES = list(dict.fromkeys((device, name.split("/")[0]) for device, name in KERNELS))
CHAINING = [pair for pair in KERNELS if pair[1] == "sm90/128x256"]  # Its regrouped splits add to one set of sums.
ALGORITHMS = ["auto", "implicit", "masked", "implicit_split_k", "masked_split_k", "explicit"]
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
    groups: int = 1
    stride: int | tuple | None = None  # None for a submanifold layer, which ignores the next four.
    padding: int | tuple = 0
    transposed: bool = False
    onto: int | None = None  # The most different output sites to give the layer, if it is not to create them.
    onto_repeats: int = 0  # How many more rows lie on those.

    def __str__(self):
        name = f"{self.rows}x{self.inputs}to{self.outputs}_k{'x'.join(map(str, self.kernel))}"
        for field in dataclasses.fields(self)[4:]:
            if (value := getattr(self, field.name)) != field.default:
                name += f"_{field.name}" + ("" if value is True else "x".join(re.findall(r"\d+", str(value))))
        return name

    @property
    def geometry(self):
        steps = (
            per_axis(value, len(self.kernel), "", True) for value in (self.stride or 1, self.padding, self.dilation)
        )
        return Geometry(self.kernel, *steps, self.transposed)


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


def with_room(sites, geometry):
    """The sites in a grid that is large enough to have an output."""
    while min(extents := reference.output_grid(sites.grid, geometry)) < 1:
        sites = sites._replace(grid=tuple(size + (out < 1) for size, out in zip(sites.grid, extents, strict=True)))
    return sites


def choose_sites(case, reached):
    """Shuffled output sites for a layer: most from those that it reaches, the rest from anywhere."""
    generator = torch.Generator().manual_seed(case.seed)
    grid = reached.grid
    if case.transposed:  # The largest of the grids that the stride rounds to the input's.
        grid = tuple(extent + stride - 1 for extent, stride in zip(grid, case.geometry.stride, strict=True))
    anywhere = [torch.randint(extent, (case.onto // 4 + 1,), generator=generator) for extent in (2, *grid)]
    coords = torch.cat([reached.coords.cpu(), torch.stack(anywhere, dim=1).int()]).unique(dim=0)
    coords = coords[torch.randperm(len(coords), generator=generator)[: case.onto]]
    coords = torch.cat([coords, coords[torch.randint(max(len(coords), 1), (case.onto_repeats,), generator=generator)]])
    return reference.Sites(coords[torch.randperm(len(coords), generator=generator)].to(reached.coords.device), grid)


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

    def __init__(self, case, device, dtype=None, sites=None):
        self.case = case
        self.exact = dtype is None
        coords, grid = sites or make_sites(case.rows, len(case.kernel), case.distinct, case.seed)
        self.input = self.output = reference.Sites(coords.to(device), grid)
        if case.stride is not None:
            self.input = with_room(self.input, case.geometry)
            self.output = self.reached_sites() if case.onto is None else choose_sites(case, self.reached_sites())
        self.coords, self.grid = self.input

        generator = torch.Generator(device).manual_seed(case.seed)

        def draw(*shape):
            if self.exact:
                return torch.randint(-2, 3, shape, generator=generator, device=device, dtype=torch.float32)
            return torch.randn(shape, generator=generator, device=device, dtype=torch.float64).to(dtype)

        self.operands = Operands(
            features=draw(case.rows, case.inputs),
            weight=draw(case.outputs, *case.kernel, case.inputs // case.groups),
            bias=draw(case.outputs),
            output_grad=draw(len(self.output.coords), case.outputs),
        )

    def reached_sites(self):
        return reference.reached_sites(self.input, self.case.geometry)

    @functools.cached_property
    def map(self):
        if self.case.stride is None:
            return reference.submanifold_map(self.input, self.case.kernel, self.case.geometry.dilation)
        return reference.conv_map(self.input, self.output, self.case.geometry)

    def convolve_exactly(self, features, weight, bias):
        return reference.conv(self.map, features, weight, bias)

    def reference(self, operands):
        return differentiate(self.convolve_exactly, Operands(*(operand.double() for operand in operands)))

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

    def apply(self, x, weight, bias=None, algorithm="auto"):
        """The layer's output tensor."""
        case = self.case
        if case.stride is None:
            return F.submanifold_conv(x, weight, bias, case.dilation, case.groups, algorithm)
        coords, grid = self.output
        sites = None if case.onto is None else tapconv.Sites(coords.to(x.coords.device), grid, check=False)
        function = F.sparse_conv_transpose if case.transposed else F.sparse_conv
        return function(x, weight, bias, case.stride, case.padding, case.dilation, case.groups, sites, algorithm)

    def convolve(self, features, weight, bias, algorithm="auto"):
        y = self.apply(self.tensor(features), weight, bias, algorithm)
        if self.case.stride is not None:
            assert y.spatial_shape == self.output.grid
            assert torch.equal(y.coords.to(self.coords.device), self.output.coords), (
                "the sites or their order are wrong"
            )
        return y.features

    def solve(self, precision="fp32", algorithm="auto", device=None):
        operands = Operands(*(operand.to(device, PRECISIONS[precision]) for operand in self.operands))
        with tf32(precision == "tf32"), poisoned_memory():
            return differentiate(functools.partial(self.convolve, algorithm=algorithm), operands)

    def check(self, results, precision="fp32"):
        """Compares every element of every result, and reports all the results that are wrong."""
        case, rows = self.case, len(self.output.coords)
        taps = math.prod(case.kernel)
        terms = Results(taps * case.inputs // case.groups, taps * case.outputs // case.groups, rows, rows)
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


class DenseProblem(Problem):
    """Takes its sites and answers from PyTorch's dense convolutions, which exist in one to three dimensions.

    They cannot say what a repeated row's centre tap is, so a submanifold case must have distinct sites.
    """

    def reached_sites(self):
        ones = torch.ones((), dtype=torch.float64, device=self.input.coords.device)
        counts = self.dense_layer(ones.expand(self.case.rows, 1), ones.expand(1, *self.case.kernel, 1), None)
        return reference.Sites(counts[..., 0].nonzero().int(), tuple(counts.shape[1:-1]))

    def convolve_exactly(self, features, weight, bias):
        return self.dense_layer(features, weight, bias, self.output.grid)[self.output.coords.unbind(1)]

    def dense_layer(self, features, weight, bias, output_grid=None):
        """`[sample, *position, channel]`."""
        coords, grid = self.input
        lowest_rows = {tuple(site): row for row, site in reversed(list(enumerate(coords.tolist())))}
        rows = coords.new_tensor(list(lowest_rows.values()))
        dense = features.new_zeros((2, *grid, features.shape[1])).index_put(coords[rows].unbind(1), features[rows])

        kernel, stride, padding, dilation, transposed = geometry = self.case.geometry
        groups = features.shape[1] // weight.shape[-1]
        options = {"stride": stride, "padding": "same" if self.case.stride is None else padding, "dilation": dilation}
        weight = weight.movedim(-1, 1)
        if transposed:
            weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
            if output_grid is not None:
                options["output_padding"] = list(map(operator.sub, output_grid, reference.output_grid(grid, geometry)))
        function = getattr(torch.nn.functional, f"conv{'_transpose' if transposed else ''}{len(kernel)}d")
        return function(dense.movedim(-1, 1), weight.contiguous(), bias, groups=groups, **options).movedim(1, -1)


def random_case(seed, dimensions, **fixed):
    """A layer between two sets of sites, with every part of its geometry drawn for each axis."""
    choose = random.Random(seed)

    def per_axis(*values):
        return tuple(choose.choice(values) for _ in range(dimensions))

    rows = choose.choice([choose.randint(1, 40), choose.randint(100, 400)])
    groups = choose.choice([1, 1, 1, 2, 3])
    drawn = Case(
        rows,
        *(groups * choose.choice([choose.randint(1, 7), 8]) for _ in range(2)),
        kernel=per_axis(1, 2, 3, *(2, 3, 4, 5)[: 8 - 2 * dimensions]),
        dilation=per_axis(1, 1, 1, 2, 3),
        distinct=choose.choice([None, None, choose.randint(1, rows)]),
        seed=seed,
        groups=groups,
        stride=per_axis(1, 2, 2, 3),
        padding=per_axis(0, 0, 1, 1, 2, 3),
        onto_repeats=choose.choice([0, 0, 3, 100]),
    )
    return dataclasses.replace(drawn, **fixed)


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


def on_gpu(pairs):
    return [(device, name) for device, name in pairs if device == "cuda"]


def forcing(pairs):
    """Goes above the other parameters, so that it varies fastest and the references are reused."""
    return pytest.mark.parametrize(("device", "kernel"), pairs)


def cases(*values):
    return pytest.mark.parametrize("case", values, ids=str)


every_precision = pytest.mark.parametrize("precision", PRECISIONS)
