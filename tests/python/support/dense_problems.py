"""Dense convolutions with known answers, and arrays laid out in every way that the library accepts."""

import contextlib
import dataclasses
import functools
import math
import random
import warnings
from typing import NamedTuple

import torch

from problems import PRECISIONS, Operands, Results, describe_faults, differentiate, error_bound, poisoned_memory
from tapconv import _core
from tapconv import functional as F
from tapconv._ops.dense_layer import layer_for

GUARD = 64  # Elements of NaN on both sides of a placed array. That many keep the allocation's alignment.


@dataclasses.dataclass(frozen=True)
class Case:
    input: tuple  # samples, channels, *grid
    outputs: int
    kernel: int | tuple
    stride: int | tuple = 1
    padding: int | tuple | str = 0
    dilation: int | tuple = 1
    groups: int = 1

    def __str__(self):
        def spell(value):
            return "x".join(map(str, value)) if isinstance(value, tuple) else value

        name = f"{spell(self.input)}to{self.outputs}_k{spell(self.kernel)}"
        for field in dataclasses.fields(self)[3:]:
            if (value := getattr(self, field.name)) != field.default:
                name += f"_{field.name[0]}{spell(value)}"
        return name

    @property
    def dimensions(self):
        return len(self.input) - 2

    @property
    def weight(self):
        kernel = self.kernel if isinstance(self.kernel, tuple) else (self.kernel,) * self.dimensions
        return (self.outputs, self.input[1] // self.groups, *kernel)

    @property
    def arguments(self):
        return self.stride, self.padding, self.dilation, self.groups

    @functools.cached_property
    def output(self):
        return tuple(self.theirs(*(torch.zeros(shape) for shape in [(0, *self.input[1:]), self.weight])).shape[1:])

    @property
    def products(self):
        return self.input[0] * math.prod(self.output) * math.prod(self.weight[1:])

    def ours(self, input, weight, bias=None, **options):
        return getattr(F, f"conv{self.dimensions}d")(input, weight, bias, *self.arguments, **options)

    def theirs(self, input, weight, bias=None):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using padding='same'")
            return getattr(torch.nn.functional, f"conv{self.dimensions}d")(input, weight, bias, *self.arguments)


class Placement(NamedTuple):
    """How the arrays of a problem lie in memory."""

    # "f" or "l", for channels first or last: of the input, weight and output, and then of their three gradients.
    layouts: str = "ffffff"
    offsets: str = "000000"  # By how many elements each is off its alignment. The bias follows the weight.

    def __str__(self):
        return f"{self.layouts}+{self.offsets}"


FIRST, LAST = Placement(), Placement("llllll")
UNALIGNED = Placement("ffffff", "111111"), Placement("llllll", "111111")


def random_placement(seed):
    choose = random.Random(seed)
    layouts = choose.choice(["ffffff", "llllll", *("".join(choose.choices("fl", k=6)) for _ in range(2))])
    return Placement(layouts, choose.choice(["000000", "000000", "111111", "".join(choose.choices("01", k=6))]))


def random_case(seed):
    choose = random.Random(seed)
    dimensions = 1 + seed % 3

    def per_axis(*values):
        return tuple(choose.choice(values) for _ in range(dimensions))

    def width():
        return choose.choice([choose.randint(1, 7), choose.randint(9, 40), 8, 16, 32, 64, 72])

    groups, inputs, outputs = choose.choice(
        [
            *((1, width(), width()) for _ in range(3)),
            (choose.randint(2, 3), width(), width()),
            (choose.choice([5, 8, 16]), choose.choice([2, 3, 4, 8]), choose.choice([1, 2, 4, 5, 8])),
            (width(), 1, 1),
            (width(), 1, choose.randint(1, 3)),
        ]
    )
    kernel = per_axis(1, 2, 3, 3, *(3, 4, 5, 7)[: 6 - 2 * dimensions])
    stride, dilation = (choose.choice([(1,) * dimensions, per_axis(1, 2, 2, 3)]) for _ in range(2))
    padding = per_axis(0, 0, 1, 1, 2, 3)
    grid = per_axis(*range(1, (200, 20, 8)[dimensions - 1]), *[8, 16] * (4 - dimensions))
    grid = [max(size, (k - 1) * d + 1 - 2 * p) for size, k, d, p in zip(grid, kernel, dilation, padding, strict=True)]
    if max(stride) == 1 and choose.random() < 0.4:
        padding = "same"
    shape = (choose.randint(1, 3), groups * inputs, *grid)
    return Case(shape, groups * outputs, kernel, stride, padding, dilation, groups)


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


class Arena:
    """Hands out arrays that are full of NaN and surrounded by it, which exposes stray reads and writes."""

    def __init__(self, dtype, device):
        self.dtype, self.device = dtype, device
        self._blocks = []

    def strided(self, shape, strides, offset=0):
        span = 1 + sum(max(extent - 1, 0) * stride for extent, stride in zip(shape, strides, strict=True))
        memory = torch.full((offset + span + 2 * GUARD,), math.nan, dtype=self.dtype, device=self.device)
        self._blocks.append((memory, array := memory.as_strided(shape, strides, GUARD + offset)))
        return array

    def packed(self, shape, layout="f", offset=0):
        if layout == "l":
            return self.packed((shape[0], *shape[2:], shape[1]), "f", offset).movedim(-1, 1)
        return self.strided(shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))], int(offset))

    def stray_writes(self):
        """How many elements outside the arrays were written. This wipes the arrays."""
        for _, array in self._blocks:
            array.fill_(math.nan)
        return int((~torch.cat([memory for memory, _ in self._blocks]).isnan()).sum())


