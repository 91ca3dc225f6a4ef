"""The adapter for spconv: its tensor, convolutions and keys."""

import copy
import gc
import pickle
import weakref
from collections import OrderedDict

import numpy as np
import pytest
import torch

import tapconv
from compat_support import (
    BATCH,
    assert_equal,
    assert_equal_with_gradients,
    dense_conv,
    integers,
    make_input,
    reached,
    read,
    to_dense,
    with_integers,
)
from tapconv.compat.cumm.tensorview import gemm
from tapconv.compat.spconv import pytorch as spconv
from tapconv.compat.spconv.pytorch.identity import Identity


def make_tensor(device, **options):
    features, coords, grid = make_input(device, **options)
    return spconv.SparseConvTensor(features.requires_grad_(), coords, grid, BATCH)


def dense_of(x):
    return to_dense(x.features, x.indices, x.spatial_shape)


def sites_of(x):
    return x._native().sites


@pytest.mark.parametrize(("dimensions", "kernel", "dilation"), [(1, 3, 2), (2, 3, 1), (3, 5, 1), (3, 3, 2)])
def test_submanifold_layers_are_centred_whatever_their_stride_and_padding(device, dimensions, kernel, dilation):
    x = make_tensor(device, dimensions=dimensions)
    layer = with_integers(getattr(spconv, f"SubMConv{dimensions}d")(3, 4, kernel, 2, 1, dilation), device)
    y = layer(x)
    assert y.indices is x.indices and y.spatial_shape == x.spatial_shape
    expected = dense_conv(dense_of(x), layer.weight, layer.bias, padding="same", dilation=dilation)
    assert_equal_with_gradients(y.features, read(expected, x.indices), [x.features, *layer.parameters()])


@pytest.mark.parametrize(
    ("kernel", "stride", "padding"), [(3, 2, (1, 1, 0)), (2, 2, 0), ((1, 1, 3), (1, 1, 2), 0), (1, 2, 0)]
)
def test_strided_layers(device, kernel, stride, padding):
    x = make_tensor(device)
    layer = with_integers(spconv.SparseConv3d(3, 4, kernel, stride, padding), device)
    y = layer(x)
    expected = dense_conv(dense_of(x), layer.weight, layer.bias, stride=stride, padding=padding)
    assert y.spatial_shape == list(expected.shape[2:])
    assert_equal(y.indices, reached(x.indices, x.spatial_shape, layer.kernel_size, stride=stride, padding=padding))
    assert_equal_with_gradients(y.features, read(expected, y.indices), [x.features, *layer.parameters()])


@pytest.mark.parametrize("name", ["SubMConv3d", "SparseConv3d"])
def test_pointwise_weights_are_reinterpreted_and_bypass_keys(device, name):
    x = spconv.SubMConv3d(3, 3, 3, indice_key="shared").to(device)(make_tensor(device))
    x = x.replace_feature(integers(len(x.indices), 3).to(device))
    layer = with_integers(getattr(spconv, name)(3, 5, 1, indice_key="shared"), device)
    y = layer(x)
    assert y.indices is x.indices and layer.weight.shape == (5, 1, 1, 1, 3)
    assert_equal(y.features, x.features.double() @ layer.weight.double().view(3, 5) + layer.bias.double())


@pytest.mark.parametrize(
    "down", [spconv.SparseConv3d(3, 3, 3, 2, 1), spconv.SparseMaxPool3d(3, 2, 1)], ids=["conv", "pool"]
)
def test_inverse_layers_restore_the_rows(device, down):
    x = make_tensor(device)
    down = copy.deepcopy(down).to(device)
    down.indice_key = "down"
    coarse = down(x)
    coarse = coarse.replace_feature(integers(len(coarse.indices), 3).to(device).requires_grad_())
    up = with_integers(spconv.SparseInverseConv3d(3, 4, 3, "down"), device)
    y = up(coarse)
    assert y.indices is x.indices and y.spatial_shape == x.spatial_shape and not x.indice_dict
    expected = dense_conv(dense_of(coarse), up.weight, up.bias, True, stride=2, padding=1, output_padding=1)
    assert_equal_with_gradients(y.features, read(expected, x.indices), [coarse.features, *up.parameters()])


