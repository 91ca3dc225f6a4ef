"""`tapconv.compile` on Metal maps, against the eager model in float64 on the CPU."""

import pytest
import torch

import tapconv
from metal_support import DEVICE
from networks import Native, Spconv, make_network, make_scan
from tapconv._backends.metal import conv
from tapconv._testing.measure import PRECISIONS, falling_back, worst_error

pytestmark = [
    pytest.mark.skipif(torch.__version__ < "2.11", reason="older tracers cannot follow the sparse layers"),
    pytest.mark.under("address"),
]


def step(network, features, *sites):
    """Parameters' gradients come as one vector, since that of a bias before a batch norm is only rounding."""
    features = features.requires_grad_()
    output = network.train()(features, *sites)
    input_grad, *grads = torch.autograd.grad(output.sin().sum(), [features, *network.parameters()])
    with torch.inference_mode():
        inferred = network.eval()(features.detach(), *sites)
    return output.detach(), input_grad, torch.cat([grad.flatten() for grad in grads]), inferred


@pytest.mark.parametrize("kind", [Native, pytest.param(Spconv, marks=pytest.mark.long)])
def test_training_and_inference(kind, monkeypatch):
    with falling_back():
        expected = step(make_network(kind), *make_scan())
    eager = make_network(kind, DEVICE, torch.float32)
    step(eager, *make_scan(150, DEVICE, torch.float32))  # After this the guard runs no more layers.

    layers, output = [], conv.output
    monkeypatch.setattr(conv, "output", lambda *arguments: layers.append(None) or output(*arguments))
    step(eager, *make_scan(150, DEVICE, torch.float32))
    eager_layers = len(layers)
    compiled = tapconv.compile(make_network(kind, DEVICE, torch.float32))
    actual = step(compiled, *make_scan(150, DEVICE, torch.float32))

    assert len(layers) == 2 * eager_layers > 0
    assert ": compiled" in tapconv.explain(compiled)
    assert max(map(worst_error, actual, expected)) <= PRECISIONS["fp32"].tolerance
