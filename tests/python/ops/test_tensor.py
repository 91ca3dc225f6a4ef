"""SparseTensor and Sites."""

import copy
import io
import pickle
import weakref

import pytest
import torch

from problems import Case, make_sites, problem
from tapconv import SparseTensor
from tapconv import functional as F
from tapconv._ops.cache import cache_of

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64, torch.uint64]


def ones_at(coords, spatial_shape, device, dtype=torch.int64, **options):
    coords = torch.tensor(coords, dtype=dtype).view(-1, 1 + len(spatial_shape)).to(device)
    return SparseTensor(torch.ones(len(coords), 1, device=device), coords, spatial_shape, **options)


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_members(dtype, check, device):
    coords = [[2, 1, 4], [0, 3, 0]]
    x = ones_at(coords, [4, 5], device, dtype, check=check)
    assert (x.coords.tolist(), x.coords.dtype, x.coords.device) == (coords, torch.int32, x.features.device)
    assert (x.spatial_shape, x.batch_size, len(x.sites)) == ((4, 5), 3, 2)


@pytest.mark.parametrize("check", [True, False])
def test_batch_size(check, device):
    assert ones_at([[0, 1], [2, 1]], (4,), device, batch_size=5, check=check).batch_size == 5
    assert ones_at([], (4,), device, check=check).batch_size == 0


def test_repr():
    x = ones_at([[0, 1, 2]], (4, 5), "cpu")
    assert repr(x) == "SparseTensor(rows=1, channels=1, spatial_shape=(4, 5), dtype=torch.float32, device='cpu')"
    assert repr(x.sites) == "Sites(rows=1, spatial_shape=(4, 5), device='cpu')"


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("site", "dtype", "message"),
    [
        ([0, 8, 0, 0], torch.int32, "position 8 on axis 0"),
        ([0, 0, -1, 0], torch.int32, "position -1 on axis 1"),
        ([0, 0, 0, 2**32], torch.int64, "position 4294967296 on axis 2"),
        ([2, 0, 0, 0], torch.int32, "batch index 2"),
        ([-1, 0, 0, 0], torch.int64, "batch index -1"),
    ],
)
def test_check_names_the_first_bad_row_and_its_axis(site, dtype, message, device):
    coords = [[1, 7, 7, 7]] * 700 + [site] + [[0, 9, 9, 9]] * 700
    with pytest.raises(ValueError, match=f"row 700 .*{message}"):
        ones_at(coords, (8, 8, 8), device, dtype, batch_size=2)


def test_sample_index_beyond_int32_is_refused(device):
    with pytest.raises(ValueError, match="batch index 4294967296"):
        ones_at([[2**32, 0]], (8,), device)


def test_unchecked_int64_never_wraps_into_the_grid(device):
    x = ones_at([[0, 2**32 + 1], [0, 1 - 2**32], [2**32, 1], [0, 2]], (8,), device, batch_size=1, check=False)
    assert F.submanifold_conv(x, torch.ones(1, 3, 1, device=device)).features[3].item() == 1
    assert x.dense().flatten().tolist() == [0, 0, 1, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"features": torch.ones(6, 1)}, ValueError, r"features must be \[5, channels\].*not \[6, 1\]"),
        ({"features": torch.ones(5)}, ValueError, r"features must be \[5, channels\]"),
        ({"features": [[1.0]] * 5}, TypeError, "features must be a tensor"),
        ({"features": torch.ones(5, 1, device="meta")}, ValueError, "features are on meta, but coords are on cpu"),
        ({"coords": torch.zeros(5, 3).numpy()}, TypeError, "coords must be a tensor"),
        ({"coords": torch.zeros(5, 3)}, TypeError, "coords must hold integers"),
        ({"coords": torch.zeros(5, 3).bool()}, TypeError, "coords must hold integers"),
        ({"coords": torch.zeros(5, 2).int()}, ValueError, r"coords must be \[N, 3\]"),
        ({"coords": torch.zeros(5, 3).int().to("meta")}, ValueError, "features are on cpu, but coords are on meta"),
        ({"spatial_shape": (4, 0)}, ValueError, "spatial_shape must be positive"),
        ({"spatial_shape": (4, 2.5)}, TypeError, "spatial_shape must hold integers"),
        ({"spatial_shape": ()}, ValueError, "1 to 4 dimensions"),
        ({"spatial_shape": (2,) * 5}, ValueError, "1 to 4 dimensions"),
        ({"batch_size": -1}, ValueError, "batch_size must not be negative"),
    ],
)
def test_bad_arguments(change, error, message, check):
    arguments = {"features": torch.ones(5, 1), "coords": torch.zeros(5, 3).int(), "spatial_shape": (4, 4)}
    with pytest.raises(error, match=message):
        SparseTensor(**{**arguments, **change}, check=check)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_coordinates_are_copied_from_any_layout(transposed, dtype, device):
    instance = problem(Case(200, 4, 6), device, None)
    features, weight, bias, _ = instance.operands
    coords = instance.coords.to(dtype, copy=True)
    coords = coords.T.contiguous().T if transposed else coords
    x = SparseTensor(features, coords, instance.grid)
    coords.zero_()
    assert torch.equal(F.submanifold_conv(x, weight, bias).features.double(), instance.expected.output)