@pytest.mark.parametrize(("dilation", "output_padding"), [(1, 0), (2, 0), (1, 1)])
def test_a_transposed_grid_omits_dilation(device, dilation, output_padding):
    x = make_tensor(device, dimensions=2)
    geometry = {"stride": 2, "padding": 1, "dilation": dilation, "output_padding": output_padding}
    layer = spconv.conv.SparseConvolution(2, 3, 4, 3, transposed=True, indice_key="up", **geometry)
    y = with_integers(layer, device)(x)
    assert y.spatial_shape == [2 * extent - 1 + output_padding for extent in x.spatial_shape]
    cells = reached(x.indices, x.spatial_shape, (3, 3), transposed=True, **geometry)
    assert_equal(y.indices, cells[(cells[:, 1:] < torch.tensor(y.spatial_shape)).all(dim=1)])
    assert_equal(y.features, read(dense_conv(dense_of(x), layer.weight, layer.bias, True, **geometry), y.indices))

    back = with_integers(spconv.SparseInverseConv2d(4, 2, 3, "up"), device)
    room = to_dense(y.features, y.indices, [extent + 2 for extent in y.spatial_shape])
    expected = dense_conv(room, back.weight, back.bias, stride=2, padding=1, dilation=dilation)
    assert_equal(back(y).features, read(expected, x.indices))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_layers_without_keys_share_sites_until_the_indices_change(device, mode):
    layer = with_integers(spconv.SubMConv3d(3, 3, 3, bias=False), device)
    with mode():
        x = spconv.SparseConvTensor(*make_input(device), BATCH)
        y = layer(x)
        assert sites_of(layer(y.replace_feature(y.features.relu()))) is sites_of(y)

        # As VoxelNeXt does.
        down = spconv.SparseMaxPool3d(2)
        coarse = down(x)
        before = coarse.indices.clone()
        coarse.indices[:, 1:] *= 2
        coarse.spatial_shape = [2 * extent for extent in coarse.spatial_shape]
        assert_equal(layer(coarse).features, coarse.features.double() @ layer.weight[:, 1, 1, 1].double().T)
        assert_equal(down(x).indices, before)

        y.indices[:, 1] = y.spatial_shape[0] - 1 - y.indices[:, 1]
        assert_equal(layer(y).features, read(dense_conv(dense_of(y), layer.weight, padding=1), y.indices))


def test_a_new_tensor_sees_indices_refilled_through_numpy():
    features, coords, grid = make_input("cpu")
    layer = with_integers(spconv.SubMConv3d(3, 3, 3, bias=False), "cpu")
    first = layer(spconv.SparseConvTensor(features, coords, grid, BATCH))
    coords.numpy()[:] = coords.numpy()[::-1]
    second = layer(spconv.SparseConvTensor(features.flip(0), coords, grid, BATCH))
    assert_equal(second.features, first.features.flip(0))


def test_the_tensor_takes_what_trellis_and_openpcdet_give_it(device):
    features, coords, grid = make_input(device)
    extents = list(coords.max(0)[0] + 1)
    x = spconv.SubMConv3d(3, 3, 3).to(device)(spconv.SparseConvTensor(features, coords, extents[1:], extents[0]))
    y = spconv.SparseConvTensor(features, x.indices, x.spatial_shape, x.batch_size, x.grid, x.voxel_num, x.indice_dict)
    assert sites_of(y) is sites_of(x)
    y._features = features.view(-1, 3, 1)
    assert y.features.ndim == 3 and y.benchmark is False and y.benchmark_record == {}
    assert [y.thrust_allocator, y._timer, y.force_algo, y.int8_scale] == [None] * 4

    z = spconv.SparseConvTensor(features, coords, np.array(grid), BATCH)
    assert z.spatial_shape == grid and type(z.spatial_shape[0]) is int and "replace_feature" in z.__dir__()
    with pytest.raises(ValueError, match="replace_feature"):
        z.features = features


