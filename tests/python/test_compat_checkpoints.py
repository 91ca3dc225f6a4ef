"""Converting checkpoints between the libraries' layouts."""

import pytest
import torch

import tapconv
from compat_support import BATCH, assert_equal, make_input, with_integers
from tapconv import nn
from tapconv.compat import convert_checkpoint, mx_driving
from tapconv.compat.spconv import constants
from tapconv.compat.spconv import pytorch as spconv


def make_network(sequential, submanifold, strided):
    """Square weights, so that no shape can give a wrong layout away."""
    layers = submanifold(3, 3, 3), submanifold(3, 3, 1), torch.nn.Linear(3, 3), strided(3, 3, 1, 2)
    return with_integers(sequential(*layers), "cpu")


def ours():
    return make_network(nn.Sequential, nn.SubmanifoldConv3d, nn.SparseConv3d)


def theirs(library):
    return make_network(library.SparseSequential, library.SubMConv3d, library.SparseConv3d)


@pytest.mark.parametrize(("layout", "library"), [("spconv", spconv), ("mx_driving", mx_driving)])
def test_a_converted_network_computes_the_same(layout, library):
    operands = *make_input("cpu"), BATCH
    peer, native = theirs(library), ours()
    original = peer.state_dict()
    native.load_state_dict(convert_checkpoint(original, native, layout))
    assert_equal(native(tapconv.SparseTensor(*operands)).features, peer(library.SparseConvTensor(*operands)).features)

    returned = convert_checkpoint(native.state_dict(), peer, "tapconv", layout)
    assert returned._metadata == native.state_dict()._metadata
    for key, value in original.items():
        assert torch.equal(returned[key], value) and returned[key].is_contiguous()


@pytest.mark.parametrize("layout", ["RSCK", "RSKC"])
def test_spconv_loads_a_saved_layout(monkeypatch, layout):
    operands = *make_input("cpu"), BATCH
    old, new = theirs(mx_driving), theirs(spconv)
    state = old.state_dict()
    if layout == "RSKC":  # The pointwise layer's memory was [in, out] then too.
        state |= {key: state[key].mT for key in ("0.weight", "3.weight")}
    monkeypatch.setattr(constants, "SAVED_WEIGHT_LAYOUT", layout)
    new.load_state_dict(state)
    assert_equal(new(spconv.SparseConvTensor(*operands)).features, old(mx_driving.SparseConvTensor(*operands)).features)


def test_dense_layers_are_left_alone_and_faults_are_named():
    network = torch.nn.ModuleList([torch.nn.Conv2d(2, 4, 3), nn.SubmanifoldConv2d(2, 4, 3)])
    state = network.state_dict()
    converted = convert_checkpoint(state, network, "flex_gemm", "spconv1")
    assert converted["0.weight"] is state["0.weight"]
    assert_equal(converted["1.weight"], state["1.weight"].permute(1, 2, 3, 0))
    with pytest.raises(ValueError, match=r"1.weight is \[4, 3, 3, 2\], but spconv1"):
        convert_checkpoint(state, network, "spconv1")
    with pytest.raises(KeyError, match=r"1\.weight"):
        convert_checkpoint({}, network, "spconv")
    with pytest.raises(ValueError, match="layout must be one of"):
        convert_checkpoint(state, network, "torchsparse")
