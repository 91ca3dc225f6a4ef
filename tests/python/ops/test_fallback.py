"""The operations' fallbacks: the tests of the other modules again, and what it needs of a device."""

import functools
import importlib
import itertools
import random
import re
from pathlib import Path

import pytest
import torch
import torchgen
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tapconv
from problems import PRECISIONS, Case, Problem, assert_same_bits, cases, check_case, random_case
from tapconv import functional as F
from tapconv._backends.pytorch import cells as numbering
from tapconv._backends.pytorch import reach
from tapconv._grid import Geometry, Pairing
from tapconv._ops import maps, operation
from tapconv._ops.pointwise import pointwise_conv
from test_operations import OPERATIONS, apply, name  # noqa: F401 (`name` is a fixture of borrowed tests)

# By module, the tests to run again. Those left out are slow, or are about the native kernels.
BORROWED = {
    "autograd": "autocast_with|autocast_leaves|gradient_penalty|nothing_is_recorded|gradient_of_a_sum",
    "curves": "",
    "functional": "duplicates|taps_reach|far_corner|output_feeds|any_layout|maps_are|bad_arguments|unchecked",
    "groups": "nan_stays|each_kernel",
    "limits": "beyond_a_limit|the_longest_steps|the_most_taps",
    "norms": "values|no_rows|group_norm_survives|group_norm_keeps",
    "operations": "a_layer|second|no_sites|awkward|unchecked|bad_arguments",
    "pool": "",
    "resample": "",
    "strided": "input_that|far_corner|nan_reaches|inverse|each_map|unchecked|bad_arguments|geometry_without",
    "tensor": "batch_size|check_names|sample_index|unchecked|dense",
    "voxelize": "equals|no_usable|bad_arguments",
}
for module, beginnings in BORROWED.items():
    tests = vars(importlib.import_module(f"test_{module}")).items()
    chosen = {f"test_{module}{key[4:]}": test for key, test in tests if re.match(f"test_({beginnings})", key)}
    assert len(chosen) > beginnings.count("|"), f"test_{module} no longer has all of {beginnings}"
    globals().update(chosen)


@pytest.fixture(autouse=True)
def _fallback(monkeypatch):
    # The modes in this file look at what the fallbacks do, which an operator would hide from them.
    monkeypatch.setattr("tapconv._ops.operation.is_watched", lambda: False)
    tapconv.set_conv_backend("pytorch")
    yield
    tapconv.set_conv_backend(None)


@pytest.mark.parametrize("seed", range(24))
def test_random_geometry(seed, device):
    case = random_case(seed, 1 + seed % 4, transposed=seed % 3 == 0, onto=300 if seed % 8 < 4 else None)
    check_case(case, device, list(PRECISIONS)[seed % 5])


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@cases(
    Case(300, 16, 24, distinct=250),
    Case(200, 6, 6, (5, 3), dilation=(1, 2), groups=6),
    Case(200, 6, 9, (3, 1, 3, 3), groups=3),
    Case(0, 4, 4),
    Case(0, 4, 4, stride=2, onto=50),
    Case(50, 4, 4, stride=2, onto=0),
)
def test_layers(case, precision, device):
    check_case(case, device, precision)


def test_rows_in_several_parts(device, monkeypatch):
    monkeypatch.setattr(reach, "_READS", 500)
    check_case(Case(200, 4, 4, stride=2, padding=1), device, "fp32")


