"""Pooling, in windows and over whole samples."""

import math

import pytest
import torch

from problems import PRECISIONS, make_sites
from scenes import FLOATING, SAMPLES, Scene, column, over_scenes, read
from tapconv import SparseTensor
from tapconv import functional as F


def maximum(features, rows):
    """Over the last axis of `rows`. Of equal values the first wins."""
    values = read(features, rows, -math.inf)
    return values.gather(1, values.argmax(1, keepdim=True)).squeeze(1).where((rows >= 0).any(1, keepdim=True), 0)


def total(features, rows):
    return read(features, rows).sum(1)


def mean(features, rows):
    return total(features, rows) / (rows >= 0).sum(1, keepdim=True).clamp(min=1)


@over_scenes
@pytest.mark.parametrize(("pool", "reference"), [(F.max_pool, maximum), (F.avg_pool, mean), (F.sum_pool, total)])
def test_windows(pool, reference, dimensions, precision, device):
    scene = Scene(dimensions, precision, device)
    kernel, stride = scene.draw(1 + (dimensions < 3), 3), scene.draw(1, 3)
    padding = tuple(scene.random.randrange(size) for size in kernel)

    windows = torch.nn.functional.pad(scene.owners(), [pad for pad in reversed(padding) for _ in "lr"], value=-1)
    for axis in range(dimensions):
        windows = windows.unfold(1 + axis, kernel[axis], stride[axis])
    windows = windows.flatten(1 + dimensions)
    reached = (windows >= 0).any(-1)

    def operation(features):
        result = pool(scene.tensor(features), kernel, stride, padding)
        assert result.spatial_shape == reached.shape[1:]
        return result

    scene.check(operation, lambda features: reference(features, windows[reached]), reached.nonzero())


def test_max_pool_equals_pytorch_even_in_ties(device):
    coords, grid = make_sites(400)
    features = torch.randint(1, 4, (400, 8), device=device).double().requires_grad_()
    x = SparseTensor(features, coords.to(device), grid)
    actual, expected = F.max_pool(x, 3, 2, 1).dense(), torch.nn.functional.max_pool3d(x.dense(), 3, 2, 1)
    grad = torch.randint_like(expected, 1, 9)
    assert torch.equal(actual, expected)
    assert torch.equal(*(torch.autograd.grad(result, features, grad)[0] for result in (actual, expected)))


@over_scenes
@pytest.mark.parametrize(
    ("pool", "reference"), [(F.global_max_pool, maximum), (F.global_avg_pool, mean), (F.global_sum_pool, total)]
)
def test_samples(pool, reference, dimensions, precision, device):
    scene = Scene(dimensions, precision, device, rows=[40, 300, 1000, 4500][dimensions - 1])
    rows = torch.arange(len(scene.coords)).where(scene.coords[:, 0] == torch.arange(SAMPLES)[:, None], -1)
    scene.check(lambda features: pool(scene.tensor(features)), lambda features: reference(features, rows))


@pytest.mark.parametrize("sizes", [[32768], [31, 32, 33, 0, 1024, 1], [70001, 5, 33000]], ids=str)
def test_long_samples_are_exact_on_integers(sizes, device):
    samples = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    features = torch.randint(-50000, 50000, (len(samples), 3)).double()
    x = SparseTensor(features.to(device), torch.stack([samples, samples * 0], 1).to(device), (1,))
    parts = [part if len(part) else features.new_zeros(1, 3) for part in features.split(sizes)]
    assert torch.equal(F.global_max_pool(x).cpu(), torch.stack([part.amax(0) for part in parts]))
    assert torch.equal(F.global_avg_pool(x).cpu(), torch.stack([part.sum(0) / len(part) for part in parts]))


def test_half_precision_is_summed_in_float32(device):
    features = torch.full((5000, 8), 60000.0, dtype=torch.float16, device=device)
    x = SparseTensor(features, torch.arange(5000, device=device)[:, None] * torch.arange(2, device=device), (5000,))
    assert F.global_avg_pool(x).unique().tolist() == [60000]
    assert F.avg_pool(x, 4).features.unique().tolist() == [60000]


def test_negative_window(device):
    x = column([-3, -1], [[0, 0, 0, 0], [0, 1, 0, 0]], (2, 2, 2), device)
    y = F.max_pool(x, 2)
    y.features.sum().backward()
    assert y.features.tolist() == [[-1]]
    assert x.features.grad.tolist() == [[0], [1]]


def test_grid_beyond_32_bits(device):
    y = F.max_pool(column([7], [[31, 65535, 65535]], (65536, 65536), device), 2, 2)
    assert (y.coords.tolist(), y.features.tolist()) == ([[31, 32767, 32767]], [[7]])


@pytest.mark.parametrize("precision", FLOATING)
@pytest.mark.parametrize("pool", [lambda x: F.max_pool(x, 3).features, F.global_max_pool], ids=["window", "global"])
def test_nan_and_infinity_in_a_maximum(pool, precision, device):
    nan, inf = math.nan, math.inf
    values = [[nan, 1, inf, -inf, nan], [inf, nan, 2, -inf, nan], [1, 2, nan, -inf, 3]]
    features = torch.tensor(values, dtype=PRECISIONS[precision], device=device, requires_grad=True)
    result = pool(SparseTensor(features, torch.tensor([[0, 0], [0, 1], [0, 2]], device=device), (3,)))
    result.sum().backward()
    assert str(result.tolist()) == "[[nan, nan, nan, -inf, nan]]"
    assert features.grad.tolist() == [[1, 0, 0, 1, 1], [0, 1, 0, 0, 0], [0, 0, 1, 0, 0]]


def test_a_site_that_no_window_reaches(device):
    x = column([5], [[0, 4]], (5,), device)
    y = F.avg_pool(x, 2)
    y.features.sum().backward()
    assert (y.features.shape, y.spatial_shape, x.features.grad.tolist()) == ((0, 1), (2,), [[0]])
