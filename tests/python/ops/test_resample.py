"""Upsampling, pruning, unions, sampling at points, and dense copies."""

import itertools
import math

import pytest
import torch

from scenes import SAMPLES, Scene, column, over_scenes, read
from tapconv import Sites, SparseTensor
from tapconv import functional as F


def children(owners, scale):
    for axis, factor in enumerate(scale):
        owners = owners.repeat_interleave(factor, 1 + axis)
    return owners


@over_scenes
def test_upsample_to_all_children(dimensions, precision, device):
    scene = Scene(dimensions, precision, device, rows=60)
    scale = scene.draw(1 + (dimensions < 3), 3)
    parents = children(scene.owners(), scale)
    scene.check(
        lambda features: F.upsample(scene.tensor(features), scale),
        lambda features: features[parents[parents >= 0]],
        (parents >= 0).nonzero(),
    )


@over_scenes
def test_upsample_onto_sites(dimensions, precision, device):
    scene = Scene(dimensions, precision, device)
    scale = scene.draw(2, 3)
    grid = [extent * factor + scene.random.choice([-1, 0, 1]) for extent, factor in zip(scene.grid, scale, strict=True)]
    coords = torch.stack([torch.randint(extent, (500,)) for extent in (2, *grid)], 1)
    parents = torch.nn.functional.pad(children(scene.owners(), scale), (0, 1) * dimensions, value=-1)
    sites = Sites(coords.to(device), grid, SAMPLES)
    scene.check(
        lambda features: F.upsample(scene.tensor(features), scale, sites),
        lambda features: read(features, parents[coords.unbind(1)]),
        coords,
    )


@over_scenes
def test_prune(dimensions, precision, device):
    scene = Scene(dimensions, precision, device)
    keep = torch.rand(len(scene.coords)) < 0.6
    scene.check(lambda rows: F.prune(scene.tensor(rows), keep.to(device)), lambda rows: rows[keep], scene.coords[keep])


@over_scenes
@pytest.mark.parametrize(
    ("join", "reference", "parts"),
    [(lambda x: F.add(*x), sum, 2), (F.cat, lambda x: torch.cat(x, 1), 3)],
    ids=["add", "cat"],
)
def test_union(join, reference, parts, dimensions, precision, device):
    scene = Scene(dimensions, precision, device)
    pieces = scene.coords.chunk(parts)
    union = scene.owners() >= 0
    rows = [scene.owners(piece)[union] for piece in pieces]
    assert ((rows[0] >= 0) & (rows[1] >= 0)).any()
    scene.check(
        lambda features: join(list(map(scene.tensor, features.chunk(parts), pieces))),
        lambda features: reference(list(map(read, features.chunk(parts), rows))),
        union.nonzero(),
    )


def test_the_same_sites_keep_their_rows(device):
    x = column([1, 2, 3], [[0, 2], [0, 0], [0, 2]], (3,), device)
    total, both = F.add(x, x), F.cat([x, x])
    assert total.sites is both.sites is x.sites
    assert (total.features.tolist(), both.features.tolist()) == ([[2], [4], [6]], [[1, 1], [2, 2], [3, 3]])


@over_scenes
@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_sample(mode, dimensions, precision, device):
    scene = Scene(dimensions, precision, device)
    points = torch.rand(400, 1 + dimensions) * (torch.tensor([0, *scene.grid]) + 2) - 1
    points[:, 0] = torch.randint(2, (400,))
    points[:100] = scene.coords[0] + torch.rand(100, 1 + dimensions) * 0.99  # Many gradients for one row.
    points = points.double() if precision == "fp64" else points

    border = 2
    owners = torch.nn.functional.pad(scene.owners(), (border, border) * dimensions, value=-1)
    position = points[:, None, 1:].double()
    if mode == "nearest":
        cells = position.floor()
        weights = torch.ones(400, 1).double()
    else:
        cells = (position - 0.5).floor() + torch.tensor(list(itertools.product((0, 1), repeat=dimensions)))
        weights = (1 - (position - cells - 0.5).abs()).prod(-1)
    rows = owners[(points[:, :1].long(), *(cells.long() + border).unbind(-1))]
    weights = torch.nn.functional.normalize(weights * (rows >= 0), p=1, eps=1e-300)
    scene.check(
        lambda features: F.sample(scene.tensor(features), points.view(4, 100, -1).to(device), mode),
        lambda features: (read(features, rows) * weights[..., None]).sum(1).view(4, 100, -1),
    )


