"""Random calls: each is refused once one argument is spoilt, and then meets float64 as it was drawn.

A seed decides the geometry, the precision, the kernel and how every operand lies in memory. `--cases N` runs the seeds
below N, and a seed gives the same call whatever N is.
"""

import dataclasses
import itertools
import math
import random
import re
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

import dense_problems
import problems
import tapconv
from dense_problems import Arena, assert_no_faults, cudnn
from problems import ALGORITHMS, PRECISIONS, Operands, describe_faults, differentiate, error_bound
from tapconv import functional as F
from tapconv._backends import native


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("cases")))


class Draw(random.Random):
    """The choices of one case."""

    def __new__(cls, seed, device):
        return super().__new__(cls, seed)  # Before Python 3.11 it would be given both arguments.

    def __init__(self, seed, device):
        super().__init__(seed)
        self.device = device
        self.precision = self.choice(list(PRECISIONS))
        self.dtype = PRECISIONS[self.precision]
        self.rounding = self.choice([None, None, self.dtype])  # None asks for small integers.

    def placed(self, values):
        """On the device, between NaNs: contiguous, or with its axes in any order, gaps and a poor alignment."""
        order, strides, span = list(reversed(range(values.ndim))), [0] * values.ndim, 1
        if self.random() < 0.5:
            self.shuffle(order)
        gaps = self.random() < 0.3
        for axis in order:
            strides[axis] = span + (self.choice([0, 0, 1, 8]) if gaps else 0)
            span = strides[axis] * max(values.shape[axis], 1)
        array = Arena(self.dtype, self.device).strided(values.shape, strides, self.choice([0, 0, 0, 1, 2, 4]))
        return array.copy_(values)

    def coords(self, coords):
        coords = coords.to(self.device, self.choice([torch.int32, torch.int64]))
        return self.choice([coords, coords.T.contiguous().T])

    def bad_tensor(self, tensor):
        other_dtype = torch.float16 if tensor.dtype is torch.float64 else torch.float64
        elsewhere = self.choice(["meta", "cpu"]) if tensor.is_cuda else "meta"
        casts = other_dtype, torch.int32, torch.uint8, torch.complex64, elsewhere
        return self.choice([1.0, "tensor", [tensor], tensor.sum(), tensor[None, None], tensor.to(self.choice(casts))])

    def bad_number(self, least):
        return self.choice([least - 1, -(2**70), 2**31, 2**32 + 1, 2**63 - 1, 2**63, 2**70, 1.5, math.nan, "1", {}])

    def bad_axes(self, dimensions, least):
        one_axis = [least] * dimensions
        one_axis[self.randrange(dimensions)] = self.bad_number(least)
        return self.choice([self.bad_number(least), None, one_axis, tuple(one_axis), (1,) * (dimensions + 1)])


class Call(NamedTuple):
    function: Callable
    arguments: dict
    spoilt: dict  # For each argument, a value that must be refused.
    check: Callable


def check_layer(draw, instance, convolve):
    """`convolve` takes the features, the weight and the bias."""
    instance.check(differentiate(convolve, Operands(*map(draw.placed, instance.operands))), draw.precision)