def test_autocast_sums_in_float32(device):
    instance = Problem(Case(300, 64, 8), device, torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        results = instance.solve("bf16")
    instance.check(results, "bf16")


def test_repeats_have_equal_bits(device):
    instance = Problem(Case(3000, 16, 16, distinct=100), device, torch.float32)
    assert_same_bits(instance.solve(), instance.solve())


def test_a_vast_kernel_is_refused_before_any_work(device):
    x = Problem(Case(50, 1, 1), device).tensor()
    with pytest.raises(ValueError, match="more taps than the limit"):
        F.max_pool(x, 2**12, padding=2**12)


@pytest.mark.parametrize("bounds", [None, (-1, -1, -1, 1, 1, 0.7)])
def test_voxels_have_the_native_bits(bounds, device):
    points = (torch.randn(3000, 5) * 8).round() / 8  # Many lie on the face of a voxel.
    points[:, 3:] = torch.randn(3000, 2)
    results = []
    for backend in "native", "pytorch":
        tapconv.set_conv_backend(backend)
        x, rows = tapconv.voxelize(points.to(device), 0.1, bounds)
        results.append((x.coords, x.features, rows, x.spatial_shape))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("curve", ["z_order", "hilbert"])
def test_codes_are_the_native_ones(curve, device):
    x = Problem(Case(300, 1, 1), device).tensor()
    codes = F.encode_sites(x, curve)
    tapconv.set_conv_backend("native")
    assert torch.equal(codes, F.encode_sites(x, curve))


def dense_operands(dimensions, device, dtype, batch=2):
    """Small integers, so that every sum is exact."""
    shapes = (batch, 4, *[7] * dimensions), (6, 2, *(2, 3, 4)[:dimensions]), (6,)
    return [torch.randint(-2, 3, shape).to(device, dtype).requires_grad_() for shape in shapes]


def tiles_of(matrix, heights, widths):
    return [list(row.split(widths, dim=1)) for row in matrix.split(heights)]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("options", [{"padding": "same"}, {"stride": 2, "padding": 1, "dilation": 2}], ids=str)
@pytest.mark.parametrize(("dtype", "batch"), [(torch.float16, 2), (torch.float32, 2), (torch.float32, 0)], ids=str)
@pytest.mark.parametrize("dimensions", [1, 2, 3])
def test_dense_convolution(dimensions, dtype, batch, options, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # Its transforms are not exact on integers.

    def run(module, input, weight, bias):
        last = input.movedim(1, -1).contiguous().movedim(-1, 1)
        output = getattr(module, f"conv{dimensions}d")(last, weight, bias, groups=2, **options)
        return output, *torch.autograd.grad(output, (input, weight, bias), output.detach() % 3)

    operands = dense_operands(dimensions, device, dtype, batch)
    results = run(F, *operands)
    expected = run(torch.nn.functional, *(operand.cpu().double() for operand in operands))
    torch.testing.assert_close(results, [tensor.to(device, dtype) for tensor in expected], rtol=0, atol=1e-2)
    assert batch == 0 or results[0].stride(1) == 1


def test_dense_second_derivatives_tuning_and_plan(device):
    operands = dense_operands(1, device, torch.float64)
    convolve = functools.partial(F.conv1d, padding="same", groups=2, tune=True)
    assert torch.autograd.gradgradcheck(convolve, operands, nondet_tol=1e-10, fast_mode=True)
    plan = F.conv_plan(*operands, groups=2)
    tapconv.set_conv_backend("native")
    assert plan == F.conv_plan(*(operand.cpu() for operand in operands), groups=2)._replace(kernel="pytorch")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_tiled_product(dtype, device):
    a, b = (torch.randint(-9, 10, shape).to(device, dtype).requires_grad_() for shape in ((7, 90), (90, 5)))
    grids = tiles_of(a, [3, 0, 4], [50, 40]), tiles_of(b, [50, 40], [1, 4])
    product = torch.cat([torch.cat(row, dim=1) for row in F.tiled_matmul(*grids)])
    expected = a.double() @ b.double()
    assert torch.equal(product, expected.to(dtype))
    torch.testing.assert_close(*(torch.autograd.grad(c.sum(), (a, b)) for c in (product, expected)), rtol=0, atol=0)
    out = torch.empty_like(product)
    with torch.no_grad():
        F.tiled_matmul(*grids, out=tiles_of(out, [3, 0, 4], [1, 4]))
    assert torch.equal(out, product)


@pytest.mark.parametrize(
    "call",
    [
        lambda m: F.conv1d(m[None], m[:, :, None].half()),
        lambda m: F.conv1d(m[None].int(), m[:, :, None].int()),
        lambda m: F.conv1d(m[None], m[:, :, None], m[0, :2]),
        lambda m: F.tiled_matmul([[m, m]], [[m]]),
        lambda m: F.tiled_matmul([[m], []], [[m]]),
        lambda m: F.tiled_matmul([[m, m[1:]]], [[m], [m]]),
        lambda m: F.tiled_matmul([[m]], [[m[0]]]),
        lambda m: F.tiled_matmul([[m]], [[m.double()]]),
        lambda m: F.tiled_matmul([[m.int()]], [[m.int()]]),
        lambda m: F.tiled_matmul([[m]], [[m]], out=[[m[1:].clone()]]),
        lambda m: F.tiled_matmul([[m]], [[m]], out=[[m[0].clone().expand(3, 3)]]),
        lambda m: F.tiled_matmul([[m]], [[m]], out=[[m.clone().as_strided((3, 3), (1, 2))]]),
        lambda m: F.tiled_matmul([[m[:2]]], [[m.clone()]], out=[[m[1:]]]),
        lambda m: F.tiled_matmul([[m]], [[m[:, :2]] * 2], out=[[(c := m.clone())[:, :2], c[:, 1:]]]),
    ],
)
def test_dense_errors_are_the_native_ones(call, device):
    messages = set()
    for backend in "pytorch", "native":
        tapconv.set_conv_backend(backend)
        with pytest.raises(ValueError) as error:
            call(torch.ones(3, 3, device=device))
        messages.add(str(error.value))
    assert len(messages) == 1


def test_out_tiles_are_refused_exactly_if_they_share_an_element(device):
    rng, verdicts = random.Random(0), []
    a, b = torch.ones(3, 1, device=device), torch.arange(1.0, 5, device=device)[None]
    for _ in range(300):
        layouts = [((3, 2), (rng.randrange(12), rng.randrange(12)), rng.randrange(16)) for _ in range(2)]
        memory = torch.zeros(50, device=device)
        out = [memory.as_strided(*layout) for layout in layouts]
        verdicts.append(len(torch.cat([torch.arange(50).as_strided(*layout) for layout in layouts]).unique()) == 12)
        if verdicts[-1]:
            F.tiled_matmul([[a]], [b.split(2, dim=1)], out=[out])
            assert torch.equal(torch.cat(out, dim=1), a * b)
        else:
            with pytest.raises(ValueError, match=r"overlaps|share an address"):
                F.tiled_matmul([[a]], [b.split(2, dim=1)], out=[out])
            assert not memory.any()
    assert 30 < sum(verdicts) < 270


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("rows", "onto"), [(12, 60), (60, 3)], ids=["few inputs", "few outputs"])
def test_every_stride_and_dilation_on_repeated_sites(rows, onto, transposed):
    for kernel, stride, dilation in itertools.product((1, 2, 5), (1, 2, 3, 4, 6), (1, 2, 3, 4)):
        fine = 30
        coarse = (fine + 2 * 3 - (kernel - 1) * dilation - 1) // stride + 1
        grids = (coarse, fine) if transposed else (fine, coarse)
        inputs, outputs = (torch.randint(grid, (count,)) for grid, count in zip(grids, (rows, onto), strict=True))
        expected = [[] for _ in range(kernel)]
        for (row, output), tap in itertools.product(enumerate(outputs.tolist()), range(kernel)):
            shift = tap * dilation - 3
            joined = inputs * stride + shift == output if transposed else inputs == output * stride + shift
            expected[tap] += [(row, source) for source in joined.nonzero()[:1, 0].tolist()]

        coords = [torch.stack([0 * positions, positions], dim=1).int() for positions in (inputs, outputs)]
        geometry = Geometry((kernel,), (stride,), (3,), (dilation,), transposed)
        map = maps.strided_map(*coords, Pairing(tuple(grids[:1]), tuple(grids[1:]), geometry), True, 0, False)
        assert [sorted(zip(*(side.tolist() for side in pairs), strict=True)) for pairs in map.taps] == expected


class Work(TorchDispatchMode):
    """Counts the elements that operators write, which unlike time does not depend on the machine."""

    elements = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        if not operator.is_view and not operator._schema.is_mutable:
            self.elements += sum(leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf))
        return result


