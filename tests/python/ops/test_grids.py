"""Open grids, against sums over a dictionary of the unbounded lattice."""

import copy
import io
import itertools
import pickle
import random

import pytest
import torch

import tapconv
from tapconv import Sites, SparseTensor, nn
from tapconv import functional as F

needs_tracing = pytest.mark.skipif(torch.__version__ < "2.11", reason="older tracers cannot follow the sparse layers")


def integers(*shape, device):
    return torch.randint(-3, 4, shape).double().to(device)


def scatter(corner, device, rows=25, extent=7, channels=2):
    coords = torch.stack([torch.randint(2, (rows,)), *(torch.randint(extent, (rows,)) + c for c in corner)], dim=1)
    coords = coords.unique(dim=0)
    return SparseTensor(integers(len(coords), channels, device=device), coords.to(device), None)


def table(x):
    """Also checks that the box holds the sites."""
    positions = x.coords[:, 1:].cpu() - torch.tensor(x.sites.origin)
    assert ((positions >= 0) & (positions < torch.tensor(x.spatial_shape))).all()
    return dict(zip(map(tuple, x.coords.tolist()), x.features.tolist(), strict=True))


def targets(site, kernel, stride, padding, dilation, transposed):
    for tap in itertools.product(*map(range, kernel)):
        shifts = [t * d - p for t, d, p in zip(tap, dilation, padding, strict=True)]
        axes = list(zip(site[1:], stride, shifts, strict=True))
        if transposed:
            yield tap, (site[0], *(i * s + shift for i, s, shift in axes))
        elif all((i - shift) % s == 0 for i, s, shift in axes):
            yield tap, (site[0], *((i - shift) // s for i, s, shift in axes))


def lattice_conv(x, weight, *geometry):
    sums, weight = {}, weight.cpu()
    for site, row in table(x).items():
        for tap, target in targets(site, weight.shape[1:-1], *geometry):
            sums[target] = sums.get(target, 0) + weight[(slice(None), *tap)] @ torch.tensor(row).double()
    return {site: sums[site].tolist() for site in sorted(sums)}


def random_layer(rng, dimensions, device):
    kernel, stride, padding, dilation = (
        tuple(rng.randint(*limits) for _ in range(dimensions)) for limits in ((1, 3), (1, 3), (0, 3), (1, 3))
    )
    transposed = rng.random() < 0.4
    convolve = F.sparse_conv_transpose if transposed else F.sparse_conv
    return convolve, integers(2, *kernel, 2, device=device), (stride, padding, dilation), transposed


@pytest.fixture(params=["native", "pytorch"])
def either_backend(request):
    tapconv.set_conv_backend(request.param)
    yield
    tapconv.set_conv_backend(None)


@pytest.mark.usefixtures("either_backend")
def test_layers_reach_every_site_of_the_lattice_and_any_given_sites(device):
    rng = random.Random(0)
    for _ in range(40):
        dimensions = rng.randint(1, 2)
        x = scatter([rng.randint(-12, 8) for _ in range(dimensions)], device)
        convolve, weight, geometry, transposed = random_layer(rng, dimensions, device)
        expected = lattice_conv(x, weight, *geometry, transposed)
        y = convolve(x, weight, None, *geometry)
        assert list(table(y).items()) == list(expected.items())

        elsewhere = scatter([first + rng.randint(-6, 6) for first in y.sites.origin], device, extent=9)
        coords = elsewhere.coords.abs().unique(dim=0)
        given = SparseTensor(elsewhere.features[: len(coords)], coords, (64,) * dimensions)
        for other in elsewhere, given:
            z = convolve(x, weight, None, *geometry, sites=other)
            assert table(z) == {site: expected.get(site, [0, 0]) for site in table(other)}
        expected = lattice_conv(given, weight, *geometry, transposed)
        z = convolve(given, weight, None, *geometry, sites=elsewhere)
        assert table(z) == {site: expected.get(site, [0, 0]) for site in table(elsewhere)}


def test_voxels_keep_their_near_edge_unless_it_would_lose_an_input(device):
    points = torch.arange(12.0, device=device)[:, None] * torch.tensor([1, 0, 0], device=device)
    x, _ = tapconv.voxelize(points, 1, dtype=torch.float64)
    gave_way = 0
    for k, s, p, d, transposed in itertools.product((1, 2, 3), (1, 2, 3), (0, 1, 3), (1, 2, 3), (False, True)):
        weight, geometry = integers(1, k, 1, 1, 3, device=device), ((s, 1, 1), (p, 0, 0), (d, 1, 1))
        convolve = F.sparse_conv_transpose if transposed else F.sparse_conv
        reached = [[site[1] for _, site in targets(own, (k, 1, 1), *geometry, transposed)] for own in table(x)]
        if any(outputs and max(outputs) < 0 for outputs in reached):
            gave_way += 1
            expected = lattice_conv(x, weight, *geometry, transposed)
        else:
            expected = table(convolve(SparseTensor(x.features, x.coords, (99, 1, 1)), weight, None, *geometry))
            assert convolve(x, weight, None, *geometry).sites.origin == (0, 0, 0)
        assert table(convolve(x, weight, None, *geometry)) == expected
    assert 10 < gave_way < 60


@pytest.mark.parametrize("pooled", [False, True])
def test_four_levels_lose_no_voxel(pooled, device):
    x, _ = tapconv.voxelize(torch.rand(2000, 3, device=device) * torch.tensor([3.1, 1.5, 0.3], device=device), 0.1)
    y = x = x.with_features(torch.ones(len(x.sites), 1, device=device, requires_grad=True))
    for _ in range(4):
        y = F.avg_pool(y, 2) if pooled else F.sparse_conv(y, torch.ones(1, 2, 2, 2, 1, device=device), stride=2)
    assert torch.equal(y.coords, (x.coords // 16).unique(dim=0))
    assert torch.autograd.grad(y.features.sum(), x.features)[0].all()


def test_a_given_grid_keeps_pytorchs_rule(device):
    points = torch.tensor([[0.5, 0.5, 0.5], [2.5, 0.5, 0.5]], device=device)
    y = F.max_pool(tapconv.voxelize(points, 1, (0, 0, 0, 3, 2, 2))[0], 2)
    assert (y.spatial_shape, y.sites.origin, len(y.sites)) == ((1, 1, 1), (0, 0, 0), 1)


class UNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.SubmanifoldConv2d(2, 2, 3)
        self.down = nn.SparseConv2d(2, 2, 3, stride=2, padding=1)
        self.up = nn.SparseConvTranspose2d(2, 2, 3, stride=2, padding=1)

    def forward(self, x):
        x = self.stem(x)
        coarse = self.down(x)
        joined = F.add(F.upsample(F.max_pool(coarse, 2), 2, sites=coarse), coarse)
        pruned = F.prune(joined, joined.features[:, 0] > 0)
        return F.cat([self.up(joined, sites=x), self.up(pruned), F.upsample(coarse, 2)])


def test_a_network_equals_itself_in_the_middle_of_a_large_grid(device):
    model, x = UNet().to(device).double(), scatter((-13, 5), device)
    x.features.requires_grad_()
    shift = torch.tensor([0, 32, 16], device=device)
    y, expected = model(x), on_given_grids(model, x, shift)
    assert torch.equal(y.coords + shift, expected.coords.long())
    torch.testing.assert_close(y.features, expected.features)
    leaves = [x.features, *model.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(z.features.square().sum(), leaves) for z in (y, expected)))


def on_given_grids(model, x, shift):
    """`UNet` where every grid is given, and so must be matched by hand."""
    x = model.stem(SparseTensor(x.features, x.coords + shift, (64, 64)))
    coarse = model.down(x)
    joined = F.add(F.upsample(F.max_pool(coarse, 2), 2, sites=coarse), coarse)
    grown = model.up(F.prune(joined, joined.features[:, 0] > 0))
    grown = SparseTensor(grown.features, grown.coords, (64, 64))
    return F.cat([model.up(joined, sites=x), grown, F.upsample(coarse, 2)])


@needs_tracing
def test_open_sites_cross_a_compiled_graph(device):
    torch.compiler.reset()
    model = UNet().to(device).double()

    def network(x, points):
        y = model(x)
        return y, y.coords, F.sample(y, points)

    compiled = torch.compile(network, backend="aot_eager", fullgraph=True, dynamic=True)
    for corner in (-13, 5), (-6, 20):
        x = scatter(corner, device)
        points = (x.coords[:9] + 0.3).double().requires_grad_()
        (y, *results), (expected, *others) = compiled(x, points), network(x, points)
        assert y.sites.origin == expected.sites.origin
        torch.testing.assert_close(results, others)
        torch.testing.assert_close(F.max_pool(y, 2).dense(), F.max_pool(expected, 2).dense())
        leaves = [points, *model.parameters()]
        torch.testing.assert_close(*(torch.autograd.grad(z[1].square().sum(), leaves) for z in (results, others)))


@needs_tracing
def test_making_open_sites_breaks_a_graph_and_cannot_be_exported(device):
    class Pool(torch.nn.Module):
        def forward(self, features, coords):
            return F.max_pool(SparseTensor(features, coords, None), 2).coords

    torch.compiler.reset()
    for corner in (-13, 5), (3, -8):
        x = scatter(corner, device)
        assert torch.equal(torch.compile(Pool(), backend="eager")(x.features, x.coords), F.max_pool(x, 2).coords)
    with pytest.raises(RuntimeError, match="give a spatial_shape"):
        torch.export.export(Pool(), (x.features, x.coords), strict=False)


def test_sums_join_different_boxes_and_given_grids(device):
    a, b = scatter((-5, 2), device), scatter((-1, -3), device)
    given = SparseTensor(b.features, b.coords + torch.tensor([0, 1, 3], device=device), (7, 7))
    for first, second in (a, b), (a, given), (given, a):
        rows = table(first), table(second)
        total = F.add(first, second)
        assert table(total) == {
            site: [sum(side.get(site, (0, 0))[channel] for side in rows) for channel in range(2)]
            for site in {*rows[0], *rows[1]}
        }
        assert F.max_pool(total, 16).sites.origin[0] == -1
    with pytest.raises(ValueError, match="grids differ"):
        F.add(a, scatter((0,), device))


def test_dense_sampling_curves_and_attention_follow_the_origin(device):
    x = scatter((-1000, 3), device)
    shift = torch.tensor([0, *x.sites.origin], device=device)
    given = SparseTensor(x.features, x.coords - shift, x.spatial_shape)
    assert torch.equal(x.dense(), given.dense())
    assert torch.equal(F.global_max_pool(x), F.global_max_pool(given))
    assert torch.equal(F.attention(x, x, x).features, F.attention(given, given, given).features)
    points = x.coords + 0.75
    for mode in "linear", "nearest":
        assert torch.equal(F.sample(x, points, mode), F.sample(given, points - shift, mode))
    for curve in "z_order", "hilbert":
        codes = F.encode_sites(x, curve)
        assert torch.equal(codes, F.encode_sites(given, curve))
        assert torch.equal(F.decode_sites(codes, x.spatial_shape, curve, origin=x.sites.origin), x.coords)


def test_a_far_origin_rounds_no_point(device):
    coords = torch.tensor([[0, -(10**8)], [0, -1], [0, 0]], device=device)
    x = SparseTensor(torch.tensor([[0.0], [1.0], [2.0]], device=device), coords, None)
    assert F.sample(x, torch.tensor([[0, -1e-30]], device=device), "nearest").item() == 1
    assert F.sample(x, torch.tensor([[0, 0.25]], device=device)).item() == 1.75


def test_openness_survives_copies(device):
    voxels, _ = tapconv.voxelize(torch.rand(50, 3, device=device), 0.2)
    for x in scatter((-5, 2), device), voxels:
        file = io.BytesIO()
        torch.save(x.sites, file)
        file.seek(0)
        loaded = torch.load(file, weights_only=True)
        moved = x.sites._to(torch.device("cpu"))._to(x.features.device, non_blocking=True)
        for sites in loaded, moved, copy.deepcopy(x.sites), pickle.loads(pickle.dumps(x.sites)):
            assert table(F.avg_pool(SparseTensor._on(sites, x.features), 3, 2)) == table(F.avg_pool(x, 3, 2))


def test_empty_sites_and_the_ends_of_int32(device):
    empty = SparseTensor(torch.ones(0, 1, device=device), torch.ones(0, 3, dtype=torch.int64, device=device), None)
    assert (empty.batch_size, F.max_pool(empty, 3).coords.shape) == (0, (0, 3))
    for position in -(2**31), 2**31 - 1:
        x = SparseTensor(torch.ones(1, 1, device=device), torch.tensor([[0, position]], device=device), None)
        assert (x.coords.tolist(), F.max_pool(x, 2).coords.tolist()) == ([[0, position]], [[0, position // 2]])
        with pytest.raises(ValueError, match="32 bits"):
            F.upsample(x, 2)


@pytest.mark.parametrize(
    ("coords", "batch_size", "message"),
    [
        ([[-1, 0]], None, "negative batch index"),
        ([[2, 0]], 2, "not below the batch size 2"),
        ([[0, 2**31]], None, "32 bits"),
        ([[0, -(2**30)], [0, 2**30]], None, "extents must be between"),
        ([[0]], None, "1 to 4 axes"),
        ([0, 0], None, "1 to 4 axes"),
    ],
)
def test_bad_coordinates(coords, batch_size, message, device):
    with pytest.raises(ValueError, match=message):
        Sites(torch.tensor(coords, device=device), batch_size=batch_size)
