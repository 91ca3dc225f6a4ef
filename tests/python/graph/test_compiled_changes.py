"""Changes to a model between its compiled calls."""

import copy
from unittest import mock

import pytest
import torch
from torch.nn.utils import parametrizations, prune

import tapconv
from networks import make_scan
from tapconv import SparseTensor, nn
from twins import assert_close, needs_compile, step, tracings, twins

pytestmark = needs_compile
WIDTH = 4


def blocks():
    """Enough layers for their guards to be checked by a snapshot."""
    layers = []
    for _ in range(4):
        layers += nn.SubmanifoldConv3d(WIDTH, WIDTH, 3), nn.BatchNorm(WIDTH), torch.nn.ReLU()
    return nn.Sequential(*layers).double()


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = blocks()
        self.scale, self.shift = 1.0, 0.0

    def forward(self, *scan):
        return self.blocks(SparseTensor(*scan)).features * self.scale + self.shift


def scan(device):
    features, *sites = make_scan(device=device)
    return features.repeat(1, WIDTH)[:, :WIDTH].contiguous(), *sites


def separate_relus(model, *input):
    """How many run by themselves, once the model has been traced."""
    for _ in range(2):
        model(*input)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        model(*input)
    return sum(event.name == "aten::relu" for event in profile.events())


@pytest.mark.parametrize("retied", [False, True])
def test_a_parameter_may_be_untied_from_a_layers(retied, device):
    network = Network().to(device)
    network.scale = network.blocks[1].weight
    eager, compiled = twins(network)
    assert_close(step(compiled, *scan(device)), step(eager, *scan(device)))
    for model in eager, compiled:
        own = torch.nn.Parameter(torch.full_like(model.scale, 3))
        model.scale = model.blocks[4].weight if retied else own
    assert_close(step(compiled, *scan(device)), step(eager, *scan(device)))


def test_replaced_parameters_are_used_without_tracing_again(device):
    eager, compiled = twins(Network().to(device))
    for _ in range(3):
        assert_close(step(compiled, *scan(device)), step(eager, *scan(device)))
        state = Network().to(device).state_dict()
        for model in eager, compiled:
            model.load_state_dict(copy.deepcopy(state), assign=True)
    assert tracings(compiled) == 1


def test_a_layer_with_a_new_weight_in_each_call_is_traced_once(device):
    (eager, compiled), x = twins(blocks().to(device)), SparseTensor(*scan(device))
    for model in eager, compiled:
        prune.l1_unstructured(model[0], "weight", 0.5)
        parametrizations.weight_norm(model[3])
    for _ in range(3):
        assert_close(compiled(x).features, eager(x).features)
    assert tracings(compiled) == 1


def test_explain_names_what_has_changed_since_the_last_call(device):
    compiled = tapconv.compile(Network().to(device))
    compiled(*scan(device))
    for owner, name in (compiled, "scale"), (compiled, "shift"), (compiled.blocks[1], "eps"):
        setattr(owner, name, 0.5)
        compiled(*scan(device))
        title = [line for line in tapconv.explain(compiled).splitlines() if line.startswith("forward")][-1]
        assert f".{name} ==" in title


def test_a_container_is_fused_after_a_bad_first_call(device):
    compiled, x = tapconv.compile(blocks().to(device)), SparseTensor(*scan(device))
    with pytest.raises(ValueError, match="float32"):
        compiled(x.to(torch.float32))
    assert separate_relus(compiled, x) == 0
    assert "left" not in tapconv.explain(compiled)


def on_gradients(layer, spy):
    return layer.register_full_backward_hook(lambda *_: spy() and None)


def on_values(layer, spy):
    return layer.register_forward_hook(lambda _, __, y: spy(y.features.sum().item()) and None)


@pytest.mark.parametrize("attach", [on_gradients, on_values])
@pytest.mark.parametrize("is_container", [False, True])
def test_blocks_are_fused_again_once_a_hook_is_removed(attach, is_container, device):
    layers = (network := Network().to(device)).blocks
    compiled = tapconv.compile(layers if is_container else network)
    input = (SparseTensor(*scan(device)),) if is_container else scan(device)
    with attach(layers[3], spy := mock.Mock()):
        assert separate_relus(compiled, *input) > 0
        output = compiled(*input)
        (output.features if is_container else output).sum().backward()
    calls = spy.call_count
    assert separate_relus(compiled, *input) == 0
    assert spy.call_count == calls > 0
    assert ("A layer has a backward hook" in tapconv.explain(compiled)) == (attach is on_gradients)
