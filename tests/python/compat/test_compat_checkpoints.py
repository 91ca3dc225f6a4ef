"""Converting checkpoints between the libraries' layouts."""

import pytest
import torch
from torch.nn.utils import parametrizations, prune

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


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("library", "layout", "arguments"),
    [
        (spconv, "spconv", (3, 5, 1)),
        (mx_driving, "mx_driving", (3, 3, 3)),  # Every extent is 3, so the order of the axes does not show.
        (mx_driving, "mx_driving", (3, 5, 3)),
    ],
)
def test_another_librarys_weights_are_refused_until_converted(library, layout, arguments, strict):
    operands = *make_input("cpu"), BATCH
    peer, native = with_integers(library.SubMConv3d(*arguments), "cpu"), nn.SubmanifoldConv3d(*arguments)
    before = native.weight.clone()
    for state in peer.state_dict(), peer.state_dict(keep_vars=True), native.state_dict() | peer.state_dict():
        with pytest.raises(RuntimeError, match=f"convert_checkpoint.*'{layout}'"):
            native.load_state_dict(state, strict)
    assert torch.equal(native.weight, before)
    native.load_state_dict(convert_checkpoint(peer.state_dict(), native, layout))
    assert_equal(native(tapconv.SparseTensor(*operands)).features, peer(library.SparseConvTensor(*operands)).features)


@pytest.mark.parametrize("keep_vars", [False, True])
@pytest.mark.parametrize("library", [spconv, mx_driving])
def test_our_weights_are_refused_by_an_adapter(library, keep_vars):
    with pytest.raises(RuntimeError, match="convert_checkpoint"):
        theirs(library).load_state_dict(ours().state_dict(keep_vars=keep_vars), strict=False)


def through_safetensors(state):
    files = pytest.importorskip("safetensors.torch")
    return files.load(files.save(state))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    "route",
    [
        lambda network: network.state_dict(),
        lambda network: network.state_dict(keep_vars=True),
        lambda network: through_safetensors(network.state_dict()),
        lambda network: {key[2:]: (value + value) / 2 for key, value in nn.Sequential(network).state_dict().items()},
        lambda network: convert_checkpoint(network.state_dict(), network, "tapconv"),
        lambda network: convert_checkpoint(dict(network.named_parameters()), network, "tapconv"),
    ],
    ids=["plain", "keep_vars", "safetensors", "renamed and averaged", "converted", "parameters"],
)
def test_our_own_weights_load_by_any_route(route, assign):
    saved, loaded = ours(), ours()
    loaded.load_state_dict(route(saved), assign=assign)
    torch.testing.assert_close(dict(loaded.named_parameters()), dict(saved.named_parameters()), rtol=0, atol=0)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.SubmanifoldConv3d(4, 8, 3),
        lambda: nn.SubmanifoldConv3d(4, 1, 1),
        lambda: nn.SubmanifoldConv3d(4, 4, 1, groups=2),
        lambda: nn.SparseConv3d(4, 8, 1, stride=2),
    ],
)
def test_a_weight_that_no_other_layout_resembles_keeps_its_shape(layer):
    saved, loaded = layer(), layer()
    assert saved.state_dict()["weight"].shape == saved.weight.shape
    loaded.load_state_dict({"weight": saved.weight.detach(), "bias": saved.bias.detach()})
    assert torch.equal(loaded.weight, saved.weight)


WRAPPERS = {
    "plain": lambda layer: layer,
    "prune": lambda layer: prune.random_unstructured(layer, "weight", 0.3),
    "weight_norm": parametrizations.weight_norm,
    "weight_norm by input": lambda layer: parametrizations.weight_norm(layer, dim=4),
    "spectral_norm": parametrizations.spectral_norm,
    "weight_norm hook": torch.nn.utils.weight_norm,
    "spectral_norm hook": torch.nn.utils.spectral_norm,
}


@pytest.fixture(params=WRAPPERS)
def wrap(request, recwarn):  # `recwarn` takes the warning that the hook form of `weight_norm` is deprecated.
    return lambda layer: torch.nn.Sequential(WRAPPERS[request.param](layer)).eval()


def sparse_input():
    features, *rest = make_input("cpu")
    return tapconv.SparseTensor(features.float(), *rest, BATCH)


@pytest.mark.parametrize("arguments", [(3, 5, 1), (3, 3, 3)])
def test_a_wrapped_weight_loads_migrates_and_serves_a_functional_call(wrap, arguments):
    saved, x = wrap(nn.SubmanifoldConv3d(*arguments)), sparse_input()
    expected = saved(x).features
    old = {key: value.detach() for key, value in saved.state_dict(keep_vars=True).items()}
    migrated = convert_checkpoint(old, saved, "tapconv")
    for state in saved.state_dict(), saved.state_dict(keep_vars=True), migrated:
        loaded = wrap(nn.SubmanifoldConv3d(*arguments))
        torch.testing.assert_close(torch.func.functional_call(loaded, state, (x,)).features, expected)
        loaded.load_state_dict(state)
        assert torch.equal(loaded(x).features, expected)


def test_a_wrapped_weight_does_not_cross_between_libraries(wrap):
    peer, native, x = wrap(spconv.SubMConv3d(3, 5, 1)), wrap(nn.SubmanifoldConv3d(3, 5, 1)), sparse_input()
    before = native(x).features
    for state in peer.state_dict(), native.state_dict() | peer.state_dict():
        with pytest.raises(RuntimeError, match="convert_checkpoint"):
            native.load_state_dict(state, strict=False)
    assert torch.equal(native(x).features, before)
    with pytest.raises(RuntimeError, match="convert_checkpoint"):
        peer.load_state_dict(native.state_dict(), strict=False)


def test_a_pruned_weight_converts_and_a_parametrised_one_names_the_way_out():
    peer, native = (WRAPPERS["prune"](layer(3, 5, 1)) for layer in (spconv.SubMConv3d, nn.SubmanifoldConv3d))
    native.load_state_dict(convert_checkpoint(peer.state_dict(), native, "spconv"))
    x = sparse_input()
    expected = peer(spconv.SparseConvTensor(x.features, x.coords, x.spatial_shape, BATCH))
    torch.testing.assert_close(native(x).features, expected.features)
    peer = parametrizations.weight_norm(spconv.SubMConv3d(3, 5, 1))
    with pytest.raises(ValueError, match="remove the parametrisation"):
        convert_checkpoint(peer.state_dict(), peer, "spconv")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_flat_entry_shares_the_memory_of_a_strided_weight(mode):
    layer = nn.SubmanifoldConv3d(3, 3, 3).to(memory_format=torch.channels_last_3d)
    expected = layer.weight.detach() * 2
    with mode():
        layer.state_dict()["weight"].mul_(2)
    assert torch.equal(layer.weight, expected) and not layer.weight.is_inference()
    layer(sparse_input()).features.sum().backward()
    assert layer.weight.grad.any()