def sparse_problem(draw):
    dimensions = draw.randint(1, 4)
    fixed = {"transposed": draw.random() < 0.4, "onto": draw.choice([None, None, 0, 30, 300])}
    case = problems.random_case(draw.getrandbits(32), dimensions, **fixed)
    width = draw.choice([draw.randint(1, 70), 8 * draw.randint(1, 9)])
    shapes = {}, {"groups": 1, "inputs": width}, {"groups": 1, "outputs": width}
    case = dataclasses.replace(case, **draw.choice([*shapes, dict.fromkeys(["inputs", "outputs", "groups"], width)]))
    if draw.random() < 0.4:
        odd = tuple(size | 1 for size in case.kernel)
        case = dataclasses.replace(case, kernel=odd, stride=None, padding=0, transposed=False, onto=None)
    if draw.random() < 0.03:
        case = dataclasses.replace(case, rows=0, distinct=None, onto_repeats=0)
    if case.onto == 0:
        case = dataclasses.replace(case, onto_repeats=0)

    coords, grid = problems.make_sites(case.rows, dimensions, case.distinct, case.seed)
    farthest = draw.choice([0, 0, 100, 2 ** min(28, 52 // dimensions)])
    shift = [draw.randint(0, farthest) for _ in grid]
    sites = coords + coords.new_tensor([0, *shift]), tuple(map(sum, zip(grid, shift, strict=True)))
    return problems.Problem(case, "cpu", draw.rounding, sites)


def sparse_call(draw):
    instance = sparse_problem(draw)
    case, dimensions = instance.case, len(instance.grid)
    features, weight, bias, _ = map(draw.placed, instance.operands)
    arguments = {
        "features": features,
        "coords": draw.coords(instance.coords),
        "spatial_shape": instance.grid,
        "batch_size": draw.choice([None, 2, 3]),
        "weight": weight,
        "bias": bias,
        "dilation": case.dilation,
        "groups": case.groups,
        "algorithm": draw.choice(ALGORITHMS),
    }
    spoilt = {
        **{name: draw.bad_tensor(arguments[name]) for name in ("features", "weight", "bias")},
        "coords": draw.choice(
            [None, arguments["coords"].float(), arguments["coords"][:, 1:], arguments["coords"].sum()]
        ),
        "spatial_shape": draw.choice([(), 5, [draw.bad_number(1)] * dimensions]),
        "batch_size": draw.choice([-1, 2**31 + 1, 2**63, 2**70, 2.0, "2"]),
        "dilation": draw.bad_axes(dimensions, 1),
        "groups": draw.choice([draw.bad_number(1), None, float(case.groups), case.inputs + 1]),
        "algorithm": draw.choice(["", "fastest", None, 1, ["auto"]]),
    }
    layer, check = F.submanifold_conv, draw.random() < 0.5
    if case.stride is not None:
        layer = F.sparse_conv_transpose if case.transposed else F.sparse_conv
        onto = None if case.onto is None else tapconv.Sites(draw.coords(instance.output.coords), instance.output.grid)
        arguments |= {"stride": case.stride, "padding": case.padding, "sites": onto}
        spoilt |= {"stride": draw.bad_axes(dimensions, 1), "padding": draw.bad_axes(dimensions, 0), "sites": features}

    def function(features, coords, spatial_shape, batch_size, **options):
        return layer(tapconv.SparseTensor(features, coords, spatial_shape, batch_size, check), **options)

    def convolve(features, weight, bias):
        y = function(**arguments | {"features": features, "weight": weight, "bias": bias})
        assert y.spatial_shape == instance.output.grid, case
        assert torch.equal(y.coords.cpu(), instance.output.coords), f"{case}: the sites or their order are wrong"
        return y.features

    return Call(function, arguments, spoilt, lambda: check_layer(draw, instance, convolve))


def dense_call(draw):
    case = dense_problems.random_case(draw.getrandbits(32))
    instance = dense_problems.Problem(case, draw.rounding)
    tensors = dict(zip(["input", "weight", "bias"], map(draw.placed, instance.operands), strict=False))
    arguments = tensors | dict(zip(["stride", "padding", "dilation", "groups"], case.arguments, strict=True))
    spoilt = {
        **{name: draw.bad_tensor(tensor) for name, tensor in tensors.items()},
        "stride": draw.bad_axes(case.dimensions, 1),
        "padding": draw.bad_axes(case.dimensions, 0),
        "dilation": draw.bad_axes(case.dimensions, 1),
        "groups": draw.choice([draw.bad_number(1), None, case.input[1] + 1]),
    }
    return Call(
        getattr(F, f"conv{case.dimensions}d"), arguments, spoilt, lambda: check_layer(draw, instance, case.ours)
    )


def tiled_call(draw):
    def extent():
        return draw.choice([draw.randint(0, 3), draw.randint(4, 140), 8 * draw.randint(1, 17)])

    def matrix(rows, columns):
        shape = sum(rows), sum(columns)
        return (torch.randn(shape).to(draw.dtype) if draw.rounding else torch.randint(-2, 3, shape)).double()

    def tiles(values, rows, columns):
        return [[draw.placed(tile) for tile in row.split(columns, dim=1)] for row in values.split(rows)]

    def spoil(grid):
        grid = [list(row) for row in grid]
        row = draw.choice(grid)
        row[0] = draw.bad_tensor(row[0])
        return draw.choice([grid, grid, grid, [], [*grid, []], 0])

    def faults(name, grid, left, right):
        actual, expected = torch.cat([torch.cat(row, dim=1) for row in grid]).detach().cpu(), left @ right
        assert (actual.shape, actual.dtype) == (expected.shape, draw.dtype)
        if not draw.rounding:
            return describe_faults(name, actual, expected.to(draw.dtype).double(), 0)
        bound = error_bound(draw.precision, expected, left.abs() @ right.abs(), len(right))
        return describe_faults(name, actual, expected, bound)

    m, n, k = ([extent() for _ in range(draw.randint(1, 4))] for _ in range(3))
    a, b, c_grad = matrix(m, k), matrix(k, n), matrix(m, n)
    arguments = {"a": tiles(a, m, k), "b": tiles(b, k, n)}
    if draw.random() < 0.3:
        arguments["out"] = tiles(torch.full_like(c_grad, math.nan), m, n)

    def check():
        if "out" in arguments:
            F.tiled_matmul(**arguments)
            return assert_no_faults(faults("out", arguments["out"], a, b))
        for tile in itertools.chain(*arguments["a"], *arguments["b"]):
            tile.requires_grad_()
        c = F.tiled_matmul(**arguments)
        torch.autograd.backward([*itertools.chain(*c)], [*itertools.chain(*tiles(c_grad, m, n))])
        a_grad, b_grad = ([[tile.grad for tile in row] for row in grid] for grid in arguments.values())
        return assert_no_faults(
            faults("c", c, a, b) + faults("a_grad", a_grad, c_grad, b.T) + faults("b_grad", b_grad, a.T, c_grad)
        )

    return Call(F.tiled_matmul, arguments, {name: spoil(grid) for name, grid in arguments.items()}, check)


# What messages may call an argument, where that is not only its name.
NAMES = {
    "features": "features|input",
    "input": "input|meta",
    "spatial_shape": "spatial_shape|grid",
    "padding": "padding|padded",
    "a": r"\ba\b|meta",
    "b": r"\bb\b",
}


def refusal(call, name, value):
    try:
        call.function(**call.arguments | {name: value})
    except (TypeError, ValueError) as error:
        return str(error)
    pytest.fail(f"{name}={value!r} was accepted")


def test_random_call(seed, device):
    torch.manual_seed(seed)
    draw = Draw(seed, device)
    call = (sparse_call, sparse_call, dense_call, tiled_call)[seed % 4](draw)
    for name, value in call.spoilt.items():
        message = refusal(call, name, value)
        assert re.search(NAMES.get(name, name), message), f"{name}={value!r}: {message}"
        assert "incompatible function arguments" not in message

    kernel, splits = draw.choice(["", draw.choice(native.kernel_names(device))]), draw.choice([0, 0, 0, 1, 2, 5])
    fast = draw.precision == "tf32"
    with native.force(kernel, splits), problems.tf32(fast), cudnn(allow_tf32=fast), problems.poisoned_memory():
        call.check()
