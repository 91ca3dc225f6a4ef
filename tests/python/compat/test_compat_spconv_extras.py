"""What programs take from spconv besides its layers: pickles, pair tables, the hash table and helpers."""

import io

import numpy as np
import pytest
import torch

import lattice
from compat_support import BATCH, assert_equal, make_input, with_integers
from tapconv.compat.cumm import tensorview
from tapconv.compat.cumm.core_cc.tensorview_bind import Activation
from tapconv.compat.spconv import pytorch as spconv
from tapconv.compat.spconv import utils

CUBE = lattice.box(*[range(-1, 2)] * 3)


def make_tensor(device):
    return spconv.SparseConvTensor(*make_input(device), BATCH)


def as_pickled_by_spconv(layer, activation=0):
    """With the activation and the bound hook that spconv's own layers have."""
    layer.act_type = Activation()
    layer.act_type.value = activation
    layer._load_state_dict_pre_hooks.clear()
    layer._register_load_state_dict_pre_hook(layer._load_weight_different_layout)
    return layer


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_a_pickled_layer_loads_weights_and_convolves(device):
    layer = reloaded(as_pickled_by_spconv(spconv.SubMConv3d(3, 4, 3).to(device)))
    trained, x = with_integers(spconv.SubMConv3d(3, 4, 3), device), make_tensor(device)
    layer.load_state_dict(trained.state_dict())
    table, matrices = lattice.neighbours(x.indices, x.indices, CUBE), trained.weight.flatten(1, 3).permute(1, 2, 0)
    assert_equal(layer(x).features, lattice.convolved(x.features, table, matrices, trained.bias))


def test_a_pickled_layer_keeps_its_fused_activation():
    layer, x = with_integers(spconv.SubMConv3d(3, 4, 3), "cpu"), make_tensor("cpu")
    plain = layer(x).features
    assert plain.min() < 0
    assert_equal(reloaded(as_pickled_by_spconv(layer, activation=1))(x).features, plain.relu())


def test_pickles_that_would_compute_something_else_are_refused():
    old = spconv.SubMConv3d(3, 4, 3, algo=spconv.ConvAlgo.Native)
    del old.record_voxel_count
    with pytest.raises(NotImplementedError, match=r"spconv2\.1_native"):
        reloaded(old)


@pytest.mark.parametrize("kind", ["SubMConv3d", "SparseConv3d", "SparseConvTranspose3d"])
def test_pair_tables_name_the_rows_that_each_tap_joins(device, kind):
    x, stride = make_tensor(device), 1 if kind == "SubMConv3d" else 2
    y = getattr(spconv, kind)(3, 4, 3, stride, 1, indice_key="key").to(device)(x)
    fine, coarse = (y, x) if "Transpose" in kind else (x, y)
    origins = lattice.scaled(coarse.indices.cpu(), [stride] * 3)
    reads = lattice.neighbours(fine.indices, origins, CUBE).T
    writes = lattice.neighbours(origins, fine.indices, lattice.negated(CUBE)).T
    data = y.indice_dict["key"]
    assert_equal(data.pair_fwd, writes if "Transpose" in kind else reads)
    assert_equal(data.pair_bwd, reads if "Transpose" in kind else writes)
    counts = (reads >= 0).sum(1)
    assert_equal(data.indice_pair_num, counts * (torch.arange(27) < 13) if kind == "SubMConv3d" else counts)


@pytest.mark.parametrize("reduction", ["max", "mean"])
def test_submanifold_pooling_stays_on_its_rows(device, reduction):
    _, coords, grid = make_input(device)
    features = lattice.leaf(len(coords), 3, device=device)
    kind = spconv.pool.SparseMaxPool if reduction == "max" else spconv.pool.SparseAvgPool
    y = kind(3, 3, dilation=(1, 2, 1), subm=True)(spconv.SparseConvTensor(features, coords, grid, BATCH))
    table = lattice.neighbours(coords, coords, lattice.box((-1, 0, 1), (-2, 0, 2), (-1, 0, 1)))
    expected = lattice.pooled(features, table, reduction)
    assert torch.equal(y.indices, coords) and y.spatial_shape == grid
    lattice.assert_close_with_gradients(y.features, expected.relu() if reduction == "max" else expected, [features])
    with pytest.raises(ValueError, match="must be odd"):
        kind(3, 2, subm=True)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_hash_table_is_a_dictionary(device, dtype):
    table = spconv.hash.HashTable(torch.device(device), dtype, torch.int64, max_size=200)
    wanted = torch.arange(-60, 60, dtype=dtype, device=device)
    assert table.query(wanted)[1].all()
    keys, values = (torch.randperm(100)[:70] - 50).to(wanted), torch.randint(1, 999, (70,), device=device)
    table.insert(keys[:30], values[:30])
    table.insert(keys[30:], values[30:])
    expected = dict(zip(keys.tolist(), values.tolist(), strict=True))
    is_missing = table.insert_exist_keys(wanted[:40], -wanted[:40].long())
    assert is_missing.tolist() == [key not in expected for key in range(-60, -20)]
    expected |= {key: -key for key in expected if key < -20}
    found, is_missing = table.query(wanted)
    assert dict(zip(wanted[~is_missing].tolist(), found[~is_missing].tolist(), strict=True)) == expected

    assert table.assign_arange_().item() == 70
    held, numbers, count = table.items()
    assert held.tolist() == sorted(expected) and numbers.tolist() == list(range(count.item()))
    with pytest.raises(ValueError, match=r"keys must be \[70\] of"):
        table.insert(keys.float())


def test_helpers(device):
    indices, updates = torch.tensor([[0, 2], [1, 0]], device=device), torch.tensor([[1.0, 2], [3, 4]], device=device)
    dense = spconv.core.scatter_nd(indices, updates, [2, 3, 2])
    assert dense.tolist() == [[[0, 0], [0, 0], [1, 2]], [[3, 4], [0, 0], [0, 0]]]
    layers = spconv.SparseInverseConv3d(1, 1, 2, "key"), spconv.SparseMaxPool3d(2), torch.nn.Conv3d(1, 1, 1)
    assert [spconv.modules.is_sparse_conv(layer) for layer in layers] == [True, False, False]
    assert spconv.ops.get_conv_output_size([9, 9], [-1, 3], [1, 2], [0, 1], [1, 1]) == [1, 5]


def test_the_voxelisers_of_each_device(device):
    points = np.array([[2.5, 0.5, 1.5], [0.5, 0.5, 0.5], [9, 0, 0], [2.25, 0.75, 1.25]], dtype=np.float32)
    options, array = ([1, 1, 1], [0, 0, 0, 4, 4, 4], 3, 10, 2), tensorview.from_numpy(points)
    if device == "cuda":
        results = utils.Point2VoxelGPU3d(*options).point_to_voxel_hash(array.cuda())
    else:
        results = utils.Point2VoxelCPU3d(*options).point_to_voxel(array)
    voxels, indices, counts = (result.cpu().numpy().tolist() for result in results)
    assert voxels == [points[[0, 3]].tolist(), [points[1].tolist(), [0, 0, 0]]]
    assert indices == [[1, 0, 2], [0, 0, 0]] and counts == [2, 1]
