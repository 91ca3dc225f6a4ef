"""`voxelize`, against NumPy."""

import numpy as np
import pytest
import torch

import tapconv
from problems import DEVICES, poisoned_memory

BOUNDS = ((-2.0, -1.0, -0.5), (2.0, 3.0, 0.5))


def cloud(count, attributes=2):
    """Dense in the middle, with stragglers and a few positions that are not finite."""
    points = np.random.default_rng(0).normal(size=(count, 3 + attributes)).astype(np.float32)
    points[5::97, 0] = np.nan
    points[7::193, 2] = -np.inf
    return points


def numpy_voxelize(points, size, bounds):
    positions = points[:, :3].astype(np.float64)
    kept = np.isfinite(positions).all(axis=1)
    if bounds is not None:
        kept &= ((positions >= bounds[0]) & (positions < bounds[1])).all(axis=1)
    origin = positions[kept].min(axis=0) if bounds is None else bounds[0]
    cells = np.floor((positions[kept] - origin) / size).astype(np.int64)
    voxels, rows, counts = np.unique(cells, axis=0, return_inverse=True, return_counts=True)
    sums = np.zeros((len(voxels), points.shape[1]))
    np.add.at(sums, rows.ravel(), points[kept])
    point_rows = np.full(len(points), -1)
    point_rows[kept] = rows.ravel()
    return voxels, sums / counts[:, None], point_rows


@pytest.mark.sanitizer
@pytest.mark.parametrize("bounds", [None, BOUNDS], ids=["unbounded", "bounded"])
@pytest.mark.parametrize(("size", "attributes"), [(0.25, 0), ((0.1, 0.2, 0.5), 2), (100.0, 1)], ids=str)
def test_equals_numpy(size, attributes, bounds, device):
    points = cloud(5000, attributes)
    with poisoned_memory():
        x, point_rows = tapconv.voxelize(torch.from_numpy(points).to(device), size, bounds)
    voxels, means, expected_rows = numpy_voxelize(points, size, bounds)

    assert (x.batch_size, x.features.dtype, point_rows.dtype) == (1, torch.float32, torch.int32)
    assert x.features.device.type == point_rows.device.type == device
    np.testing.assert_array_equal(x.coords.cpu(), np.pad(voxels, ((0, 0), (1, 0))))
    np.testing.assert_array_equal(point_rows.cpu(), expected_rows)
    np.testing.assert_allclose(x.features.cpu(), means, rtol=2**-23, atol=1e-12)
    grid = voxels.max(axis=0) + 1 if bounds is None else np.ceil(np.subtract(bounds[1], bounds[0]) / size)
    assert x.spatial_shape == tuple(grid)


@pytest.mark.parametrize("bounds", [None, BOUNDS], ids=["unbounded", "bounded"])
def test_same_bits_on_every_run_and_device(bounds):
    points = torch.from_numpy(cloud(100_000))
    runs = [tapconv.voxelize(points.to(device), 0.1, bounds) for device in DEVICES * 2]
    first, *others = [(x.coords.cpu(), x.features.cpu(), point_rows.cpu()) for x, point_rows in runs]
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


@pytest.mark.parametrize("bounds", [None, BOUNDS], ids=["unbounded", "bounded"])
@pytest.mark.parametrize("count", [0, 3])
def test_no_usable_points(count, bounds, device):
    x, point_rows = tapconv.voxelize(torch.full((count, 4), torch.nan, device=device), 0.1, bounds)
    assert (x.features.shape, x.coords.shape, point_rows.tolist()) == ((0, 4), (0, 4), [-1] * count)


def test_other_spellings_of_the_arguments():
    points = cloud(500)
    expected, _ = tapconv.voxelize(torch.from_numpy(points), 0.5, BOUNDS)
    for spelling in points, np.asfortranarray(points, dtype=">f8"), torch.from_numpy(points).double().requires_grad_():
        x, _ = tapconv.voxelize(spelling, [0.5] * 3, np.ravel(BOUNDS))
        assert torch.equal(x.features, expected.features)