def down_and_up(x, size):
    weight = torch.ones(1, size, size, size, 1)
    return F.sparse_conv_transpose(F.sparse_conv(x, weight, stride=size), weight, stride=size, sites=x)


@pytest.mark.parametrize("layer", [F.max_pool, F.avg_pool, down_and_up])
def test_work_follows_the_pairs_and_not_the_taps(layer):
    coords = torch.randint(256, (3000, 4)) * torch.tensor([0, 1, 1, 1])
    work = {}
    for size in 2, 8:  # Each site is in one pair, whatever the size.
        x = tapconv.SparseTensor(torch.randn(3000, 1, requires_grad=True), coords, (256,) * 3)
        with Work() as work[size]:
            layer(x, size).features.sum().backward()
    assert work[8].elements < 1.5 * work[2].elements


class Float32Division(TorchDispatchMode):
    """Divides integers as MPS does before PyTorch 2.8, in `div_mode_template` of its BinaryOps.mm."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        kind = operator.overloadpacket.__name__.rstrip("_")
        if kind not in ("floor_divide", "div", "remainder", "fmod") or result.is_floating_point():
            return result
        assert not operator._schema.is_mutable, "only the forms that return a new tensor are emulated"
        a, b = (torch.as_tensor(operand).float() for operand in arguments[:2])
        truncates = kind == "fmod" or (options or {}).get("rounding_mode") == "trunc"
        quotient = (a / b).trunc() if truncates else (a / b).floor()
        return (a - quotient * b if kind in ("remainder", "fmod") else quotient).to(result.dtype)


@pytest.mark.parametrize("divisor", [1, 2, 3, 31, 2**24 + 1, 2**30 - 1, 2**45 + 7, 2**62 - 1])
def test_division_is_exact_where_the_device_rounds(divisor):
    values = torch.randint(-(2**62), 2**62, (3000,)) >> torch.randint(62, (3000,))
    multiples = values // divisor * divisor
    values = torch.cat([values, multiples, multiples - 1, multiples + 1, torch.tensor([2**62 - 1])])
    with Float32Division():
        rounded, results = values // divisor, numbering.divide(values, divisor)
    assert not torch.equal(rounded, values // divisor)
    torch.testing.assert_close(results, (values // divisor, values % divisor), rtol=0, atol=0)


FAR_OPERATIONS = {
    "pool": lambda x, w: F.max_pool(x, 3),
    "strided": lambda x, w: F.sparse_conv(x, w, stride=(6, 2), padding=1, dilation=(4, 1)),
    "transposed": lambda x, w: F.sparse_conv_transpose(F.avg_pool(x, 3), w, stride=3),
    "onto": lambda x, w: F.sparse_conv_transpose(F.avg_pool(x, 3), w, stride=3, sites=x),
    "submanifold": F.submanifold_conv,
    "upsample": lambda x, w: F.upsample(F.avg_pool(x, 3), 3, sites=x),
    "curves": lambda x, w: x.with_features(F.decode_sites(F.encode_sites(x, "hilbert"), x.spatial_shape, "hilbert")),
}


@pytest.mark.parametrize("operation", FAR_OPERATIONS)
def test_vast_grids_where_the_device_divides_in_float32(operation):
    extent = 2**30 - 1
    coords = torch.cat([torch.randint(3, (200, 1)), extent - 1 - torch.randint(20, (200, 2))], dim=1)
    features, weight = torch.randint(4, (200, 2)).double(), torch.randint(4, (2, 3, 3, 2)).double()

    def run():
        y = FAR_OPERATIONS[operation](tapconv.SparseTensor(features, coords, (extent, extent)), weight)
        return y.coords, y.features

    with Float32Division():
        results = run()
    tapconv.set_conv_backend("native")
    torch.testing.assert_close(results, run())


def test_large_dense_tensors_where_the_device_divides_in_float32():
    coords = torch.tensor([[0, 2**23], [1, 2**23], [1, 2**23 + 1], [1, 2**23 + 2]])
    features = torch.arange(1, 5, dtype=torch.float16)[:, None].requires_grad_()
    with Float32Division():
        dense = tapconv.SparseTensor(features, coords, (2**23 + 3,)).dense()
        dense.backward(dense.detach())
    assert torch.equal(dense[coords[:, 0], :, coords[:, 1]], features)
    assert torch.equal(features.grad, features)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.dtypes = set(), set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        if any(torch.is_tensor(leaf) and leaf.is_meta for leaf in tree_leaves(result)):  # A check, on any device.
            return result
        self.operators.add(operator.name().removeprefix("aten::"))
        self.dtypes |= {leaf.dtype for leaf in tree_leaves((arguments, result)) if torch.is_tensor(leaf)}
        return result


@functools.cache
def record_every_operation():
    """The forward and backward passes in float32 and float16, and which of the back end's functions they called."""
    layers = [
        Problem(case, "cpu")
        for case in (Case(60, 4, 6), Case(60, 4, 4, groups=4, stride=2), Case(60, 4, 6, stride=2, transposed=True))
    ]
    called = set()

    def noting(key, function):
        return lambda *arguments: called.add(key) or function(*arguments)

    with pytest.MonkeyPatch.context() as patch, Recorder() as recorder, sdpa_kernel(SDPBackend.MATH):
        for key, op in operation.OPERATIONS.items():
            patch.setattr(op, "_pytorch", noting(key, op._pytorch))
        for precision in "fp32", "fp16":
            for layer in layers:
                layer.solve(precision)
            for each in OPERATIONS:
                features = torch.randn(14, 4, dtype=PRECISIONS[precision], requires_grad=True)
                apply(each, features).sum().backward()
            input, weight, bias = dense_operands(2, "cpu", PRECISIONS[precision])
            image = F.conv2d(input, weight, bias, padding="same", groups=2)[0, 0]
            F.tiled_matmul([[image]], [[image]])[0][0].sum().backward()

        x, _ = tapconv.voxelize(torch.randn(200, 4), 0.2)
        x = tapconv.SparseTensor(x.features.requires_grad_(), x.coords.long(), x.spatial_shape)
        F.attention(x, x, tapconv.nn.GroupNorm(2, 4)(x)).features.sum().backward()
        F.decode_sites(F.encode_sites(x, "hilbert"), x.spatial_shape, "hilbert")
        maps.count_pairs(x.sites._submanifold_map((3, 3, 3), (1, 1, 1)))
        F.add(*(tapconv.SparseTensor(x.features, x.coords + shift) for shift in (0, 1)))
        pointwise_conv(x.features, torch.randn(4, 2, requires_grad=True), None).sum().backward()
    assert called == set(operation.OPERATIONS)
    return recorder


def operators_on_mps():
    """From the table that PyTorch generates its dispatcher from."""
    table = (Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml").read_text()
    entries = {entry.partition("(")[0]: entry for entry in re.sub("#.*", "", table).split("\n- func: ")[1:]}

    def is_implemented(entry):
        keys = {key for line in re.findall(r"^ {4}([\w, ]+):", entry, re.MULTILINE) for key in line.split(", ")}
        if delegate := re.search(r"structured_delegate: (\S+)", entry):
            return "MPS" in keys or is_implemented(entries[delegate[1]])
        return not keys or any(key == "MPS" or key.startswith("Composite") for key in keys)

    return {key for key, entry in entries.items() if is_implemented(entry)}


def test_no_float64():
    assert record_every_operation().dtypes.isdisjoint({torch.float64, torch.complex128})


@pytest.mark.skipif(torch.__version__ < "2.11", reason="older releases may lack shifts and scatter_reduce on MPS")
def test_only_operators_that_mps_has():
    available = operators_on_mps()
    assert "mm" in available
    assert "cudnn_convolution" not in available
    assert record_every_operation().operators - available == set()
