"""Arrays of more than 2^31 elements or bytes, at full size on a GPU.

Each test skips below the free memory that it states, so run this file by itself and in one process.
"""

import gc
import math

import pytest
import torch

import dense_problems
import problems
from dense_problems import assert_no_faults, cudnn
from problems import DEVICES, Operands, Results, describe_faults, differentiate, poisoned_memory
from tapconv import SparseTensor
from tapconv import functional as F

LAYOUTS = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["first", "last"])


@pytest.fixture(params=["cuda"])
def device(request):
    if request.param not in DEVICES:
        pytest.skip("needs a GPU and a build with CUDA")
    yield request.param
    release_memory()


def release_memory():
    gc.collect()
    torch.cuda.empty_cache()


def require_memory(gibibytes):
    release_memory()
    if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


def integers(shape, dtype, device, **options):
    return torch.empty(shape, dtype=dtype, device=device, **options).random_(-2, 3)


def inexact(name, actual, expected):
    """For sums of integers, of which only the last rounding remains."""
    expected = expected.detach().to(actual.device, actual.dtype)
    return describe_faults(name, actual.detach().double(), expected.double(), 0)


def extremes(array, **options):
    return torch.stack([array.amin(**options), array.amax(**options)])


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(2**23 + 1, 128, 128), (2**24 + 1, 128, 128), (2**24 + 1, 16, 128)]
)
def test_sparse_convolution(rows, inputs, outputs, device):
    """A solid rod. Only its two ends hold anything but zeros, so a problem of those rows gives every answer."""
    require_memory(28)
    row = torch.arange(rows, dtype=torch.int32, device=device)
    coords, grid = torch.stack([row * 0, row // 16, row // 4 % 4, row % 4], dim=1), (rows // 16 + 1, 4, 4)
    ends, middle = torch.cat([row[:256], row[-256:]]).long(), slice(300, -300)
    small = problems.Problem(problems.Case(512, inputs, outputs), "cpu", None, (coords[ends], grid))
    features, weight, bias, output_grad = small.operands

    def spread(values):
        array = torch.zeros(rows, values.shape[1], dtype=torch.float16, device=device)
        array[ends] = values.to(array)
        return array

    def convolve(features, weight, bias):
        return F.submanifold_conv(SparseTensor(features, coords, grid), weight, bias).features

    operands = Operands(spread(features), weight.half().to(device), bias.half().to(device), spread(output_grad))
    with poisoned_memory():
        output, input_grad, weight_grad, bias_grad = differentiate(convolve, operands)
    small.check(Results(output[ends], input_grad[ends], weight_grad, bias_grad), "fp16")
    assert_no_faults(
        inexact("output elsewhere", extremes(output[middle], dim=0), bias.expand(2, -1))
        + inexact("input_grad elsewhere", extremes(input_grad[middle]), torch.zeros(2))
    )


def test_sparse_operations(device):
    require_memory(40)
    rows = 2**24 + 2
    coords = torch.nn.functional.pad(torch.arange(rows, device=device)[:, None], (1, 0))
    features = torch.zeros(rows, 128, dtype=torch.float16, device=device)
    features[-1] = 3
    x = SparseTensor(features.requires_grad_(), coords, (rows,))
    for operation in (
        lambda: F.max_pool(x, 1).features,
        lambda: F.upsample(x, 1, x).features,
        lambda: F.global_max_pool(x),
        lambda: x.dense()[0].T,
    ):
        last = operation()[-1]
        assert last.tolist() == [3] * 128
        assert torch.autograd.grad(last.sum(), features)[0][-2:].tolist() == [[0] * 128, [1] * 128]


@LAYOUTS
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        *((shape, groups) for shape in [(33, 64, 1024, 1024), (1, 64, 33 * 1024, 1024)] for groups in (1, 64)),
        ((1, 2, 32800, 32800), 2),
    ],
    ids=str,
)
def test_dense_convolution(shape, groups, layout, device):
    """A 3x3 layer that keeps its size. Only two corners have an output gradient, so crops give every answer."""
    require_memory(20)
    crops = (
        (slice(1), slice(None), slice(8), slice(8)),
        (slice(-1, None), slice(None), slice(-8, None), slice(-8, None)),
    )
    uncut = (..., slice(7), slice(7)), (..., slice(1, None), slice(1, None))
    case = dense_problems.Case((1, shape[1], 8, 8), shape[1], 3, padding=1, groups=groups)
    small = dense_problems.Problem(case)
    _, weight, bias, crop_grad = small.on(device, "fp16")
    input = integers(shape, torch.float16, device, memory_format=layout)
    output_grad = torch.zeros_like(input)
    for crop, cells in zip(crops, uncut, strict=True):
        output_grad[crop][cells] = crop_grad[cells]
    expected = [small.reference([x.cpu() for x in (input[crop], weight, bias, output_grad[crop])]) for crop in crops]

    leaves = [leaf.requires_grad_() for leaf in (input, weight, bias)]
    output, faults = case.ours(*leaves), []
    for crop, cells, answers in zip(crops, uncut, expected, strict=True):
        faults += inexact("output", output.detach()[crop][cells], answers.output[cells])
    output.untyped_storage().resize_(0)  # Autograd needs its shape, but the GPU needs the room.
    input_grad, *sums = torch.autograd.grad(output, leaves, output_grad)
    for crop, answers in zip(crops, expected, strict=True):
        faults += inexact("input_grad", input_grad[crop], answers.input_grad)
        input_grad[crop] = 0
    faults += inexact("input_grad elsewhere", extremes(input_grad), torch.zeros(2))
    for index, actual in enumerate(sums, 2):
        faults += inexact(Results._fields[index], actual, expected[0][index] + expected[1][index])
    assert_no_faults(faults)


