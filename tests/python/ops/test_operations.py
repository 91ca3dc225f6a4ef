"""What all the operations other than convolution have in common, tested through their layers."""

import pytest
import torch

from problems import make_sites, poisoned_memory
from scenes import column, values_of
from tapconv import SparseTensor, _core, nn
from tapconv import functional as F
from tapconv._grid import Geometry


def shifted(x):
    return SparseTensor(x.features, x.coords // 2, x.spatial_shape, x.batch_size, check=False)


def points_for(x):
    return torch.tensor([[0, 2.7, 1.2], [1, 1.4, 0.6], [1, 2.2, 0.1]], device=x.features.device)


# Each is a layer, the function that it must equal, and the further arguments of both.
OPERATIONS = {
    "max_pool": (nn.MaxPool(3, 2, 1), lambda x: F.max_pool(x, 3, 2, 1), None),
    "avg_pool": (nn.AvgPool(2), lambda x: F.avg_pool(x, 2, 2), None),
    "global_max_pool": (nn.GlobalMaxPool(), F.global_max_pool, None),
    "global_avg_pool": (nn.GlobalAvgPool(), F.global_avg_pool, None),
    "upsample": (nn.Upsample((2, 1)), lambda x: F.upsample(x, (2, 1)), None),
    "upsample_onto": (nn.Upsample(1), lambda x, sites: F.upsample(x, 1, sites), shifted),
    "prune": (nn.Prune(), F.prune, lambda x: x.coords[:, 1] != 1),
    "add": (nn.Add(), F.add, shifted),
    "cat": (nn.Cat(), lambda *tensors: F.cat(tensors), shifted),
    "linear": (nn.Sample(), F.sample, points_for),
    "nearest": (nn.Sample("nearest"), lambda x, points: F.sample(x, points, "nearest"), points_for),
    "dense": (nn.ToDense(), SparseTensor.dense, None),
    "from_dense": (nn.Sequential(nn.ToDense(), nn.FromDense()), lambda x: SparseTensor.from_dense(x.dense()), None),
}
COORDS, GRID = make_sites(14, 2, distinct=11)


@pytest.fixture(params=OPERATIONS)
def name(request):
    return request.param


def apply(name, features, coords=COORDS, as_layer=True):
    layer, function, argument = OPERATIONS[name]
    x = SparseTensor(features, coords.to(features.device), GRID, 3, check=False)
    return values_of((layer if as_layer else function)(x, *([argument(x)] if argument else [])))


def test_a_layer_equals_its_function_and_has_no_state(name, device):
    features = torch.randn(14, 3, device=device)
    result = apply(name, features)
    assert result.any()
    assert torch.equal(result, apply(name, features, as_layer=False))
    assert not OPERATIONS[name][0].state_dict()


def test_second_derivatives(name, device):
    features = torch.randn(14, 2, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda rows: apply(name, rows).square(), features, fast_mode=True)


@pytest.mark.sanitizer
def test_no_sites(name, device):
    features = torch.zeros(0, 3, device=device, requires_grad=True)
    with poisoned_memory():
        result = apply(name, features, COORDS[:0])
        result.sum().backward()
    assert not result.any()
    assert result.shape[1] == (6 if name == "cat" else 3)
    assert features.grad.shape == (0, 3)


@pytest.mark.sanitizer
@pytest.mark.parametrize("layout", ["strided", "misaligned"])
def test_awkward_memory(layout, name, device):
    storage = torch.randn(14 * 32, dtype=torch.float16, device=device)
    awkward = storage.view(14, 32)[:, :16] if layout == "strided" else storage[1 : 1 + 14 * 16].view(14, 16)
    results = []
    for features in awkward.detach(), awkward.clone():
        result = apply(name, features.requires_grad_())
        results.append((result, *torch.autograd.grad(result.sum(), features)))
    assert all(map(torch.equal, *results))


@pytest.mark.sanitizer
def test_unchecked_sites_do_no_harm(name, device):
    bad = torch.tensor([[3, 0, 0], [-1, 0, 0], [0, -5, 0], [0, 0, 2**31 - 1], [2**31 - 1, 1, 1]], dtype=torch.int32)
    features = torch.randn(19, 4, device=device, requires_grad=True)
    with poisoned_memory():
        result = apply(name, features, torch.cat([bad, COORDS]))
        result.sum().backward()
    assert result.isfinite().all()
    assert features.grad.isfinite().all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: F.max_pool(x.features, 2), TypeError, "x must be a tapconv.SparseTensor, not Tensor"),
        (lambda x: F.max_pool(x, 0), ValueError, "kernel_size must be positive"),
        (lambda x: F.avg_pool(x, (2, 2)), ValueError, "kernel_size must be one integer or 1"),
        (lambda x: F.avg_pool(x, 2, padding=-1), ValueError, "padding must be zero or positive"),
        (lambda x: F.global_avg_pool(x.to(torch.int32)), ValueError, "must be float16, .* not int32"),
        (lambda x: F.upsample(x, 2, x), ValueError, r"\(4,\), is not \(4,\) upsampled by \(2,\)"),
        (lambda x: F.upsample(x, 2, x.coords), TypeError, "sites must be a tapconv.Sites"),
        (lambda x: F.prune(x, x.features[:, 0]), TypeError, "keep must hold booleans"),
        (lambda x: F.prune(x.to(torch.bool), x.coords[:, 1] > 0), ValueError, r"or float64 \(for indices.*torch\.bool"),
        (lambda x: F.prune(x, x.features[:1, 0] > 0), ValueError, r"keep must have shape \[2\], not \[1\]"),
        (lambda x: F.add(x, F.cat([x, x])), ValueError, "cannot add 1 channels and 2"),
        (lambda x: F.cat([x, F.upsample(x, 2)]), ValueError, r"grids differ: \(4,\) and \(8,\)"),
        (lambda x: F.cat([]), ValueError, "must not be empty"),
        (lambda x: F.sample(x, x.coords), TypeError, "points must be floating"),
        (lambda x: F.sample(x, x.features), ValueError, r"points must be \[\.\.\., 2\]"),
        (lambda x: F.sample(x, x.coords.float(), "cubic"), ValueError, "mode must be linear or nearest"),
        (lambda x: SparseTensor.from_dense(x.features.view(2, *[1] * 6)), ValueError, "1 to 4"),
    ],
)
def test_bad_arguments(call, error, message, device):
    with pytest.raises(error, match=message):
        call(column([1, 2], [[0, 0], [0, 3]], (4,), device))