def test_sampling_a_solid_grid_equals_pytorch(device):
    dense = torch.rand(1, 3, 4, 5, 6, dtype=torch.float64, device=device) + 1
    unit = torch.rand(200, 3, dtype=torch.float64, device=device)
    points = torch.nn.functional.pad(unit * torch.tensor([4, 5, 6], device=device), (1, 0))
    grid = (2 * unit - 1).flip(1).view(1, 1, 1, -1, 3)
    expected = torch.nn.functional.grid_sample(dense, grid, padding_mode="border", align_corners=False)
    torch.testing.assert_close(F.sample(SparseTensor.from_dense(dense), points), expected.view(3, -1).T)


@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_points_that_miss(mode, device):
    x = column([3, math.nan], [[0, 0], [0, 1]], (4,), device)
    misses = [[0, value] for value in (math.nan, math.inf, -math.inf, 1e30, -0.5, 2.5, 2.0**32 + 0.5)]
    misses += [[sample, 0.5] for sample in (-1, 1, math.nan, 1e30)]
    points = torch.tensor([[0, 0.5], *misses], dtype=torch.float64, device=device)
    assert F.sample(x, points, mode).flatten().tolist() == [3] + [0] * len(misses)


@over_scenes
def test_dense_and_back(dimensions, precision, device):
    scene = Scene(dimensions, precision, device)
    owners = scene.owners()
    scene.check(lambda rows: scene.tensor(rows).dense(), lambda rows: read(rows, owners).movedim(-1, 1))
    scene.check(
        lambda features: SparseTensor.from_dense(scene.tensor(features).dense()),
        lambda features: features[owners[owners >= 0]],
        (owners >= 0).nonzero(),
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_from_dense_drops_both_zeros_and_keeps_nan(dtype, device):
    dense = torch.tensor([[[0.0, -0.0, math.nan, -1]]], dtype=dtype, device=device)
    assert SparseTensor.from_dense(dense).coords.tolist() == [[0, 2], [0, 3]]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.int64])
def test_dense_labels(dtype, device):
    dense = torch.tensor([[[0, 1, -(2**31), 0, 7]]], device=device).to(dtype)
    x = SparseTensor.from_dense(dense)
    assert (x.features.dtype, x.dense().dtype, len(x.sites)) == (dtype, dtype, dense.count_nonzero())
    assert torch.equal(x.dense(), dense)


def test_points_get_the_gradient_of_grid_sample(device):
    dense = (torch.rand(1, 3, 5, 6, dtype=torch.float64) + 1).to(device)
    positions = torch.rand(40, 2, dtype=torch.float64) * 3.9 + 0.5
    positions[:4] = torch.tensor([[1.5, 2.5], [2.5, 1.25], [2.0, 3.0], [0.5, 0.5]])  # Centres and edges.
    positions = positions.to(device).requires_grad_()
    # In a grid of 8 by 8, normalising moves no position off its centre.
    padded = torch.nn.functional.pad(dense, (0, 2, 0, 3))
    expected = torch.nn.functional.grid_sample(padded, (positions.flip(1) / 4 - 1)[None, None], align_corners=False)
    actual = F.sample(SparseTensor.from_dense(dense), torch.nn.functional.pad(positions, (1, 0)))
    gradients = [torch.autograd.grad(values.sin().sum(), positions) for values in (actual, expected)]
    torch.testing.assert_close(*gradients)


def test_points_among_absent_sites_are_differentiable_twice(device):
    dense = torch.randn(2, 2, 4, 4, dtype=torch.float64) * (torch.rand(2, 1, 4, 4) < 0.5)
    x = SparseTensor.from_dense(dense.to(device))
    points = torch.rand(12, 3, dtype=torch.float64) * torch.tensor([2, 5, 5])
    inputs = x.features.requires_grad_(), points.to(device).requires_grad_()

    def sample(features, points):
        return F.sample(x.with_features(features), points)

    assert torch.equal(sample(*inputs), sample(inputs[0], inputs[1].detach()))
    assert torch.autograd.gradcheck(sample, inputs)
    assert torch.autograd.gradgradcheck(sample, inputs, fast_mode=True)


@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_points_that_cannot_move_the_result_get_zeros(mode, device):
    x = SparseTensor(torch.tensor([[3.0]], device=device).half(), torch.tensor([[0, 1]], device=device), (4,))
    rows = [[0, 1.2], [0, 0.5], [0, 3.9], [0, torch.nan], [0, torch.inf], [torch.nan, 1]]
    points = torch.tensor(rows, device=device, requires_grad=True)
    values = F.sample(x, points, mode)
    values.sum().backward()
    assert (values.dtype, values[:, 0].tolist()) == (torch.float16, [3, 0, 0, 0, 0, 0])
    assert points.grad.tolist() == [[0, 0]] * 6
