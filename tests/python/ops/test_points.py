"""Batches, and features on their way from points to sites and back."""

import itertools
import math

import pytest
import torch

import tapconv
from lattice import assert_close_with_gradients, box, leaf, neighbours, signed_sites, tent_weights
from tapconv import Sites, SparseTensor
from tapconv import functional as F

REDUCTIONS = {
    "mean": lambda values: sum(values) / len(values),
    "sum": sum,
    "max": max,
    "first": lambda values: values[0],
    "mode": lambda values: max(sorted(values), key=lambda value: sum(bool(value == other) for other in values)),
}


def make_input(device, channels=3, **options):
    coords = signed_sites(**options)
    return SparseTensor(leaf(len(coords), channels, device=device), coords.to(device)), coords


def make_points(device, count=60, dimensions=3):
    points = torch.cat([torch.randint(2, (count, 1)), torch.rand(count, dimensions) * 8 - 4], dim=1)
    return points.to(device, torch.float64).requires_grad_()


def test_collate_and_unbind(device):
    pair, far = make_input(device)[0], make_input(device, samples=1, low=1000, high=1004)[0]
    empty = SparseTensor(pair.features[:0], pair.coords[:0])
    batch = tapconv.collate([far, empty, pair])
    moved = pair.coords + torch.tensor([2, 0, 0, 0], device=device)
    assert batch.batch_size == 4 and torch.equal(batch.coords, torch.cat([far.coords, moved]))
    assert_close_with_gradients(batch.features, torch.cat([far.features, pair.features]), [far.features, pair.features])
    assert tapconv.collate([empty, far]).origin == far.origin

    samples = batch.unbind()
    assert [x.batch_size for x in samples] == [1] * 4 and len(samples[1]) == 0 and empty.unbind() == ()
    own = pair.coords[:, 0] == 1
    assert torch.equal(samples[3].coords[:, 1:], pair.coords[own, 1:]) and not samples[3].coords[:, 0].any()
    assert_close_with_gradients(samples[3].features, pair.features[own], [pair.features])
    weight = leaf(2, 3, 3, 3, 3, device=device)
    for x, y in zip(samples, F.submanifold_conv(batch, weight).unbind(), strict=True):
        torch.testing.assert_close(F.submanifold_conv(x, weight).features, y.features)


def test_a_sample_keeps_its_edges_in_a_batch(device):
    points = torch.rand(100, 3, device=device)
    given, at_zero = (tapconv.voxelize(points, 0.25, bounds)[0] for bounds in ((0, 0, 0, 1, 1, 1), None))
    edgeless = SparseTensor(given.features, given.coords)
    empty, weight = SparseTensor(given.features[:0], given.coords[:0]), torch.ones(1, 3, 3, 3, 3, device=device)
    for x, cells in (given, range(4)), (at_zero, range(5)), (edgeless, range(-1, 5)):
        near = {
            tuple(map(sum, zip(site[1:], step, strict=True)))
            for site in x.coords.tolist()
            for step in box(*[(-1, 0, 1)] * 3)
        }
        y = F.sparse_conv(tapconv.collate([x, empty, x]), weight, padding=1).unbind()[2]
        assert y.coords[:, 1:].tolist() == [list(site) for site in sorted(near) if set(site) <= set(cells)]
    for pair in itertools.permutations([given, at_zero, edgeless], 2):
        with pytest.raises(ValueError, match="other sites in the batch than alone"):
            tapconv.collate(pair)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_default_data_loader_collates(workers):
    scans = [tapconv.voxelize(torch.rand(20 * size, 3), 0.2, (0, 0, 0, 1, 1, 1))[0] for size in (1, 2, 3)]
    items = [{"x": x, "labels": x.with_features(x.coords[:, 1:2].long()), "id": 7} for x in scans]
    [batch] = torch.utils.data.DataLoader(items, batch_size=3, num_workers=workers)
    assert torch.equal(batch["x"].dense(), torch.cat([x.dense() for x in scans]))
    assert torch.equal(batch["labels"].features, batch["x"].coords[:, 1:2]) and batch["id"].tolist() == [7] * 3


