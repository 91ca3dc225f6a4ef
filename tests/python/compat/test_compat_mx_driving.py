"""The adapter for mx_driving."""

import itertools

import pytest
import torch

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
from tapconv.compat import mx_driving
from tapconv.compat.mx_driving._C import npu_sparse_conv3d_grad


def index_pairs(coords, outputs, kernel, stride, padding):
    """Every (input row, tap), ordered by its output row with those that have none first, and where the runs begin."""
    rows = {tuple(site): row for row, site in enumerate(outputs.tolist())}
    keys = torch.tensor(
        [
            rows.get((sample, *((x + padding - t) / stride for x, t in zip(position, tap, strict=True))), -1)
            for sample, *position in coords.tolist()
            for tap in itertools.product(*map(range, kernel))
        ]
    )
    keys, ids = keys.sort()
    return ids.int(), torch.searchsorted(keys, torch.arange(len(outputs) + 1)).int()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("kernel", "dtype"), [((3, 3, 3), torch.float32), ((1, 2, 3), torch.float16), ((5, 5, 5), torch.float32)]
)
def test_the_gradient_operator(device, kernel, dtype, mode):
    features, coords, grid = make_input("cpu")
    weight = integers(*kernel, 3, 5).requires_grad_()
    outputs = reached(coords, grid, kernel, stride=2, padding=1)
    grad = integers(len(outputs), 5)
    dense = dense_conv(to_dense(features.requires_grad_(), coords, grid), weight.movedim(-1, 0), stride=2, padding=1)
    expected = torch.autograd.grad(read(dense, outputs), [features, weight], grad.double())

    ids, offsets = index_pairs(coords, outputs, kernel, 2, 1)
    assert offsets[0] > 0
    with mode():
        operands = [operand.detach().to(device, dtype, copy=True) for operand in (features, weight, grad)]
        results = npu_sparse_conv3d_grad(ids.to(device), offsets.to(device), *operands)
    for actual, reference in zip(results, expected, strict=True):
        assert actual.dtype is dtype and actual.device.type == device and actual.is_contiguous()
        assert_equal(actual, reference)


def test_the_gradient_operator_without_outputs(device):
    ids, offsets = torch.arange(6, device=device).int(), torch.tensor([6], device=device).int()
    operands = (torch.ones(shape, device=device) for shape in [(2, 4), (1, 1, 3, 4, 5), (0, 5)])
    feature_grad, weight_grad = npu_sparse_conv3d_grad(ids, offsets, *operands)
    assert feature_grad.shape == (2, 4) and not feature_grad.any() and not weight_grad.any()


@pytest.mark.parametrize(
    ("ids", "offsets", "rows", "message"),
    [
        ([0, 2, 4, 1, 5, 6], [3, 5, 6], 2, "must lie below 6"),
        ([0, 2, 4, 1, 5, 3], [3, 2, 6], 2, "must not decrease"),
        ([0, 2, 4, 1, 5, 3], [3, 5, 7], 2, "within the 6"),
        ([0, 2, 4, 1, 5, 3], [3, 5, 6], 3, r"grad must be \[2, 5\]"),
    ],
)
def test_bad_indices_are_refused(ids, offsets, rows, message):
    operands = torch.ones(2, 4), torch.ones(1, 1, 3, 4, 5), torch.ones(rows, 5)
    with pytest.raises(ValueError, match=message):
        npu_sparse_conv3d_grad(torch.tensor(ids).int(), torch.tensor(offsets).int(), *operands)


def test_layers(device):
    features, coords, grid = make_input(device, channels=1)
    x = mx_driving.SparseConvTensor(features, coords, grid, BATCH)
    x.features = features.requires_grad_()
    network = mx_driving.SparseSequential(
        mx_driving.SubMConv3d(1, 2, 3, dilation=2, bias=False, indice_key="same"),
        torch.nn.ReLU(),
        mx_driving.SparseConv3d(2, 3, 2, 2, bias=False, indice_key="down"),
        mx_driving.SparseInverseConv3d(3, 2, 2, indice_key="down"),
    )
    y = with_integers(network, device)(x)
    assert y.indices is coords and network[2].weight.shape == (2, 2, 2, 2, 3)

    first, down, up = (network[index].weight.movedim(-1, 0) for index in (0, 2, 3))
    hidden = read(dense_conv(to_dense(features, coords, grid), first, padding=1), coords).relu()
    coarse = dense_conv(to_dense(hidden, coords, grid), down, stride=2)
    expected = dense_conv(coarse, up, network[3].bias, True, stride=2, output_padding=1)
    assert_equal_with_gradients(y.features, read(expected, coords), [features, *network.parameters()])


def test_dilation_only_shrinks_a_strided_grid(device):
    features, coords, grid = make_input(device)
    layer = with_integers(mx_driving.SparseConv3d(3, 2, 3, padding=1, dilation=2), device)
    y = layer(mx_driving.SparseConvTensor(features.half(), coords, grid, BATCH))
    assert y.spatial_shape == [extent - 2 for extent in grid] and y.features.dtype is torch.float16
    cells = reached(coords, grid, (3, 3, 3), padding=1)
    assert_equal(y.indices, cells[(cells[:, 1:] < torch.tensor(y.spatial_shape)).all(dim=1)])
    expected = dense_conv(to_dense(features, coords, grid), layer.weight.movedim(-1, 0), layer.bias, padding=1)
    assert_equal(y.features, read(expected, y.indices))