@contextlib.contextmanager
def cudnn(**switches):
    previous = {name: getattr(torch.backends.cudnn, name) for name in switches}
    for name, value in switches.items():
        setattr(torch.backends.cudnn, name, value)
    try:
        yield
    finally:
        for name, value in previous.items():
            setattr(torch.backends.cudnn, name, value)


class Problem:
    """A case with operands: normal numbers rounded to `dtype`, or small integers if that is None.

    `device` holds the operands and works out the answers. The library may be run on any other.
    """

    def __init__(self, case, dtype=None, device="cpu"):
        self.case, self.exact = case, dtype is None
        options = {"generator": torch.Generator(device).manual_seed(0), "device": device}

        def draw(shape):
            if self.exact:
                return torch.randint(-2, 3, shape, dtype=torch.float32, **options)
            return torch.randn(shape, dtype=torch.float64, **options).to(dtype)

        self.operands = Operands(*map(draw, [case.input, case.weight, (case.outputs,), (case.input[0], *case.output)]))

    def reference(self, operands):
        with cudnn(enabled=False):  # Its transforms would not be exact on integers.
            return differentiate(self.case.theirs, Operands(*(operand.double() for operand in operands)))

    @functools.cached_property
    def expected(self):
        return self.reference(self.operands)

    @functools.cached_property
    def magnitudes(self):
        return self.reference([operand.abs() for operand in self.operands])

    def on(self, device, precision):
        return Operands(*(operand.to(device, PRECISIONS[precision]) for operand in self.operands))

    def solve(self, device, precision, placement=FIRST, kernel="", splits=0, wanted=(True, True, True)):
        """The results, and a description of the call. It goes to the bindings, so that results can be placed too."""
        arena = Arena(PRECISIONS[precision], device)
        values = self.on(device, precision)
        shapes = [values.features.shape, values.weight.shape, values.output_grad.shape] * 2
        input, weight, output, *grads, output_grad = map(arena.packed, shapes, *placement)
        bias, bias_grad = (arena.packed(values.bias.shape, "f", placement.offsets[index]) for index in (1, 4))
        for array, value in zip([input, weight, bias, output_grad], values, strict=True):
            array.copy_(value)
        grads = [grad if wish else None for grad, wish in zip([*grads, bias_grad], wanted, strict=True)]

        options = layer_for(input, weight, *self.case.arguments).geometry, (precision == "tf32", kernel, splits)
        kind, chosen, *_ = _core.plan_dense_conv(input, weight, bias, output, *options)
        label = f"{placement}, forced {kernel!r} with {splits} splits, forward {kind.name} on {chosen}"
        with poisoned_memory():
            _core.dense_conv(input, weight, bias, None, output, options[0], ("none", 0), options[1])
            factors = input if wanted[1] else None, weight if wanted[0] else None
            _core.dense_conv_grads(*factors, output_grad, *grads, *options)
        results = Results(*(None if result is None else result.clone() for result in [output, *grads]))
        assert not (stray := arena.stray_writes()), f"{self.case}, {precision}, {label}: {stray} stray writes"
        return results, label

    def faults(self, results, precision, label=""):
        """Compares every element of every result that is there, and describes each result that is wrong."""
        case = self.case
        taps, cells = math.prod(case.weight[2:]), case.input[0] * math.prod(case.output[1:])
        terms = Results(taps * case.weight[1], taps * case.outputs // case.groups, cells, cells)
        faults = []
        for index, (name, actual) in enumerate(results._asdict().items()):
            if actual is None:
                continue
            expected = self.expected[index]
            assert (actual.shape, actual.dtype) == (expected.shape, PRECISIONS[precision]), f"{case}: {name}"
            if self.exact:  # Every partial sum is an integer that float32 holds, so only the last rounding remains.
                expected, bound = expected.to(actual.dtype).double(), 0
            else:
                bound = error_bound(precision, expected, self.magnitudes[index], terms[index])
            faults += describe_faults(name, actual.to(expected.device), expected, bound)
        numbers = "integers" if self.exact else "normals"
        return [f"{case}, {precision}, {numbers}, {label}: {fault}" for fault in faults]

    def check(self, results, precision, label=""):
        assert_no_faults(self.faults(results, precision, label))

    def trial(self, device, precision, *arguments, **options):
        """The faults of `solve`."""
        results, label = self.solve(device, precision, *arguments, **options)
        return self.faults(results, precision, label)


problem = functools.lru_cache(maxsize=64)(Problem)


def assert_no_faults(faults):
    assert not faults, "\n".join([f"{len(faults)} wrong results:", *faults[:12]])