def test_broadcast(device):
    (x, coords), values = make_input(device), leaf(2, 5, device=device)
    y = F.broadcast(values, x)
    assert y.sites is x.sites
    assert_close_with_gradients(y.features, values.cpu()[coords[:, 0]], [values])


@pytest.mark.parametrize("stride", [1, (2, 3, 1)])
def test_find_rows(stride, device):
    coords = signed_sites(300, low=-3, high=3).repeat(2, 1)
    sites, points = Sites(coords.to(device)), make_points(device, 200).detach()
    cells = torch.cat([points[:, :1].cpu(), (points[:, 1:].cpu() / torch.tensor(stride)).floor()], dim=1).long()
    expected = neighbours(coords, cells, [(0, 0, 0)]).view(4, 50).int()
    assert 0 < (expected < 0).sum() < 190
    for query in points, points.floor().half(), points.floor().long():
        assert torch.equal(F.find_rows(sites, query.view(4, 50, 4), stride).cpu(), expected)


def test_find_rows_finds_nothing_for_points_that_are_nowhere(device):
    sites = Sites(torch.tensor([[0, 0], [0, -1]], device=device))
    floating = torch.tensor([[0, math.nan], [0, math.inf], [0, -math.inf], [math.nan, 0], [1, 0]], device=device)
    assert F.find_rows(sites, floating).tolist() == [-1] * 5
    assert F.find_rows(sites, torch.tensor([[0, 2**32], [2**32, 0], [0, -1]], device=device)).tolist() == [-1, -1, 1]


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_pool_points(reduction, device):
    sites, rows = Sites(torch.tensor([[0, cell] for cell in range(9)], device=device)), torch.randint(-1, 8, (60,))
    values = torch.randint(-4, 2, (60, 2), device=device).double().requires_grad_()
    # Python's `max` and `sorted` keep the first of equal values, which is the point that gets the gradient.
    expected = [
        REDUCTIONS[reduction](list(group)) if len(group := column[rows == row]) else column.new_zeros(())
        for row in range(9)
        for column in values.cpu().unbind(1)
    ]
    y = F.pool_points(values, rows.to(device), sites, reduction)
    assert y.sites is sites
    assert_close_with_gradients(y.features, torch.stack(expected).view(9, 2), [values])
    assert not F.pool_points(values[:0], rows[:0].to(device), sites, reduction).features.any()


def test_labels_stay_labels(device):
    points = torch.tensor([[0, 0, 0], [0.1, 0, 0], [0.2, 0, 0], [5, 0, 0], [5, 0, 0]], device=device)
    x, rows = tapconv.voxelize(points, 1)
    labels = torch.tensor([1, 2**40 + 1, 2**40 + 1, 9, 1], device=device)
    assert F.pool_points(labels[:, None], rows, x, "mode").features.tolist() == [[2**40 + 1], [1]]


@pytest.mark.parametrize("stored", [torch.int64, torch.float64])
@pytest.mark.parametrize(
    ("label", "narrow", "wide"),
    [
        (259 + (300 << 16), torch.float32, torch.float64),
        (259, torch.bfloat16, torch.float16),
        (70_000, torch.float16, torch.float32),
    ],
)
def test_voxelize_rounds_no_label(stored, label, narrow, wide, device):
    points = torch.tensor([[2049, 0, 0, label], [2049, 0, 0, label], [2051, 0, 0, 3]], dtype=stored, device=device)
    assert tapconv.voxelize(points, 1, dtype=wide, reduce="mode")[0].features[:, 3].tolist() == [label, 3]
    with pytest.raises(ValueError, match=f"column 3 has the label {label},"):
        tapconv.voxelize(points, 1, dtype=narrow, reduce="mode")
    assert tapconv.voxelize(points, 1, dtype=narrow, reduce="first")[0].dtype is narrow


