"""Floored and given output sites, even kernels at stride 1, and kernels that are lists of offsets."""

import pytest
import torch

import tapconv
from lattice import (
    assert_close_with_gradients,
    box,
    convolved,
    floored,
    leaf,
    negated,
    neighbours,
    pooled,
    scaled,
    signed_sites,
)
from tapconv import Sites, SparseTensor, nn
from tapconv import functional as F

CROSS = [(0, 0, 0), (1, 0, 0), (-2, 0, 0), (0, 1, 0), (0, -1, 0), (0, 0, 3)]
over_grids = pytest.mark.parametrize("grid", [None, (7, 7, 7)], ids=["open", "given"])


def make_input(device, grid, channels=3):
    coords = signed_sites(200, low=0, high=6) if grid else signed_sites(200)
    return SparseTensor(leaf(len(coords), channels, device=device), coords.to(device), grid), coords


def by_tap(weight):
    return weight.flatten(1, -2).permute(1, 2, 0)


@over_grids
@pytest.mark.parametrize(("kernel", "stride", "padding"), [(3, 2, 1), (2, 2, 0), (1, 2, 0), (3, (2, 1, 3), 1)])
def test_floored_convolution(kernel, stride, padding, grid, device):
    x, coords = make_input(device, grid)
    layer = nn.SparseConv3d(3, 4, kernel, stride, padding, sites="floor", device=device, dtype=torch.float64)
    y, outputs = layer(x), floored(coords, stride)
    assert torch.equal(y.coords.cpu(), outputs) and layer(x).sites is y.sites
    offsets = box(*[range(-padding, kernel - padding)] * 3)
    table = neighbours(coords, scaled(outputs, stride), offsets)
    expected = convolved(x.features, table, by_tap(layer.weight), layer.bias)
    assert_close_with_gradients(y.features, expected, [x.features, *layer.parameters()])

    weight = leaf(2, kernel, kernel, kernel, 4, device=device)
    back = F.sparse_conv_transpose(y, weight, None, stride, padding, sites=x)
    expected = convolved(expected, neighbours(scaled(outputs, stride), coords, negated(offsets)), by_tap(weight))
    assert_close_with_gradients(back.features, expected, [x.features, weight])


def test_flooring_keeps_the_cells_that_a_given_grid_drops(device):
    x = SparseTensor(torch.ones(2, 1, device=device), torch.tensor([[0, 1], [0, 4]], device=device), (5,))
    for _ in range(2):  # Each must find its own sites in the cache.
        assert F.sum_pool(x, 2).dense().tolist() == [[[1, 0]]]
        assert F.sum_pool(x, 2, sites="floor").dense().tolist() == [[[1, 0, 1]]]


@over_grids
@pytest.mark.parametrize(("layer", "reduction"), [(nn.MaxPool, "max"), (nn.AvgPool, "mean"), (nn.SumPool, "sum")])
def test_pooling_onto_floored_and_given_sites(layer, reduction, grid, device):
    x, coords = make_input(device, grid)
    given = signed_sites(40, low=-1, high=3)
    for y, outputs in (
        (layer(3, 2, 1, sites="floor")(x), floored(coords, 2)),
        (layer(3, 2, 1)(x, sites=Sites(given.to(device))), given),
    ):
        assert torch.equal(y.coords.cpu(), outputs)
        table = neighbours(coords, scaled(outputs, 2), box(*[(-1, 0, 1)] * 3))
        assert_close_with_gradients(y.features, pooled(x.features, table, reduction), [x.features])


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@over_grids
@pytest.mark.parametrize(("kernel", "dilation", "groups"), [(2, 1, 1), ((4, 3, 2), 1, 3), (2, (1, 2, 3), 1)])
def test_an_even_submanifold_kernel_is_padded_as_in_pytorch(kernel, dilation, groups, grid, device):
    x, coords = make_input(device, grid)
    layer = nn.SubmanifoldConv3d(3, 3, kernel, dilation=dilation, groups=groups, device=device, dtype=torch.float64)
    y = layer(x)
    assert y.sites is x.sites
    weight, bias = layer.weight.cpu().movedim(-1, 1), layer.bias.cpu()
    dense = torch.nn.functional.conv3d(x.dense().cpu(), weight, bias, 1, "same", dilation, groups)
    expected = dense.movedim(1, -1)[(coords - torch.tensor([0, *x.origin])).unbind(1)]
    assert_close_with_gradients(y.features, expected, [x.features, *layer.parameters()])


