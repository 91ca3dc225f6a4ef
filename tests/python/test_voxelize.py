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
        ({"bounds": (0, 1)}, "a lower and an upper corner"),
        ({"bounds": BOUNDS[::-1]}, "lower < upper"),
    ],
)
def test_bad_arguments(change, message, device):
    arguments = {"points": torch.from_numpy(cloud(100)), "voxel_size": 0.1, **change}
    with pytest.raises(ValueError, match=message):
        tapconv.voxelize(arguments.pop("points").to(device), **arguments)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_survey_coordinates_in_float64_get_a_warning(convert):
    points = np.array([[0.01, 0.01, 0], [0.01, 0.22, 0], [np.nan, 0, 0]])
    assert tapconv.voxelize(convert(points), 0.1)[1].tolist() == [0, 1, -1]
    with pytest.warns(UserWarning, match=r"float32 moves points by up to 0\.22"):
        tapconv.voxelize(convert(points + np.array([5e5, 5e6, 0])), 0.1)