@pytest.mark.parametrize(
    ("shape", "outputs", "kernel", "dtype"),
    [((1, 16, 124, 1282, 722), 16, (3, 3), torch.bfloat16), ((1, 28, 514, 514, 256), 12, (1, 1), torch.float32)],
    ids=str,
)
def test_a_dense_volume_equals_its_slices(shape, outputs, kernel, dtype, device):
    require_memory(24)
    input, weight = integers(shape, dtype, device), integers((outputs, shape[1], *kernel), dtype, device)
    output, faults = F.conv3d(input, weight.unsqueeze(2)), []
    with cudnn(enabled=False):  # Its transforms would not be exact on integers.
        for depth in range(shape[2]):
            expected = torch.nn.functional.conv2d(input[:, :, depth].double(), weight.double())
            faults += inexact(f"slice {depth}", output[:, :, depth], expected)
    assert_no_faults(faults)


def test_a_dense_layers_workspace_is_at_most_a_copy_of_its_operands(device):
    require_memory(8)

    def peak(dtype):
        shapes = (1, 128, 16, 256, 256), (128, 128, 3, 3, 3)
        input, weight = (integers(shape, dtype, device).requires_grad_() for shape in shapes)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        output = F.conv3d(input, weight, padding=1)
        torch.autograd.grad(output, (input, weight), input.detach())
        taken = torch.cuda.max_memory_allocated() - before
        # The output, the input's gradient, copies of the input and the output's gradient, and partial sums of weights.
        assert taken < 4 * input.nbytes + 2**27
        return taken

    assert peak(torch.bfloat16) <= peak(torch.float32)


def test_tiled_product(device):
    require_memory(20)
    shape, faults = (2**21 + 4096, 1024), []
    b, memory = (integers(size, torch.float16, device) for size in [(1024, 1024), (2, math.prod(shape))])
    for strides in (shape[1], 1), (1, shape[0]):
        a, c = (half.as_strided(shape, strides) for half in memory)
        F.tiled_matmul([[a]], [[b]], [[c]])
        for rows in slice(200), slice(-200, None):
            faults += inexact(f"strides {strides}, {rows}:", c[rows], a[rows].double() @ b.double())
    assert_no_faults(faults)


def test_tiled_outer_product_and_its_gradients(device):
    require_memory(20)
    a, b, grad = (integers(shape, torch.bfloat16, device) for shape in [(65537, 16), (16, 32768), (65537, 32768)])
    [[c]] = F.tiled_matmul([[a.requires_grad_()]], [[b.requires_grad_()]])
    a_grad, b_grad = torch.autograd.grad(c, (a, b), grad)
    a, b, c = a.detach().double(), b.detach().double(), c.detach()
    faults, b_expected = [], torch.zeros_like(b)
    for start in range(0, len(a), 4096):
        rows = slice(start, start + 4096)
        faults += inexact(f"c from row {start}", c[rows], a[rows] @ b)
        faults += inexact(f"a_grad from row {start}", a_grad[rows], grad[rows].double() @ b.T)
        b_expected += a[rows].T @ grad[rows].double()
    assert_no_faults(faults + inexact("b_grad", b_grad, b_expected))
