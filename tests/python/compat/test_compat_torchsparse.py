"""The adapters for torchsparse 1.4 and 2.x, against sums over the offsets that its kernels have."""

import math

import numpy as np
import pytest
import torch

import lattice
from compat_support import assert_equal
from lattice import assert_close_with_gradients, leaf
from tapconv.compat import torchsparse1, torchsparse2
from tapconv.compat.torchsparse1.utils.collate import sparse_collate_fn as collate1
from tapconv.compat.torchsparse1.utils.quantize import sparse_quantize
from tapconv.compat.torchsparse2.utils.collate import sparse_collate_fn as collate2


def offsets(kernel, padding=None):
    """The first axis runs fastest if the count is odd, and else the last."""
    padding = padding or [(size - 1) // 2 for size in kernel]
    axes, order = (
        [range(-p, size - p) for size, p in zip(kernel, padding, strict=True)],
        -1 if math.prod(kernel) % 2 else 1,
    )
    return [offset[::order] for offset in lattice.box(*axes[::order])]


def check_there_and_back(library, x, kernel, stride, taps, finest, **options):
    """Returns the coarse sites. `finest` gives a tensor's as `(sample, x, y, z)` in the input's units."""
    down = library.nn.Conv3d(3, 4, kernel, stride, bias=True, **options).to(x.F)
    up = library.nn.Conv3d(4, 2, kernel, stride, transposed=True).to(x.F)
    y = down(x)
    expected = lattice.convolved(
        x.F, lattice.neighbours(finest(x), finest(y), taps), down.kernel.view(-1, 3, 4), down.bias
    )
    assert_close_with_gradients(y.F, expected, [x.F, *down.parameters()])
    z = up(y)
    assert y.s == (stride,) * 3 and z.s == x.s and torch.equal(z.C, x.C)
    table = lattice.neighbours(finest(y), finest(x), lattice.negated(taps))
    assert_close_with_gradients(z.F, lattice.convolved(y.F, table, up.kernel.view(-1, 4, 2)), [x.F, up.kernel])
    return sorted(finest(y).tolist())


def multiples_near(coords, taps, stride):
    cells = (coords[:, None] + torch.tensor([(0, *tap) for tap in taps])).flatten(0, 1).unique(dim=0)
    return cells[(cells[:, 1:] % stride == 0).all(1)]


@pytest.mark.parametrize(
    ("kernel", "stride"), [((3, 1, 5), 1), ((2, 3, 4), 1), ((2, 2, 2), 2), ((3, 3, 3), 2), ((3, 3, 3), 3)]
)
def test_version_1(device, kernel, stride):
    coords = lattice.signed_sites(200, low=0, high=9)
    x = torchsparse1.SparseTensor(leaf(len(coords), 3, device=device), coords.roll(-1, 1).to(device))
    sites = check_there_and_back(torchsparse1, x, kernel, stride, offsets(kernel), lambda t: t.C.cpu().roll(1, 1))
    if stride in (1, kernel[0]):
        expected = lattice.scaled(lattice.floored(coords, [stride] * 3), [stride] * 3)
    else:
        expected = multiples_near(coords, offsets(kernel), stride)
        expected = expected[(expected >= coords.amin(0)).all(1)]
    assert sites == expected.tolist()


@pytest.mark.parametrize(
    ("size", "stride", "padding", "mode"),
    [
        (3, 1, 1, "hashmap_on_the_fly"),
        (2, 2, 0, "hashmap_on_the_fly"),
        (3, 2, 1, "hashmap_on_the_fly"),
        (2, 2, 0, "hashmap"),
    ],
)
def test_version_2(device, size, stride, padding, mode):
    """By default a window must end within the padding beyond the batch's greatest coordinate."""
    coords, taps = lattice.signed_sites(200, low=0, high=8), offsets([size] * 3, [padding] * 3)
    x = torchsparse2.SparseTensor(leaf(len(coords), 3, device=device), coords.to(device))
    config = torchsparse2.nn.functional.conv_config.get_default_conv_config().copy()
    config.kmap_mode = mode
    sites = check_there_and_back(
        torchsparse2, x, size, stride, taps, lambda t: lattice.scaled(t.C.cpu(), t.s), padding=padding, config=config
    )
    expected = coords.unique(dim=0) if stride == 1 else multiples_near(coords, lattice.negated(taps), stride)
    if mode != "hashmap":
        expected = expected[(expected[:, 1:] + size - 1 <= 8 + 2 * padding).all(1)]
    assert sites == expected.tolist()


@pytest.mark.parametrize(("size", "stride", "padding"), [(2, 2, 0), (3, 2, 0), (3, 2, 1), (2, 3, 0), (5, 2, 2)])
@pytest.mark.parametrize(("low", "high"), [(0, 14), (0, 15), (1, 16), (5, 18), (-3, 12)])
@pytest.mark.parametrize("spatial_range", [None, (8, 13, 12, 20)])
def test_version_2_bounds_the_sites_of_each_level(device, size, stride, padding, low, high, spatial_range):
    coords = lattice.signed_sites(60, low=low, high=high)
    x = torchsparse2.SparseTensor(torch.ones(len(coords), 1, device=device), coords.to(device), 1, spatial_range)
    layer, taps = torchsparse2.nn.Conv3d(1, 1, size, stride, padding).to(device), offsets([size] * 3, [padding] * 3)
    for _ in range(2):
        greatest = coords[:, 1:].amax(0) if spatial_range is None else torch.tensor(x.spatial_range[1:]) - 1
        coords = multiples_near(coords, lattice.negated(taps), stride)
        coords = coords[((coords[:, 1:] >= 0) & (coords[:, 1:] + size - 1 <= greatest + 2 * padding)).all(1)]
        coords[:, 1:] //= stride
        x = layer(x)
        assert x.C.tolist() == coords.tolist()


def test_coordinates_may_be_changed_between_layers(device):
    coords = lattice.signed_sites(200, low=0, high=8)
    x = torchsparse2.SparseTensor(leaf(len(coords), 3, device=device), coords.to(device))
    layer = torchsparse2.nn.Conv3d(3, 3).to(x.F)
    layer(x)
    x.C[:, 1] *= 2
    expected = lattice.convolved(x.F, lattice.neighbours(x.C, x.C, offsets((3, 3, 3))), layer.kernel)
    assert_close_with_gradients(layer(x).F, expected, [x.F])


def test_points_go_to_voxels_and_back_through_hashes(device):
    functional = torchsparse1.nn.functional
    points = torch.cat([torch.rand(150, 3) * 5, torch.randint(2, (150, 1))], dim=1).to(device)
    cells, features = points.floor().int(), leaf(150, 3, device=device)
    sites = cells.unique(dim=0)
    rows = functional.sphashquery(functional.sphash(cells), functional.sphash(sites))
    voxels = functional.spvoxelize(features, rows, functional.spcount(rows.int(), len(sites)))
    members = (sites[:, None] == cells).all(2).double()
    assert_close_with_gradients(voxels, members @ features / members.sum(1, keepdim=True), [features])

    around = functional.sphash(cells, torchsparse1.nn.utils.get_kernel_offsets(2, device=device))
    corners = functional.sphashquery(around, functional.sphash(sites))
    weights = functional.calc_ti_weights(points.double(), corners)
    tents = lattice.tent_weights(points.roll(1, 1), sites.roll(1, 1))
    expected = tents / (tents.sum(1, keepdim=True) + 1e-8) @ voxels.cpu()
    assert_close_with_gradients(functional.spdevoxelize(voxels, corners.T, weights.T), expected, [features])


def test_the_hash_table_counts_rows_from_one(device):
    coords, table = lattice.signed_sites(200), torchsparse2.backend.GPUHashTable(400)
    rolled, ones = coords.roll(-1, 1).to(device), torch.ones(3, dtype=torch.int32, device=device)
    table.insert_coords(rolled)
    rows = table.lookup_coords(rolled, 3 * ones, ones, 27)
    assert_equal(rows[: len(coords)] - 1, lattice.neighbours(coords, coords, offsets((3, 3, 3))))


def test_quantising_and_each_versions_batch_column():
    points = np.array([[2.0, 0, 0], [0.5, -0.5, 0], [2.5, 0.5, 0.5]])
    cells, first, inverse = sparse_quantize(points, 1, return_index=True, return_inverse=True)
    assert (cells.tolist(), first.tolist(), inverse.tolist()) == ([[0, -1, 0], [2, 0, 0]], [1, 0], [1, 0, 1])
    for library, collate, last in (torchsparse1, collate1, [2, 0, 0, 1]), (torchsparse2, collate2, [1, 2, 0, 0]):
        batch = collate([{"x": library.SparseTensor(points[first], cells), "name": name} for name in "ab"])
        assert batch["x"].C[-1].tolist() == last and batch["x"].F.shape == (4, 3) and batch["name"] == ["a", "b"]


def test_misuse_is_named():
    x = torchsparse2.SparseTensor(torch.ones(1, 3), torch.zeros(1, 4, dtype=torch.int32), stride=2)
    with pytest.raises(TypeError, match="same version of torchsparse"):
        torchsparse1.nn.Conv3d(3, 3)(x)
    with pytest.raises(TypeError, match=r"seems to be for torchsparse 1\.4"):
        torchsparse2.nn.Conv3d(3, 3, 3, 1, 1, False)
    with pytest.raises(ValueError, match="undoes an earlier one"):
        torchsparse2.nn.Conv3d(3, 3, 2, 2, transposed=True)(x)
