"""The adapter for spconv: its pools and voxelisers."""

import itertools
import math

import numpy as np
import pytest
import torch

from compat_support import BATCH, assert_equal, dense_conv, integers, make_input, reached, read, to_dense
from tapconv.compat.cumm import tensorview
from tapconv.compat.spconv import pytorch as spconv
from tapconv.compat.spconv.utils import Point2VoxelCPU3d

SIZE, RANGE = [0.5, 0.25, 1.0], [-1.0, 0.0, 0.0, 1.1, 1.2, 2.0]  # Rounds to 4 x 5 x 2 cells.


@pytest.mark.parametrize("dilation", [1, 2])
def test_a_maximum_starts_from_zero_and_ties_share_its_gradient(device, dilation):
    features, coords, grid = make_input(device, dimensions=2)
    x = spconv.SparseConvTensor(features.requires_grad_(), coords, grid, BATCH)
    y = spconv.SparseMaxPool2d(3, 2, 1, dilation)(x)
    assert_equal(y.indices, reached(coords, grid, (3, 3), stride=2, padding=1, dilation=dilation))
    grad = integers(*y.features.shape)

    values, rows = features.detach().cpu(), {tuple(site): row for row, site in enumerate(coords.tolist())}
    maxima, expected_grad = torch.zeros_like(grad), torch.zeros_like(values)
    for output, (sample, *position) in enumerate(y.indices.tolist()):
        cells = itertools.product([sample], *([2 * p - 1 + tap * dilation for tap in range(3)] for p in position))
        window = [rows[cell] for cell in cells if cell in rows]
        maxima[output] = values[window].amax(dim=0).clamp(min=0)
        expected_grad[window] += (values[window] == maxima[output]) * grad[output]
    assert_equal(y.features, maxima)
    assert_equal(torch.autograd.grad(y.features, features, grad.to(device))[0], expected_grad)


@pytest.mark.parametrize("dilation", [1, 2])
def test_an_average_divides_by_the_present_sites_in_both_passes(device, dilation):
    features, coords, grid = make_input(device, channels=1)
    y = spconv.SparseAvgPool3d(2, dilation=dilation)(
        spconv.SparseConvTensor(features.requires_grad_(), coords, grid, 2)
    )
    sums, counts = (
        read(dense_conv(to_dense(f, coords, grid), torch.ones(1, 2, 2, 2, 1), stride=2, dilation=dilation), y.indices)
        for f in (features, torch.ones_like(features))
    )
    expected = (sums / counts).to(y.features)
    torch.testing.assert_close(y.features, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output.sum(), features) for output in (y.features, expected)))


def test_global_pools_keep_every_channel(device):
    features, coords, grid = make_input(device)
    x = spconv.SparseConvTensor(features, coords, grid, BATCH)
    samples = [features[coords[:, 0] == sample].double() for sample in range(BATCH)]
    assert_equal(spconv.SparseGlobalMaxPool()(x), torch.stack([rows.amax(dim=0) for rows in samples]))
    torch.testing.assert_close(
        spconv.SparseGlobalAvgPool()(x), torch.stack([rows.mean(dim=0) for rows in samples]).float()
    )


def make_points():
    points = torch.rand(200, 4) * torch.tensor([2.6, 1.6, 2.4, 1]) - torch.tensor([1.2, 0.2, 0.2, 0])
    points[5, 0] = math.nan
    return points


def voxelize_in_a_loop(points, max_voxels, max_points):
    voxels, ids = {}, []
    for point in points.tolist():
        cell = tuple(np.floor((point[axis] - RANGE[axis]) / SIZE[axis]) for axis in (2, 1, 0))
        if all(0 <= c < n for c, n in zip(cell, (2, 5, 4), strict=True)) and (
            cell in voxels or len(voxels) < max_voxels
        ):
            voxels.setdefault(cell, []).append(point)
        ids.append(list(voxels).index(cell) if cell in voxels else -1)
    kept = [members[:max_points] for members in voxels.values()]
    padded = [members + [[0] * 4] * (max_points - len(members)) for members in kept]
    return [torch.tensor(values) for values in (padded, list(voxels), list(map(len, kept)), ids)]


@pytest.mark.parametrize("max_voxels", [10, 1000])
def test_voxels_come_in_order_of_appearance_and_keep_their_earliest_points(device, max_voxels):
    points = make_points()
    voxelize = spconv.utils.PointToVoxel(SIZE, RANGE, 4, max_voxels, 3, torch.device(device))
    results = voxelize.generate_voxel_with_id(points.to(device))
    assert [result.dtype for result in results] == [torch.float32, torch.int32, torch.int32, torch.int64]
    for actual, expected in zip(results, voxelize_in_a_loop(points, max_voxels, 3), strict=True):
        assert actual.device.type == device
        assert_equal(actual, expected)

    voxels, _, counts, ids = results
    filled = voxelize(points.to(device), empty_mean=True)[0]
    torch.testing.assert_close(filled.mean(dim=1), voxels.sum(dim=1) / counts[:, None])
    assert_equal(spconv.utils.gather_features_by_pc_voxel_id(counts, ids, -7), counts[ids].where(ids >= 0, -7))
    assert voxelize(points[:0].to(device))[0].shape == (0, 3, 4)


def test_the_voxeliser_for_numpy():
    points = make_points()
    voxelize = Point2VoxelCPU3d(
        vsize_xyz=SIZE,
        coors_range_xyz=np.array(RANGE),
        num_point_features=4,
        max_num_points_per_voxel=3,
        max_num_voxels=9,
    )
    results = voxelize.point_to_voxel(tensorview.from_numpy(points.numpy()))
    for actual, expected in zip(results, voxelize_in_a_loop(points, 9, 3)[:3], strict=True):
        assert_equal(torch.from_numpy(actual.numpy()), expected)
    with pytest.raises(ValueError, match=r"\[N, 4\]"):
        voxelize.point_to_voxel(tensorview.from_numpy(points[:, :3].numpy()))
