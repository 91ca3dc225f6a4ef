import copy

import pytest
import torch
from torch.nn.utils import prune

import tapconv
from compat_support import BATCH, make_input
from tapconv import _reference, nn
from tapconv.compat.mx_driving import spconv as mx_driving
from tapconv.compat.spconv import pytorch as spconv

BatchNorm = torch.nn.modules.batchnorm._BatchNorm


def trained(model, device, dtype=torch.float64):
    """In training mode, with statistics and scales that are far from their defaults."""
    for layer in model.modules():
        if isinstance(layer, BatchNorm):
            for values in layer.weight, layer.bias, layer.running_mean, layer.running_var:
                if values is not None:
                    torch.nn.init.uniform_(values, 0.5, 2)
    return model.to(device, dtype)


def sparse_input(device, kind=tapconv.SparseTensor, dtype=torch.float64):
    features, coords, grid = make_input(device, channels=4)
    return kind(features.to(dtype), coords, grid, BATCH)


def assert_fuses(model, x, norms_left):
    fused = tapconv.fuse(model)
    assert sum(isinstance(layer, BatchNorm) for layer in fused.modules()) == norms_left
    expected = model.eval()(x).features
    assert expected.std() > 0.01
    torch.testing.assert_close(fused(x).features, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_fused_layer_matches_the_reference(device, dtype):
    conv, norm = model = trained(nn.Sequential(nn.SubmanifoldConv3d(4, 6, 3), nn.BatchNorm(6)), device, dtype)
    x = sparse_input(device, dtype=dtype)
    map = _reference.submanifold_map(_reference.Sites(x.coords, x.spatial_shape), (3, 3, 3), (1, 1, 1))
    scale = norm.weight.double() / (norm.running_var.double() + norm.eps).sqrt()
    expected = (_reference.conv(map, x.features, conv.weight, conv.bias) - norm.running_mean) * scale + norm.bias
    terms = _reference.conv(map, x.features.abs(), conv.weight.abs(), conv.bias.abs() + norm.running_mean)

    result = tapconv.fuse(model)(x).features
    assert result.dtype == dtype
    roundings = 8 if dtype is torch.float32 else 1  # Sixteen-bit weights and results are each rounded once.
    assert ((result - expected).abs() <= roundings * torch.finfo(dtype).eps * (terms * scale + norm.bias)).all()


def test_every_kind_of_layer_and_container_is_fused(device):
    model = nn.Sequential(
        *(nn.SubmanifoldConv3d(4, 6, 3, bias=False), nn.BatchNorm(6), torch.nn.ReLU()),
        *(nn.SparseConv3d(6, 6, 2, 2, groups=3), torch.nn.BatchNorm1d(6, eps=0.1)),
        torch.nn.Sequential(nn.SparseConvTranspose3d(6, 5, 2, 2), nn.SyncBatchNorm(5, affine=False)),
    )
    assert_fuses(trained(model, device), sparse_input(device), norms_left=0)


@pytest.mark.parametrize("library", [spconv, mx_driving], ids=["spconv", "mx_driving"])
def test_the_adapters_layers_are_fused_in_their_own_layouts(device, library):
    convs = library.SubMConv3d(4, 4, 1, bias=False), library.SubMConv3d(4, 4, 3), library.SparseConv3d(4, 4, 2, 2)
    model = library.SparseSequential(*(layer for conv in convs for layer in (conv, torch.nn.BatchNorm1d(4))))
    assert_fuses(trained(model, device), sparse_input(device, library.SparseConvTensor), norms_left=0)


def test_a_layer_that_is_used_twice_keeps_its_weights_for_the_other_use(device):
    conv = nn.SubmanifoldConv3d(4, 4, 3)
    model = nn.Sequential(conv, nn.BatchNorm(4), conv, conv, nn.BatchNorm(4))
    assert_fuses(trained(model, device), sparse_input(device), norms_left=0)


class Rectified(nn.SubmanifoldConv3d):
    def forward(self, x):
        return x.with_features(super().forward(x).features.relu())


class Backwards(nn.Sequential):
    def forward(self, x):
        return self[0](self[1](x))


def test_what_would_change_the_result_is_left_alone(device):
    plain, hooked, parametrised, pruned = (nn.SubmanifoldConv3d(4, 4, 3) for _ in range(4))
    hooked.register_forward_hook(lambda _, __, y: y.with_features(y.features.relu()))
    model = nn.Sequential(
        *(Rectified(4, 4, 3), nn.BatchNorm(4)),
        *(hooked, nn.BatchNorm(4)),
        *(prune.l1_unstructured(pruned, "weight", 0.5), nn.BatchNorm(4)),
        *(torch.nn.utils.parametrizations.weight_norm(parametrised), nn.BatchNorm(4)),
        *(plain, nn.BatchNorm(4, track_running_stats=False)),
        *(plain, torch.nn.ReLU(), nn.BatchNorm(4)),
        Backwards(plain, nn.BatchNorm(4)),
    )
    assert_fuses(trained(model, device), sparse_input(device), norms_left=7)


def test_the_original_is_unchanged(device):
    model = trained(nn.Sequential(nn.SubmanifoldConv3d(4, 4, 3, bias=False), nn.BatchNorm(4)), device)
    before = copy.deepcopy(model.state_dict())
    fused = tapconv.fuse(model)
    assert model.training
    assert not any(layer.training for layer in fused.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_only_modules_are_fused():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, not OrderedDict"):
        tapconv.fuse(nn.BatchNorm(4).state_dict())


def test_a_forward_that_holds_the_original_is_refused():
    model = nn.Sequential(nn.Sequential(nn.SubmanifoldConv3d(4, 4, 3), nn.BatchNorm(4)))
    model[0].forward = torch.no_grad()(model[0].forward)
    with pytest.raises(ValueError, match="the forward of 0 was replaced by a function"):
        tapconv.fuse(model)
