"""What only compiled models call, against definitions in float64."""

import pytest
import torch

import tapconv
from problems import KERNELS, forcing, make_sites
from tapconv._backends import native
from tapconv._grid import Geometry
from tapconv._ops import rows
from tapconv._ops.block_run import BlockRun, Step
from tapconv._ops.conv import Layer, conv
from tapconv._ops.epilogue import NO_EPILOGUE, Epilogue
from tapconv._ops.maps import count_pairs
from tapconv._ops.reached_sites import levels_and_maps, reached_levels

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def assert_rounded(actual, expected):
    """One rounding of the result, and a few of its sums."""
    sums = torch.finfo(torch.promote_types(actual.dtype, torch.float32))
    slack = 64 * sums.eps * expected.abs().max().item()
    torch.testing.assert_close(actual.double(), expected, rtol=torch.finfo(actual.dtype).eps / 2, atol=slack)


def check_folded_norm(width, algorithm, activation, dtype, device):
    coords = torch.stack([torch.zeros(300), torch.arange(300)], 1).int().to(device)
    map = tapconv.Sites(coords, (300,))._submanifold_map((3,), (1,))
    shapes = (300, 24), (width, 3, 24), (300, width)
    input, weight, residual = (torch.randn(shape).to(device, dtype) for shape in shapes)
    mean, variance, scale, shift, bias = (torch.rand(5, width) + 0.5).to(device, dtype)
    run = BlockRun(2, [Step(0, 1, 1, algorithm, False, 0.1, 0.01, Epilogue(activation))])
    output = run([map], [mean, variance, None], input, residual, weight, bias, scale, shift)

    sums = torch.conv1d(input.double().T, weight.double().mT, bias.double(), padding=1).T
    expected = (sums - mean) / (variance.double() + 0.01).sqrt() * scale + shift + residual
    assert_rounded(output, expected.relu() if activation == "relu" else expected * expected.sigmoid())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("algorithm", ["auto", "masked_split_k", "explicit"])
@pytest.mark.parametrize("width", [5, 32, 136])
def test_a_folded_norm_comes_before_the_residual(width, algorithm, dtype, device):
    check_folded_norm(width, algorithm, "relu", dtype, device)


@pytest.mark.sanitizer
@forcing(KERNELS)
@pytest.mark.parametrize(("width", "dtype"), [(264, torch.float16), (259, torch.bfloat16)], ids=str)
def test_whole_and_partial_tiles_take_a_norm_a_residual_and_silu(width, dtype, device, kernel):
    with native.force(kernel, 1):
        check_folded_norm(width, "auto", "silu", dtype, device)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(("outputs", "inputs", "groups"), [(7, 5, 1), (64, 64, 1), (24, 1, 24)])
def test_float32_parameters_are_rounded_as_pytorch_rounds_them(outputs, inputs, groups, dtype, device):
    coords, grid = make_sites(200)
    layer = Layer(tapconv.Sites(coords.to(device), grid)._submanifold_map((3, 3, 3), (1, 1, 1)), groups)
    input = torch.randn(200, inputs * groups, device=device, dtype=dtype, requires_grad=True)
    parameters = torch.randn(outputs, 3, 3, 3, inputs, device=device), torch.randn(outputs + 1, device=device)[1:]
    results = []
    for weight, bias in parameters, [parameter.to(dtype) for parameter in parameters]:
        output = conv(input, weight, bias, None, layer, NO_EPILOGUE)
        results.append([output, *torch.autograd.grad(output, input, output.detach().sin())])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("fewest", [0, rows.FEWEST_VALUES], ids=["native", "pytorch"])
def test_linear_layers_and_gathers(fewest, device, monkeypatch):
    monkeypatch.setattr(rows, "FEWEST_VALUES", fewest)
    monkeypatch.setattr(rows, "_FEWEST_ROWS", fewest)
    coords, repeats = torch.arange(12, device=device).view(3, 4), torch.tensor([2, 0, 1], device=device)
    assert rows.repeat_rows(coords, repeats, 3).tolist() == [[0, 1, 2, 3], [0, 1, 2, 3], [8, 9, 10, 11]]
    shapes = (333, 40), (72, 40), (72,), (333, 72)
    operands = [torch.randint(-2, 3, shape).to(device, torch.float16) for shape in shapes]
    input, weight, bias, residual = (operand.double() for operand in operands)
    expected = input @ weight.T + bias + residual
    assert_rounded(rows.linear(*operands, Epilogue("silu")), expected * expected.sigmoid())
    picked = torch.randint(-333, 333, (500,), device=device)
    assert torch.equal(rows.take_rows(operands[0], picked).double(), input[picked])


@pytest.mark.parametrize("extent", [60, 60_000], ids=["bitmap", "sorted"])
@pytest.mark.parametrize(("kernel", "padding"), [(2, 0), (3, 1)])
def test_a_chain_of_levels_has_the_sites_of_each(kernel, padding, extent, device):
    coords = torch.cat([torch.randint(2, (300, 1)), torch.randint(extent - 60, extent, (300, 3))], 1).int()
    geometry = Geometry((kernel,) * 3, (2,) * 3, (padding,) * 3, (1,) * 3)
    taps = torch.cartesian_prod(*[torch.arange(kernel)] * 3)
    levels, expected = [], [coords]
    for _ in range(4):
        levels.append(((extent,) * 3, geometry))
        extent = (extent + 2 * padding - kernel) // 2 + 1
        shifted = expected[-1][:, None, 1:] + padding - taps
        hits = ((shifted % 2 == 0) & (shifted >= 0) & (shifted // 2 < extent)).all(2)
        samples = expected[-1][:, None, :1].expand(-1, len(taps), 1)
        expected.append(torch.cat([samples, shifted // 2], 2)[hits].unique(dim=0).int())
    found = reached_levels(coords.to(device, copy=True), levels, 2, True)
    torch.testing.assert_close([level.cpu() for level in found], expected[1:])
    coords[17, 2] = -1
    with pytest.raises(ValueError, match="17"):
        reached_levels(coords.to(device), levels, 2, True)


@pytest.mark.sanitizer
@pytest.mark.parametrize("count", [0, 200])
def test_maps_are_built_with_a_search_for_sites(count, device):
    coords = torch.cartesian_prod(*map(torch.arange, (2, 8, 8, 8)))[torch.randperm(1024)[:count]].int()
    levels = [((8,) * 3, Geometry((2,) * 3, (2,) * 3, (0,) * 3, (1,) * 3))]
    requests = [((8,) * 3, (size,) * 3, (1,) * 3, True, False) for size in (3, 5)]
    distances = ((coords[:, None] - coords) * torch.tensor([9, 1, 1, 1])).abs().amax(2)
    own = coords.to(device, copy=True)
    for _ in "new", "kept":
        sites, *maps = levels_and_maps(own, levels, 2, True, requests)
        assert sites.tolist() == (coords // torch.tensor([1, 2, 2, 2])).unique(dim=0).tolist()
        assert [count_pairs(map) for map in maps] == [(distances <= reach).sum() for reach in (1, 2)]
    with pytest.raises(ValueError, match="dilation must be positive"):
        levels_and_maps(coords.to(device, copy=True), levels, 2, True, [((8,) * 3, (3,) * 3, (0,) * 3, True, False)])