def test_the_library_refuses_what_would_corrupt_memory(device):
    x = column([1, 2], [[0, 0], [0, 3]], (4,), device)
    features, table = x.features.detach(), (x.coords.clone(), None, False)
    one_way = x.sites._map_onto(x.sites, Geometry((1,), (1,), (0,), (1,)), reversible=False, channelwise=True)
    two, three, (total, _, most) = features.new_empty(2, 1), features.new_empty(3, 1), _core.Reduction
    for call, message in [
        (lambda: _core.reduce(table, total, features, three, None), r"rows must have shape \[3, 2\]"),
        (lambda: _core.reduce((table[0], features, False), total, features, two, None), "weights must have shape"),
        (lambda: _core.reduce(table, most, features, two, x.coords), r"must have shape \[2, 1\]"),
        (lambda: _core.reduce(one_way, total, features, three, None), "output has 3 rows, but the map has 2"),
        (lambda: _core.reduce_grad(table, most, features, two, None), "gradient of a mean or maximum needs"),
        (lambda: _core.reduce_grad(one_way, total, features, two, None), "needs a reversible map"),
        (lambda: _core.reduce(table, total, features, features, None), "output overlaps input"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_threads_make_no_difference(name):
    coords = torch.stack([torch.randint(extent, (9000,)) for extent in (2, *GRID)], 1)
    features = torch.randn(9000, 40, requires_grad=True)
    results = []
    for threads in 3, 1:
        torch.set_num_threads(threads)
        result = apply(name, features, coords)
        results.append((result, *torch.autograd.grad(result, features, result.detach())))
    assert all(map(torch.equal, *results))