def test_dense_tensors_and_sums(device):
    x = make_tensor(device)
    assert x.dense().is_contiguous() and x.dense(channels_first=False).is_contiguous()
    assert_equal(spconv.ToDense()(x), dense_of(x))
    assert_equal(dense_of(spconv.SparseConvTensor.from_dense(x.dense(channels_first=False))), dense_of(x))
    assert_equal((x + x + x.features).features, 3 * x.features)

    branches = spconv.ConcatTable().add(Identity()).add(spconv.SparseReLU())
    assert_equal(spconv.SparseSequential(branches, spconv.AddTable())(x).features, x.features + x.features.relu())
    assert_equal(spconv.JoinTable()(branches(x)).features, torch.cat([x.features, x.features.relu()], dim=1))

    keyed = with_integers(spconv.SubMConv3d(3, 3, 3, indice_key="key"), device)(x)
    head, tail = (keyed.select_by_index(torch.arange(*span, device=device)) for span in [(80,), (50, 120)])
    union, whole = spconv.functional.sparse_add(head, tail), spconv.functional.sparse_add(head, keyed)
    assert_equal(dense_of(union), dense_of(head) + dense_of(tail))
    assert_equal(dense_of(whole), dense_of(head) + dense_of(keyed))
    assert not union.indice_dict and whole.indices is keyed.indices and "key" in whole.indice_dict
    with pytest.raises(AssertionError, match="same indices"):
        spconv.AddTable()([head, tail])


def test_a_misaligned_sum_loses_no_site_where_another_repeats(device):
    def tensor(positions, values):
        indices = torch.tensor([[0, position] for position in positions], dtype=torch.int32, device=device)
        return spconv.SparseConvTensor(torch.tensor(values, device=device)[:, None], indices, [4], 1)

    total = spconv.functional.sparse_add(tensor([1, 1, 0], [1.0, 2.0, 4.0]), tensor([3], [8.0]))
    assert total.indices[:, 1].tolist() == [0, 1, 3] and total.features.flatten().tolist() == [4, 1, 8]


@pytest.mark.parametrize("kind", ["SubMConv3d", "SparseConv3d", "SparseConvTranspose3d"])
def test_a_keys_pairs_reproduce_its_layer(device, kind):
    x = make_tensor(device)
    layer = with_integers(getattr(spconv, kind)(3, 4, 3, 2, 1, bias=False, indice_key="key"), device)
    y = layer(x)
    pairs = y.indice_dict["key"].indice_pairs
    assert pairs.shape == (2, 27, len(x.indices)) and pairs.dtype == torch.int32
    total = torch.zeros_like(y.features)
    for inputs, outputs, weight in zip(*pairs, layer.weight.flatten(1, 3).unbind(1), strict=True):
        count = int((inputs >= 0).sum())
        assert (inputs[count:] == -1).all() and (outputs[count:] == -1).all()
        total.index_add_(0, outputs[:count], x.features[inputs[:count]] @ weight.T)
    assert_equal(total, y.features)


def test_keys_are_checked(device):
    x = make_tensor(device)
    subm = spconv.SubMConv3d(3, 3, 3, indice_key="a").to(device)(x)
    down = spconv.SparseConv3d(3, 3, 2, 2, indice_key="a").to(device)(x)
    data = down.find_indice_pair("a")
    assert data.indices is x.indices and data.out_indices is down.indices and data.spatial_shape == x.spatial_shape
    for layer, input, error, message in [
        (spconv.SubMConv3d(3, 3, 5, indice_key="a"), subm, ValueError, "ksize"),
        (spconv.SubMConv3d(3, 3, 3, dilation=2, indice_key="a"), subm, ValueError, "dilation"),
        (spconv.SubMConv3d(3, 3, 3, indice_key="a"), spconv.SparseMaxPool3d(2)(subm), ValueError, "spatial_shape"),
        (spconv.SubMConv3d(3, 3, 3, indice_key="a"), down, AssertionError, "not submanifold"),
        (spconv.SparseConv3d(3, 3, 2, 2, indice_key="a"), down, AssertionError, "already exists"),
        (spconv.SparseInverseConv3d(3, 3, 3, "a"), subm, AssertionError, "strided or pooling"),
        (spconv.SparseInverseConv3d(3, 3, 2, "b"), down, AssertionError, "strided or pooling"),
        (spconv.SparseInverseConv3d(3, 3, 3, "a"), down, ValueError, "ksize"),
        (spconv.SubMConv3d(4, 3, 3), x, AssertionError, "channel size mismatch"),
    ]:
        with pytest.raises(error, match=message):
            layer.to(device)(input)


def test_bad_arguments_are_named():
    features, coords, grid = make_input("cpu")
    with pytest.raises(ValueError, match="odd"):
        spconv.SubMConv3d(3, 3, 2)
    with pytest.raises(AssertionError, match="groups"):
        spconv.SparseConv3d(4, 4, 3, groups=2)
    with pytest.raises(ValueError, match=r"indices must be \[N, 3\]"):
        spconv.SparseConvTensor(features, coords, grid[:2], BATCH)
    with pytest.raises(NotImplementedError, match="does not offer"):
        spconv.SparseConvTensor(features, coords, grid, BATCH, benchmark=True)
    with pytest.raises(ValueError, match="row"):
        spconv.SubMConv3d(3, 3, 3)(spconv.SparseConvTensor(features, coords, [2, 2, 2], BATCH))


