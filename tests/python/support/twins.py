"""Comparing a compiled model with the eager one, in float64."""

import copy

import pytest
import torch

import tapconv

needs_compile = pytest.mark.skipif(torch.__version__ < "2.11", reason="older tracers cannot follow the sparse layers")


def twins(network):
    return network, tapconv.compile(copy.deepcopy(network))


def step(network, features, *sites):
    """Everything that a training step gives or changes."""
    network.zero_grad()
    features = features.detach().requires_grad_()
    output = network(features, *sites)
    output.sin().sum().backward()
    grads = {name: parameter.grad for name, parameter in network.named_parameters()}
    return {"output": output, "features": features.grad, **grads, **dict(network.named_buffers())}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


def tracings(network):
    return tapconv.explain(network).count(": compiled")
