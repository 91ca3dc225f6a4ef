"""When layers share maps and created sites, and when those are freed."""

import gc
import weakref
from unittest import mock

import pytest
import torch

from problems import Case, problem
from tapconv import _core
from tapconv import functional as F
from tapconv._ops.cache import cache_of


@pytest.fixture
def instance(device):
    return problem(Case(200, 4, 4, stride=2, padding=1), device, None)


@pytest.fixture
def requests(monkeypatch):
    """The (reversible, channelwise) of each map that is built between sites."""
    build, seen = _core.conv_map, []
    monkeypatch.setattr(_core, "conv_map", lambda *arguments: seen.append(arguments[5:7]) or build(*arguments))
    return seen


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def trainable(x):
    return x.with_features(x.features.clone().requires_grad_())


def test_layers_of_one_geometry_share_sites_and_map(instance, requests):
    x, weight = instance.tensor(), instance.operands.weight
    with mock.patch.object(_core, "check_sites") as check:
        first, second = instance.apply(x, weight), instance.apply(x, -weight)
    check.assert_not_called()
    assert first.sites is second.sites
    assert requests == [(False, False)]


@pytest.mark.parametrize(
    ("widths", "size", "is_stem"), [((6, 32), 5, True), ((6, 32), 3, False), ((9, 32), 5, False), ((6, 33), 5, False)]
)
def test_only_a_stem_on_a_gpu_goes_without_a_sort(widths, size, is_stem, device):
    instance = problem(Case(200, *widths, (size,) * 3), device, None)
    with mock.patch.object(_core, "submanifold_map", wraps=_core.submanifold_map) as build:
        instance.check(instance.solve())
    pair_products = build.call_args.args[5]
    assert (pair_products > 0) == (is_stem and device == "cuda")


def test_geometries_are_kept_apart(device):
    x = problem(Case(200, 4, 4), device, None).tensor()
    for options in {}, {"stride": 1}, {"padding": 1}, {"dilation": 2}, {"transposed": True}, {"kernel": (2, 1, 2)}:
        instance = problem(Case(200, 4, 4, **{"kernel": (2, 2, 2), "stride": 2, **options}), device, None)
        features, weight, bias, _ = instance.operands
        output = instance.apply(x.with_features(features), weight, bias).features
        assert torch.equal(output.double(), instance.expected.output), options


def test_map_becomes_reversible_when_an_input_gradient_is_first_needed(instance, requests):
    x, weight = trainable(instance.tensor()), instance.operands.weight
    with torch.no_grad():
        instance.apply(x, weight)
    for _ in range(2):
        (gradient,) = torch.autograd.grad(instance.apply(x, weight).features, x.features, instance.operands.output_grad)
    assert requests == [(False, False), (True, False)]
    assert torch.equal(gradient.double(), instance.expected.input_grad)


def test_inverse_layer_and_inference_build_no_map_after_training(instance, requests):
    x, weight = trainable(instance.tensor()), instance.operands.weight
    F.sparse_conv_transpose(instance.apply(x, weight), weight, stride=2, padding=1, sites=x.sites)
    with torch.no_grad():
        instance.apply(x, weight)
    assert requests == [(True, False)]


def test_only_depthwise_layers_ask_for_a_channelwise_map(instance, requests):
    for groups in 2, 4:
        F.sparse_conv(instance.tensor(), instance.operands.weight[..., : 4 // groups], groups=groups)
    assert requests == [(False, False), (False, True)]


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("keep_output", [False, True])
def test_sites_go_without_the_collector(keep_output, instance):
    x, weight = instance.tensor(), instance.operands.weight
    y = instance.apply(x, weight)
    F.sparse_conv_transpose(y, weight, stride=2, padding=1, sites=x)
    F.sparse_conv(x, weight, padding=1, sites=x)
    input_sites, output_sites = weakref.ref(x.sites), weakref.ref(y.sites)
    del x
    if keep_output:
        assert not cache_of(y.sites._coords).between
    else:
        del y
        assert output_sites() is None
    assert input_sites() is None


@pytest.mark.usefixtures("no_collector")
def test_long_lived_sites_keep_nothing_of_their_partners(instance):
    lasting, weight = instance.tensor(), instance.operands.weight
    passing = instance.tensor()
    F.sparse_conv(lasting, weight, padding=1, sites=passing)
    F.sparse_conv(passing, weight, padding=1, sites=lasting)
    sites = weakref.ref(passing.sites)
    assert len(cache_of(lasting.sites._coords).between) == 1
    del passing
    assert sites() is None
    assert not cache_of(lasting.sites._coords).between