def test_result_feeds_a_layer(device):
    x, _ = tapconv.voxelize(torch.from_numpy(cloud(500)).to(device), 0.5)
    x.features.requires_grad_()
    layer = tapconv.nn.SubmanifoldConv3d(5, 1, 1, device=device)
    layer(x).features.sum().backward()
    torch.testing.assert_close(x.features.grad, layer.weight.view(1, 5).expand_as(x.features))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"points": torch.zeros(5, 2)}, "x y z first"),
        ({"points": torch.zeros(5)}, "points must have shape"),
        ({"voxel_size": 0}, "positive"),
        ({"voxel_size": float("nan")}, "finite"),
        ({"voxel_size": (1, 2)}, "one number or three"),
        ({"voxel_size": 1e-12}, "larger voxels"),
        ({"dtype": torch.int32}, "dtype must be"),
        ({"bounds": (0, 1)}, "a lower and an upper corner"),
        ({"bounds": BOUNDS[::-1]}, "lower < upper"),
    ],
)
def test_bad_arguments(change, message, device):
    arguments = {"points": torch.from_numpy(cloud(100)), "voxel_size": 0.1, **change}
    with pytest.raises(ValueError, match=message):
        tapconv.voxelize(arguments.pop("points").to(device), **arguments)


@pytest.fixture(params=["native", "pytorch"])
def either_backend(request):
    tapconv.set_conv_backend(request.param)
    yield
    tapconv.set_conv_backend(None)


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("dtype", [torch.float64, torch.int32, torch.int64], ids=str)
def test_survey_coordinates_are_not_rounded(dtype, device):
    points = np.random.default_rng(0).uniform(0, 20, (2000, 4)) + np.array([5e7, -5e8, 0, 1e9])
    points = torch.from_numpy(points).to(dtype)
    voxels, means, expected_rows = numpy_voxelize(points.double().numpy(), 3, None)
    x, point_rows = tapconv.voxelize(points.to(device), 3, dtype=torch.float64)
    np.testing.assert_array_equal(x.coords[:, 1:].cpu(), voxels)
    np.testing.assert_array_equal(point_rows.cpu(), expected_rows)
    np.testing.assert_array_equal(x.features.cpu(), means)
    assert torch.equal(tapconv.voxelize(points.to(device), 3)[0].features, x.features.float())


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("features", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_a_point_on_the_lower_bound_is_inside_and_one_on_the_upper_is_not(dtype, features, device):
    lower, upper = (-39.68, 0.7, -0.1), (39.68, 70.4, 0.7)
    points = torch.tensor([lower, *np.where(np.eye(3), upper, lower).tolist()], dtype=dtype, device=device)
    x, point_rows = tapconv.voxelize(points, 0.01, (lower, upper), dtype=features)
    assert point_rows.tolist() == [0, -1, -1, -1]
    assert x.coords.tolist() == [[0, 0, 0, 0]]
    assert torch.equal(x.features, points[:1].to(features))


@pytest.mark.usefixtures("either_backend")
def test_a_voxel_averages_its_finite_values_and_only_they_get_a_gradient(device):
    nan, inf = torch.nan, torch.inf
    rows = [[0, 0, 0, 1, nan], [0, 0, 0, inf, -inf], [0, 0, 0, 4, nan], [5, 0, 0, 7, 8], [nan, 0, 0, 1, 1]]
    points = torch.tensor(rows, device=device, requires_grad=True)
    x, _ = tapconv.voxelize(points, 1)
    assert x.features.tolist() == [[0, 0, 0, 2.5, 0], [5, 0, 0, 7, 8]]
    (6 * x.features).sum().backward()
    assert points.grad.tolist() == [[2, 2, 2, 3, 0], [2, 2, 2, 0, 0], [2, 2, 2, 3, 0], [6] * 5, [0] * 5]


@pytest.mark.parametrize("bounds", [(-1, -1, -1, 1, 1, 1), (8, 8, 8, 9, 9, 9)], ids=["some", "none"])
def test_derivatives_of_two_orders(bounds, device):
    def features(points):
        return tapconv.voxelize(points, 1, bounds, dtype=torch.float64)[0].features.square().sum(0)

    points = torch.randn(16, 4, dtype=torch.float64).to(device).requires_grad_()
    assert torch.autograd.gradcheck(features, points)
    assert torch.autograd.gradgradcheck(features, points)
