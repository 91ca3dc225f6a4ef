"""`submanifold_conv` as a function: its operands, its errors, and properties that hold for any input."""

import random

import pytest
import torch

import tapconv
from problems import PRECISIONS, Case, Operands, Problem, assert_same_bits, check_case, differentiate, problem, tf32
from tapconv import _core
from tapconv import functional as F
from tapconv._backends import native


def test_duplicates_by_hand(device):
    coords = torch.tensor([[0, 1, 1, 1], [0, 1, 1, 1], [0, 1, 1, 2]], device=device)
    features = torch.tensor([[1.0], [2.0], [4.0]], device=device, requires_grad=True)
    weight = torch.tensor([1.0, 10.0, 100.0], device=device).view(1, 1, 1, 3, 1)
    output = F.submanifold_conv(tapconv.SparseTensor(features, coords, (3, 3, 3)), weight).features
    output.sum().backward()
    assert output.flatten().tolist() == [410, 420, 41]
    assert features.grad.flatten().tolist() == [11, 10, 210]


def test_taps_reach_neither_round_an_edge_nor_into_another_sample(device):
    coords = torch.tensor([[0, 0, 3], [0, 1, 0], [0, 3, 3], [1, 0, 0]], device=device)
    x = tapconv.SparseTensor(torch.ones(4, 1, device=device), coords, (4, 4))
    assert F.submanifold_conv(x, torch.ones(1, 3, 3, 1, device=device)).features.flatten().tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize(("grid", "sample"), [((65536, 65536), 31), ((2**30, 2**30), 3), ((2**15,) * 4, 3)], ids=str)
def test_far_corner_of_a_vast_grid(grid, sample, device):
    corner = [extent - 1 for extent in grid]
    coords = torch.tensor([[sample, *corner], [sample, corner[0] - 1, *corner[1:]], [0, *corner]], device=device)
    x = tapconv.SparseTensor(torch.tensor([[1.0], [2.0], [4.0]], device=device), coords, grid)
    weight = torch.ones(1, *[3] * len(grid), 1, device=device)
    assert F.submanifold_conv(x, weight).features.flatten().tolist() == [3, 3, 4]


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
def test_output_feeds_layer_norm(precision, device):
    instance = problem(Case(500, 16, 32), device, PRECISIONS[precision])
    features, weight, bias, _ = instance.operands
    x = instance.tensor()
    y = F.submanifold_conv(x, weight, bias)
    assert y.sites is x.sites
    assert (y.features.device, y.features.dtype) == (features.device, features.dtype)
    normalized = torch.nn.functional.layer_norm(y.features, (32,))
    expected = torch.nn.functional.layer_norm(instance.expected.output, (32,))
    torch.testing.assert_close(normalized.double(), expected, rtol=0, atol=32 * torch.finfo(features.dtype).eps)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_without_bias(precision, device):
    instance = problem(Case(500, 16, 32), device, None)
    features, weight, _, _ = (operand.to(PRECISIONS[precision]) for operand in instance.operands)
    expected = instance.expected.output - instance.operands.bias
    assert torch.equal(instance.convolve(features, weight, None).double(), expected)


def shifted(tensor):
    """Aligned only to its element, between NaNs."""
    memory = tensor.new_full((tensor.numel() + 2,), torch.nan)
    return memory[1:-1].view_as(tensor).copy_(tensor)


def strided(tensor):
    return torch.stack([tensor, torch.full_like(tensor, torch.nan)], dim=-1)[..., 0]


def transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


@pytest.mark.sanitizer
@pytest.mark.parametrize("layout", [shifted, strided, transposed])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_any_layout(precision, layout, device):
    instance = problem(Case(300, 16, 32), "cpu", None)
    operands = Operands(*(layout(operand.to(device, PRECISIONS[precision])) for operand in instance.operands))
    with tf32(precision == "tf32"):
        instance.check(differentiate(instance.convolve, operands), precision)


@pytest.mark.parametrize("operand", Operands._fields)
def test_one_misaligned_operand(operand, device):
    instance = problem(Case(300, 16, 32), device, None)
    operands = Operands(*(operand.half() for operand in instance.operands))
    operands = operands._replace(**{operand: shifted(getattr(operands, operand))})
    instance.check(differentiate(instance.convolve, operands), "fp16")


@pytest.mark.parametrize("algorithm", ["auto", "implicit", "explicit"])
@pytest.mark.parametrize("channels", [5, 32])
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_nan_reaches_only_its_neighbours(precision, channels, algorithm, device):
    instance = Problem(Case(500, channels, 16), device, PRECISIONS[precision])
    instance.operands.features[0] = torch.nan
    instance.operands.output_grad[1] = torch.nan
    results = instance.solve(precision, algorithm)
    for name in "output", "input_grad":
        expected = getattr(instance.expected, name).isnan()
        assert 0 < expected.any(dim=1).sum() <= 27
        assert torch.equal(getattr(results, name).isnan(), expected), name


def test_maps_are_kept_apart_by_geometry(device):
    x = problem(Case(300, 4, 4), device, None).tensor()
    for kernel, dilation in [((1, 3, 3), 1), ((3, 1, 3), 1), ((3, 3, 3), 1), ((3, 3, 3), 2), ((1, 3, 3), 1)]:
        instance = problem(Case(300, 4, 4, kernel, dilation), device, None)
        features, weight, bias, _ = instance.operands
        output = F.submanifold_conv(x.with_features(features), weight, bias, dilation).features
        assert torch.equal(output.double(), instance.expected.output), (kernel, dilation)