def test_voxelize_rounds_measurements_but_no_label_beyond_float64(device):
    points = torch.tensor([[0, 0, 0, 0.1], [2, 0, 0, 2**24 + 1]], dtype=torch.float64, device=device)
    assert torch.equal(tapconv.voxelize(points, 1, reduce="mode")[0].features, points.float())
    with pytest.raises(ValueError, match=f"the label {2**53 + 1},"):
        tapconv.voxelize(torch.tensor([[0, 0, 0, 2**53 + 1]], device=device), 1, dtype=torch.float64, reduce="mode")


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("row", [-2, 2, 2**32])
def test_rows_that_do_not_exist_are_refused(reduction, row, device):
    sites = Sites(torch.tensor([[0, 0], [0, 1]], device=device))
    with pytest.raises(ValueError, match=f"below the 2 sites, but they run from {row} to {row}"):
        F.pool_points(torch.ones(1, 1, device=device), torch.tensor([row], device=device), sites, reduction)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="older tracers cannot follow the sparse layers")
def test_rows_are_checked_within_a_graph_and_under_vmap():
    sites, values, rows = Sites(torch.tensor([[0, 0], [0, 1]]), (2,)), torch.ones(3, 1), torch.tensor([1, -1, 1])

    def pool(rows):
        return F.pool_points(values, rows, sites, "first").features

    compiled = torch.compile(pool, fullgraph=True, backend="aot_eager")
    for call, error in (compiled, RuntimeError), (lambda rows: torch.vmap(pool)(rows[None])[0], ValueError):
        assert call(rows).tolist() == [[0], [1]]
        with pytest.raises(error, match="rows must be -1 or"):
            call(rows + 1)


@pytest.mark.parametrize("dimensions", [1, 3])
@pytest.mark.parametrize("normalize", [False, True])
def test_splat_and_sample(normalize, dimensions, device):
    x, coords = make_input(device, rows=4 * 4**dimensions, dimensions=dimensions)
    points, features = make_points(device, dimensions=dimensions), leaf(60, 2, device=device)
    weights = tent_weights(points, coords + torch.tensor([0] + [0.5] * dimensions))

    def combined(matrix, values):
        totals = matrix.sum(1, keepdim=True)
        return matrix @ values.cpu() / (totals.where(totals > 0, 1) if normalize else 1)

    splatted, sampled = F.splat(features, points, x, normalize), F.sample(x, points, normalize=normalize)
    assert splatted.sites is x.sites
    assert_close_with_gradients(splatted.features, combined(weights.T, features), [features, points])
    assert_close_with_gradients(sampled, combined(weights, x.features), [x.features, points])
    torch.testing.assert_close(F.splat(features, points.detach(), x, normalize).features, splatted.features)


def test_splat_and_sample_have_second_derivatives(device):
    x, _ = make_input(device, 1, rows=30, dimensions=2, low=-2, high=2)
    points = (make_points(device, 5, 2).detach() * torch.tensor([1, 0.4, 0.4], device=device))[:, 1:].requires_grad_()

    def there_and_back(features, positions):
        points = torch.nn.functional.pad(positions, (1, 0))
        return F.sample(F.splat(features, points, x), points, normalize=False)

    assert torch.autograd.gradgradcheck(there_and_back, (leaf(5, 1, device=device), points))


def test_splat_keeps_a_nan_to_its_own_cell(device):
    points = torch.tensor([[0, 0.5], [0, 1.5], [0, math.nan]], device=device, requires_grad=True)
    sites = Sites(torch.tensor([[0, 0], [0, 1]], device=device))
    y = F.splat(torch.tensor([[math.nan], [2], [3]], device=device).half(), points, sites)
    assert y.dtype is torch.float16 and y.features[0].isnan() and y.features[1] == 2