def test_layers_share_maps_which_go_with_their_sites(device):
    instance = problem(Case(200, 4, 6), device, None)
    x = instance.tensor()
    y = F.submanifold_conv(x, instance.operands.weight).to(torch.float64).with_features(x.features)
    geometry = (3, 3, 3), (1, 1, 1)
    assert y.sites._submanifold_map(*geometry) is x.sites._submanifold_map(*geometry)
    sites = weakref.ref(x.sites)
    del x, y
    assert sites() is None


def test_with_features_checks_the_rows():
    with pytest.raises(ValueError, match=r"features must be \[1, channels\]"):
        ones_at([[0, 1]], (4,), "cpu").with_features(torch.ones(2, 1))


def test_to(device):
    instance = problem(Case(200, 4, 6), "cpu", None)
    x = instance.tensor().to(device, torch.float64)
    assert (x.features.dtype, x.features.device.type, x.coords.device.type) == (torch.float64, device, device)
    _, weight, bias, _ = (operand.to(x.features) for operand in instance.operands)
    assert torch.equal(F.submanifold_conv(x, weight, bias).to("cpu").features, instance.expected.output)


def through_torch_save(x):
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def through_pickle(x):
    return pickle.loads(pickle.dumps(x))


@pytest.mark.parametrize("duplicate", [through_pickle, through_torch_save, copy.deepcopy])
def test_copies_leave_the_maps_behind(duplicate, device):
    instance = problem(Case(200, 4, 6), device, None)
    x = instance.tensor()
    y = F.submanifold_conv(x, instance.operands.weight)
    new_x, new_y = duplicate([x, y])
    assert new_x.sites is new_y.sites is not x.sites
    assert not cache_of(new_x.sites._coords).entries.keys() - {"coords"}
    assert (new_x.spatial_shape, new_x.batch_size) == (x.spatial_shape, x.batch_size)
    assert torch.equal(F.submanifold_conv(new_x, instance.operands.weight).features, y.features)


@pytest.mark.parametrize("dimensions", [1, 2, 3, 4])
def test_dense_and_back(dimensions, device):
    coords, grid = make_sites(100, dimensions)
    coords = coords.unique(dim=0).to(device)  # In lexicographic order.
    features = torch.rand(100, 3, device=device) * torch.tensor([0, 1, 0], device=device)  # One channel is enough.
    dense = SparseTensor(features, coords, grid, batch_size=3).dense()
    assert dense.shape == (3, 3, *grid)
    assert dense.is_contiguous()
    assert torch.equal(dense.movedim(1, -1)[coords.unbind(1)], features)

    x = SparseTensor.from_dense(dense)
    assert (x.spatial_shape, x.batch_size) == (grid, 3)
    assert torch.equal(x.coords, coords)
    assert torch.equal(x.features, features)


def test_dense_shows_the_lowest_duplicate_and_is_differentiable(device):
    features = torch.tensor([[1.0], [2.0], [3.0]], device=device, requires_grad=True)
    dense = SparseTensor(features, torch.tensor([[0, 2], [0, 0], [0, 2]], device=device), (3,)).dense()
    SparseTensor.from_dense(dense).features.square().sum().backward()
    assert dense.flatten().tolist() == [2, 0, 1]
    assert features.grad.flatten().tolist() == [2, 4, 0]


def test_dense_of_nothing(device):
    x = SparseTensor.from_dense(torch.zeros(2, 3, 4, device=device))
    assert x.features.shape == (0, 3)
    assert torch.equal(x.dense(), torch.zeros(2, 3, 4, device=device))