@pytest.mark.parametrize("kernel", [1, 3])
def test_mixed_dtypes(device, kernel):
    x = make_tensor(device, channels=1)
    layer = with_integers(spconv.SubMConv3d(1, 2, kernel), device)
    expected, narrow = layer(x).features, x.replace_feature(x.features.half())
    assert layer(narrow).features.dtype is torch.float32
    for training in True, False:
        with torch.autocast(device, torch.bfloat16):
            output = layer.train(training)(narrow).features
        assert output.dtype is torch.bfloat16
        assert_equal(output, expected)


def test_sequential(device):
    x = make_tensor(device)
    network = spconv.SparseSequential(
        OrderedDict(relu=torch.nn.ReLU(), dense=spconv.ToDense()), flat=torch.nn.Flatten()
    )
    assert list(dict(network.named_children())) == ["relu", "dense", "flat"] and network[-1] is network.flat
    assert_equal(network(x), dense_of(x).relu().flatten(1))

    empty = x.select_by_index(torch.arange(0, device=device))
    skipping = spconv.SparseSequential(spconv.SparseConv3d(3, 4, 3, 2), torch.nn.Linear(4, 9)).to(device)
    assert skipping(empty).features.shape == (0, 4)


def test_state_is_what_mmdetection3d_expects():
    layer = spconv.SparseConv3d(2, 4, (1, 3, 5))
    assert {name: tuple(value.shape) for name, value in layer.state_dict().items()} == {
        "weight": (4, 1, 3, 5, 2),
        "bias": (4,),
    }
    assert not list(layer.buffers())
    assert type(layer)._load_from_state_dict is spconv.SparseModule._load_from_state_dict

    counting = spconv.SparseConv3d(2, 4, (1, 3, 5), record_voxel_count=True)
    counting.load_state_dict(layer.state_dict())
    assert len(counting(make_tensor("cpu", channels=2)).indices) == counting.get_max_num_voxels() > 0


def test_tensors_pickle_and_free_their_maps():
    network = with_integers(spconv.SparseConv3d(3, 3, 2, 2, indice_key="down"), "cpu")
    up = with_integers(spconv.SparseInverseConv3d(3, 3, 2, "down"), "cpu")
    with torch.no_grad():
        y = copy.deepcopy(network)(make_tensor("cpu"))
        assert_equal(pickle.loads(pickle.dumps(up))(pickle.loads(pickle.dumps(y))).features, up(y).features)
    sites = weakref.ref(sites_of(y))
    gc.disable()
    try:
        del y
        assert sites() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("name", "activate"),
    [("ReLU", torch.relu), ("Sigmoid", torch.sigmoid), ("LeakyReLU", lambda y: y.where(y > 0, y / 4))],
)
def test_a_fused_activation_comes_after_any_added_input(device, name, activate):
    x = make_tensor(device)
    layer = with_integers(spconv.SubMConv3d(3, 3, 3), device).eval()
    layer.act_type, layer.act_alpha = gemm.Activation[name], 0.25
    sums = read(dense_conv(dense_of(x), layer.weight, layer.bias, padding="same"), x.indices)
    torch.testing.assert_close(layer(x).features.double().cpu(), activate(sums).cpu())
    torch.testing.assert_close(layer(x, x).features.double().cpu(), activate(sums.cpu() + x.features.cpu()))

    norm = torch.nn.BatchNorm1d(3).to(x.features)
    norm.running_mean += 2
    model = spconv.SparseSequential(layer, norm).eval()
    torch.testing.assert_close(tapconv.fuse(model)(x).features, model(x).features)  # The norm cannot be folded.


def test_output_sizes_take_fewer_axes_than_the_geometry_has():
    assert spconv.ops.get_conv_output_size([9, 5], [3] * 3, [2] * 3, [1] * 3, [1] * 3) == [5, 3]
    assert spconv.ops.get_deconv_output_size([5, 3], [3] * 3, [2] * 3, [1] * 3, [1] * 3, [0] * 3) == [9, 5]