@pytest.mark.parametrize("bounds", [None, ((-1, 0, 0), (3, 3, 2))])
def test_voxelize_a_batch_with_a_reduction_for_each_column(bounds, device):
    names = ["mean", "max", "first", "sum", "mode"]
    clouds = [torch.cat([torch.rand(n, 4) * 3 - n / 100, torch.randint(3, (n, 1))], 1).double() for n in (50, 0, 90)]
    clouds[0][0, 0] = clouds[0][1, 3] = clouds[2][:9, 4] = math.nan
    clouds = [cloud.to(device).requires_grad_() for cloud in clouds]
    x, rows, origins = tapconv.voxelize(clouds, 1, bounds, dtype=torch.float64, reduce=names, return_origin=True)

    voxels, keys = {}, []
    for sample, cloud in enumerate(cloud.cpu() for cloud in clouds):
        finite = [point[:3].tolist() for point in cloud if point[:3].isfinite().all()]
        origin = list(bounds[0]) if bounds else [min(axis) for axis in zip(*finite or [[0, 0, 0]], strict=True)]
        assert origins[sample].tolist() == origin
        for point in cloud:
            cell = (point[:3].detach() - torch.tensor(origin, dtype=torch.float64)).floor()
            inside = cell.isfinite().all() and (not bounds or ((cell >= 0) & (cell < torch.tensor([4, 3, 2]))).all())
            keys.append((sample, *cell.int().tolist()) if inside else None)
            voxels.setdefault(keys[-1], []).append(point)
    sites = sorted(filter(None, voxels))
    assert x.batch_size == 3 and x.coords.tolist() == list(map(list, sites))
    assert rows.tolist() == [sites.index(key) if key else -1 for key in keys]
    expected = [
        REDUCTIONS[name](values) if (values := [p[c] for p in voxels[site] if p[c].isfinite()]) else torch.zeros(())
        for site in sites
        for c, name in enumerate(names)
    ]
    assert_close_with_gradients(x.features, torch.stack(expected).view(-1, 5), clouds[::2])
    assert torch.equal(tapconv.voxelize(clouds[2], 1, bounds, return_origin=True)[2], origins[2])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, r: tapconv.collate([]), ValueError, "must not be empty"),
        (lambda x, r: tapconv.collate(x), TypeError, "not a single one"),
        (lambda x, r: tapconv.collate([x, x.features]), TypeError, "tensor 1 must be a tapconv.SparseTensor"),
        (lambda x, r: tapconv.collate([x, x.float()]), ValueError, "tensor 1 has 3 channels of torch.float32"),
        (
            lambda x, r: tapconv.collate([SparseTensor.from_dense(r.view(1, 1, -1)[..., :n]) for n in (2, 3)]),
            ValueError,
            "grids differ",
        ),
        (lambda x, r: F.broadcast(x.features, x), ValueError, r"must be \[2, channels\]"),
        (lambda x, r: F.find_rows(x, x.coords[:, 1:]), ValueError, r"must be \[..., 4\]"),
        (lambda x, r: F.find_rows(x, x.coords > 0), TypeError, "floating or integer"),
        (lambda x, r: F.pool_points(r[:, None], r, x), TypeError, 'for labels, use reduce="mode"'),
        (lambda x, r: F.pool_points(x.features, r, x, "median"), ValueError, "reduce must be one of"),
        (lambda x, r: F.pool_points(x.features, r.float(), x), TypeError, "rows must hold integers"),
        (lambda x, r: F.pool_points(x.features[1:], r, x), ValueError, "one row per point"),
        (lambda x, r: F.splat(x.features, x.coords, x), TypeError, "points must be floating"),
        (lambda x, r: tapconv.voxelize(x.features, 1, reduce=["mean"]), ValueError, "1 entries, .* 3 columns"),
        (lambda x, r: tapconv.voxelize(x.features, 1, reduce="median"), ValueError, "reduce must be one of"),
    ],
)
def test_bad_arguments(call, error, message, device):
    x, _ = make_input(device)
    with pytest.raises(error, match=message):
        call(x, torch.arange(len(x), device=device))