@over_grids
@pytest.mark.parametrize("stride", [1, (2, 1, 3)])
def test_offsets(stride, grid, device):
    x, coords = make_input(device, grid)
    down = nn.OffsetConv(3, 4, torch.tensor(CROSS), stride, device=device, dtype=torch.float64)
    up = nn.OffsetConv(4, 2, CROSS, stride, bias=False, transposed=True, device=device, dtype=torch.float64)
    outputs = coords if stride == 1 else floored(coords, stride)
    expected = convolved(x.features, neighbours(coords, scaled(outputs, stride), CROSS), by_tap(down.weight), down.bias)
    restored = convolved(expected, neighbours(scaled(outputs, stride), coords, negated(CROSS)), by_tap(up.weight))
    for _ in range(2):  # At stride 1, the second time reads the tables from the cache.
        y = down(x)
        assert torch.equal(y.coords.cpu(), outputs) and (y.sites is x.sites) == (stride == 1)
        assert_close_with_gradients(y.features, expected, [x.features, *down.parameters()])
        assert_close_with_gradients(up(y, x).features, restored, [x.features, up.weight])


def test_no_rows(device):
    x = SparseTensor(leaf(0, 3, device=device), torch.zeros(0, 4, dtype=torch.int32, device=device))
    layers = nn.SparseConv3d(3, 3, 3, 2, 1, sites="floor"), nn.SubmanifoldConv3d(3, 3, 2), nn.OffsetConv(3, 4, CROSS)
    model = nn.Sequential(*layers).to(device, torch.float64)
    y = model(x)
    y.features.sum().backward()
    assert y.shape == (0, 4) and not any(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.skipif(torch.__version__ < "2.11", reason="older tracers cannot follow the sparse layers")
def test_fusing_and_exporting(device):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            block = nn.Residual(nn.Sequential(nn.SubmanifoldConv3d(3, 3, 2), nn.BatchNorm(3)))
            down = nn.SparseConv3d(3, 4, 3, 2, 1, sites="floor")
            self.layers = nn.Sequential(block, down, torch.nn.ReLU(), nn.OffsetConv(4, 2, CROSS))

        def forward(self, features, coords):
            return self.layers(SparseTensor(features, coords, (7, 7, 7), 2, check=False)).features

    x, _ = make_input(device, (7, 7, 7))
    model, arguments = Model().to(device, torch.float64).eval(), (x.features.detach(), x.coords.clone())
    exported = torch.export.export(tapconv.fuse(model), arguments).module()
    torch.testing.assert_close(exported(*arguments), model(*arguments))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: F.max_pool(x, 2, sites="ceil"), "only rule for sites"),
        (lambda x, w: nn.AvgPool(2, sites=x), "only rule for sites"),
        (lambda x, w: nn.SparseConvTranspose3d(3, 3, 2, 2, sites="floor"), "coarser grid"),
        (lambda x, w: F.sparse_conv_transpose(x, w.view(2, 1, 2, 3, 3), sites="floor"), "coarser grid"),
        (lambda x, w: F.offset_conv(x, w, CROSS[1:]), r"weight must be \[C_out, 5, 3\]"),
        (lambda x, w: F.offset_conv(x, w, [(0, 0)] * 6), r"offsets must be \[taps, 3\]"),
        (lambda x, w: F.offset_conv(x, w, [(0, 0, 0.5)] * 6), "must hold integers"),
        (lambda x, w: F.offset_conv(x, w.float(), CROSS), "weight is torch.float32"),
        (lambda x, w: F.offset_conv(x, w, CROSS, w[0, 0]), r"bias must be \[2\]"),
        (lambda x, w: F.offset_conv(x, w, CROSS, transposed=True), "given its sites"),
    ],
)
def test_bad_arguments(call, message, device):
    with pytest.raises(ValueError, match=message):
        call(make_input(device, None)[0], leaf(2, 6, 3, device=device))