def test_weights_are_not_cached(device):
    instance = problem(Case(300, 16, 16), device, None)
    x, weight = instance.tensor(), instance.operands.weight.clone()
    before = F.submanifold_conv(x, weight).features
    weight.data.neg_()
    assert torch.equal(F.submanifold_conv(x, weight).features, -before)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x, w: {"x": x.features}, TypeError, "x must be a tapconv.SparseTensor"),
        (lambda x, w: {"weight": w.tolist()}, TypeError, "weight must be a tensor"),
        (lambda x, w: {"weight": w[:, 0]}, ValueError, "3-dimensional kernel"),
        (lambda x, w: {"weight": w[:, :0]}, ValueError, "positive"),
        (lambda x, w: {"weight": w[..., :3]}, ValueError, "4 channels"),
        (lambda x, w: {"weight": w[:0]}, ValueError, "channels"),
        (lambda x, w: {"weight": w.double()}, ValueError, "weight is torch.float64"),
        (lambda x, w: {"weight": w.to("meta")}, ValueError, "weight .* meta"),
        (lambda x, w: {"weight": w.new_empty(1, 33, 33, 33, 4)}, ValueError, "limit"),
        (lambda x, w: {"bias": 1.0}, TypeError, "bias must be a tensor"),
        (lambda x, w: {"bias": w.new_zeros(5)}, ValueError, r"bias must have shape \[6\]"),
        (lambda x, w: {"bias": w.new_zeros(6).half()}, ValueError, "bias is torch.float16"),
        (lambda x, w: {"x": x.to(torch.int32), "weight": w.int()}, ValueError, "not int32"),
        (lambda x, w: {"x": x.to(torch.cfloat), "weight": w.cfloat()}, ValueError, "not torch.complex64"),
        (lambda x, w: {"dilation": 0}, ValueError, "dilation must be positive"),
        (lambda x, w: {"dilation": 1.5}, TypeError, "dilation must hold integers"),
        (lambda x, w: {"dilation": (1, 2)}, ValueError, "dilation must be one integer or 3"),
        (lambda x, w: {"dilation": 2**40}, ValueError, "limit"),
        (lambda x, w: {"groups": 0}, ValueError, "groups must be positive"),
        (lambda x, w: {"groups": 2**40}, ValueError, "groups is 1099511627776, but the limit"),
        (lambda x, w: {"groups": 2}, ValueError, "groups"),
        (lambda x, w: {"groups": 4, "weight": w[..., :1]}, ValueError, "groups"),
        (lambda x, w: {"algorithm": "fastest"}, ValueError, "auto, implicit, masked.*not 'fastest'"),
    ],
)
def test_bad_arguments_raise_and_do_no_harm(change, error, message, device):
    instance = problem(Case(100, 4, 6), device, None)
    x, weight = instance.tensor(), instance.operands.weight
    with pytest.raises(error, match=message):
        F.submanifold_conv(**{"x": x, "weight": weight, **change(x, weight)})
    output = F.submanifold_conv(x, weight, instance.operands.bias).features
    assert torch.equal(output.double(), instance.expected.output)


def test_forcing_an_unknown_kernel_lists_the_known(device):
    instance = problem(Case(100, 4, 6), device, None)
    with native.force("abacus"), pytest.raises(ValueError, match=native.kernel_names(device)[0]):
        instance.solve()
    instance.check(instance.solve())


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_unchecked_bad_coordinates_do_no_harm(dtype, device):
    instance = problem(Case(300, 8, 8), "cpu", None)
    coords = instance.coords.to(dtype, copy=True)
    limits = torch.iinfo(dtype)
    for row, value in enumerate([-1, max(instance.grid), 2**30, limits.min, limits.max] * 8):
        coords[row, row % 4] = value

    def convolve(features, weight, bias):
        x = tapconv.SparseTensor(features, coords.to(device), instance.grid, check=False)
        return F.submanifold_conv(x, weight, bias).features

    results = differentiate(convolve, Operands(*(operand.to(device) for operand in instance.operands)))
    assert all(result.isfinite().all() for result in results)
    instance.check(instance.solve(device=device))


@pytest.mark.parametrize("seed", range(40))
def test_random_problem(seed, device):
    choose = random.Random(seed)
    dimensions = choose.randint(1, 4)
    rows = choose.choice([choose.randint(1, 70), choose.randint(100, 1200)])
    case = Case(
        rows,
        inputs=choose.choice([choose.randint(1, 70), 8 * choose.randint(1, 12)]),
        outputs=choose.choice([choose.randint(1, 70), 8 * choose.randint(1, 12)]),
        kernel=tuple(choose.choice([1, 3, 3, 5 if dimensions < 4 else 1]) for _ in range(dimensions)),
        dilation=tuple(choose.choice([1, 1, 2, 3]) for _ in range(dimensions)),
        distinct=choose.choice([None, None, choose.randint(1, rows)]),
        seed=seed,
    )
    algorithm = choose.choice(list(_core.Algorithm)).name
    with native.force(choose.choice(["", *native.kernel_names(device)]), choose.choice([0, 0, 2, 5])):
        check_case(case, device, choose.choice(list(PRECISIONS)), algorithm)


@pytest.mark.parametrize("seed", range(3))
def test_row_order_and_translation_do_not_matter(seed, device):
    instance = Problem(Case(700, 8, 16, seed=seed), device)
    features, weight, bias, output_grad = instance.operands
    order = torch.randperm(700, device=device)
    coords = instance.coords[order] + torch.tensor([5, 1000, 0, 77_777], device=device)

    def convolve(features, weight, bias):
        return F.submanifold_conv(tapconv.SparseTensor(features, coords, (2**17,) * 3), weight, bias).features

    moved = differentiate(convolve, Operands(features[order], weight, bias, output_grad[order]))
    results = instance.solve()
    assert_same_bits(moved, results._replace(output=results.output[order], input_grad=results.input_grad[order]))
