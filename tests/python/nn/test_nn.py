"""The layers."""

import copy
import math

import pytest
import torch

import tapconv
from problems import Case, problem
from tapconv import nn


@pytest.mark.parametrize("dimensions", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("name", "options", "onto"),
    [
        ("SubmanifoldConv", {}, None),
        ("SparseConv", {"stride": 2, "padding": 1}, None),
        ("SparseConv", {"stride": 3}, 50),
        ("SparseConvTranspose", {"stride": 2}, None),
        ("SparseConvTranspose", {"stride": 2, "padding": 1}, 300),
    ],
)
def test_loaded_layer_equals_the_reference(name, options, onto, dimensions, device):
    options = {"dilation": 2, "groups": 2, **options}
    case = Case(100, 8, 8, (3, 5, 1, 3)[:dimensions], transposed="Transpose" in name, onto=onto, **options)
    instance = problem(case, device, None)
    layer = getattr(nn, f"{name}{dimensions}d")(8, 8, case.kernel, **options, device=device)
    layer.load_state_dict({"weight": instance.operands.weight, "bias": instance.operands.bias})
    sites = [] if onto is None else [tapconv.Sites(*instance.output)]
    output = copy.deepcopy(layer).eval()(instance.tensor(), *sites).features
    assert torch.equal(output.double(), instance.expected.output)


@pytest.mark.parametrize("kind", [nn.SubmanifoldConv2d, nn.SparseConv2d, nn.SparseConvTranspose2d])
def test_state_dict_holds_only_the_parameters(kind):
    layer = kind(4, 6, 3, dtype=torch.float16)
    assert {name: (value.shape, value.dtype) for name, value in layer.state_dict().items()} == {
        "weight": ((6, 3, 3, 4), torch.float16),
        "bias": ((6,), torch.float16),
    }
    assert list(kind(4, 6, 3, bias=False).state_dict()) == ["weight"]


def test_initialisation_is_pytorchs():
    torch.manual_seed(1)
    ours = nn.SubmanifoldConv3d(4, 6, (1, 3, 5), groups=2)
    torch.manual_seed(1)
    theirs = torch.nn.Conv3d(4, 6, (1, 3, 5), groups=2)
    torch.testing.assert_close(ours.weight.flatten(), theirs.weight.flatten())
    torch.testing.assert_close(ours.bias, theirs.bias)


def test_repr():
    assert repr(nn.SparseConv1d(4, 6, 2, 2, groups=2)) == "SparseConv1d(4, 6, kernel_size=(2,), stride=(2,), groups=2)"
    assert repr(nn.SubmanifoldConv1d(4, 6, 3)) == "SubmanifoldConv1d(4, 6, kernel_size=(3,))"
    assert (
        repr(nn.SubmanifoldConv2d(4, 6, 3, dilation=2, bias=False, algorithm="masked"))
        == "SubmanifoldConv2d(4, 6, kernel_size=(3, 3), dilation=(2, 2), algorithm='masked', bias=False)"
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"in_channels": 0}, ValueError, "must be positive"),
        ({"kernel_size": 0}, ValueError, "kernel_size must be positive"),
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


def test_sequential_gives_plain_layers_the_features_and_sparse_ones_the_tensor(device):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.SubmanifoldConv3d(6, 6, 3)

        def forward(self, x):
            return x.with_features(x.features + self.conv(x).features)

    down, block, head = nn.SparseConv3d(4, 6, 2, 2), Block(), torch.nn.Linear(6, 3)
    plain = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.ReLU())
    network = nn.Sequential(down, plain, nn.Sequential(block, torch.nn.Tanh()), nn.GlobalAvgPool(), head).to(device)
    x = problem(Case(200, 4, 4), device, None).tensor()
    y = down(x)
    y = block(y.with_features(plain(y.features)))
    assert torch.equal(network(x), head(nn.GlobalAvgPool()(y.with_features(y.features.tanh()))))
    assert network[:2](x).sites is y.sites
