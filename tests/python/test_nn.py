"""The layers."""

import copy
import math

import pytest
import torch

from problems import Case, problem
from tapconv import nn

LAYERS = {1: nn.SubmanifoldConv1d, 2: nn.SubmanifoldConv2d, 3: nn.SubmanifoldConv3d, 4: nn.SubmanifoldConv4d}


@pytest.mark.parametrize("dimensions", LAYERS)
def test_loaded_layer_equals_the_reference(dimensions, device):
    case = Case(300, 8, 8, (3, 5, 1, 3)[:dimensions], dilation=2)
    instance = problem(case, device, None)
    layer = LAYERS[dimensions](8, 8, case.kernel, dilation=2, device=device)
    layer.load_state_dict({"weight": instance.operands.weight, "bias": instance.operands.bias})
    output = copy.deepcopy(layer).eval()(instance.tensor()).features
    assert torch.equal(output.double(), instance.expected.output)


def test_state_dict_holds_only_the_parameters():
    layer = nn.SubmanifoldConv2d(4, 6, 3, dtype=torch.float16)
    assert {name: (value.shape, value.dtype) for name, value in layer.state_dict().items()} == {
        "weight": ((6, 3, 3, 4), torch.float16),
        "bias": ((6,), torch.float16),
    }
    assert list(nn.SubmanifoldConv2d(4, 6, 3, bias=False).state_dict()) == ["weight"]


def test_initialisation_is_pytorchs():
    torch.manual_seed(1)
    ours = nn.SubmanifoldConv3d(4, 6, (1, 3, 5))
    torch.manual_seed(1)
    theirs = torch.nn.Conv3d(4, 6, (1, 3, 5))
    torch.testing.assert_close(ours.weight.flatten(), theirs.weight.flatten())
    torch.testing.assert_close(ours.bias, theirs.bias)


def test_repr():
    assert repr(nn.SubmanifoldConv1d(4, 6, 3)) == "SubmanifoldConv1d(4, 6, kernel_size=(3,))"
    assert (
        repr(nn.SubmanifoldConv2d(4, 6, 3, dilation=2, bias=False, algorithm="masked"))
        == "SubmanifoldConv2d(4, 6, kernel_size=(3, 3), dilation=(2, 2), algorithm='masked', bias=False)"
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"in_channels": 0}, ValueError, "must be positive"),
        ({"kernel_size": 2}, ValueError, "kernel_size must be odd"),
        ({"kernel_size": (3, 3)}, ValueError, "kernel_size must be one integer or 3"),
        ({"dilation": -1}, ValueError, "dilation must be positive"),
        ({"groups": 4}, ValueError, "groups must be positive and divide 4 and 6"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        nn.SubmanifoldConv3d(**{"in_channels": 4, "out_channels": 6, "kernel_size": 3, **change})


@pytest.mark.parametrize("autocast", [False, True])
def test_network_learns(autocast, device):
    instance = problem(Case(1000, 4, 2), device, torch.float32)
    x, target = instance.tensor(), instance.expected.output.float() / math.sqrt(27 * 4)
    network = torch.nn.Sequential(nn.SubmanifoldConv3d(4, 16, 3), nn.SubmanifoldConv3d(16, 2, 1)).to(device)
    losses = []
    for _ in range(60):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = torch.nn.functional.mse_loss(network(x).features.float(), target)
        gradients = torch.autograd.grad(loss, list(network.parameters()))
        with torch.no_grad():
            for parameter, gradient in zip(network.parameters(), gradients, strict=True):
                parameter -= 0.3 * gradient
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 20
