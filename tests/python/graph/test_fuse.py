import copy
import pickle
from unittest import mock

import pytest
import torch
from torch.nn.utils import prune

import tapconv
from compat_support import BATCH, make_input
from tapconv import _core, nn
from tapconv._testing import reference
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
    for recording in False, True:
        with torch.set_grad_enabled(recording):
            torch.testing.assert_close(fused(x).features, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_fused_layer_matches_the_reference(device, dtype):
    conv, norm = model = trained(nn.Sequential(nn.SubmanifoldConv3d(4, 6, 3), nn.BatchNorm(6)), device, dtype)
    x = sparse_input(device, dtype=dtype)
    map = reference.submanifold_map(reference.Sites(x.coords, x.spatial_shape), (3, 3, 3), (1, 1, 1))
    scale = norm.weight.double() / (norm.running_var.double() + norm.eps).sqrt()
    expected = (reference.conv(map, x.features, conv.weight, conv.bias) - norm.running_mean) * scale + norm.bias
    terms = reference.conv(map, x.features.abs(), conv.weight.abs(), conv.bias.abs() + norm.running_mean)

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


def subm(c_in=4, c_out=4, **options):
    return nn.SubmanifoldConv3d(c_in, c_out, 3, **options)


def normalized(layer):
    return nn.Sequential(layer, nn.BatchNorm(layer.out_channels), torch.nn.ReLU(inplace=True))


def block(c_in, c_out):
    body = nn.Sequential(normalized(subm(c_in, c_out)), subm(c_out, c_out, bias=False), nn.BatchNorm(c_out))
    shortcut = None if c_in == c_out else torch.nn.Linear(c_in, c_out)
    return nn.Sequential(nn.Residual(body, shortcut), torch.nn.ReLU())


class UNet(torch.nn.Module):
    EPILOGUES = ("relu", "residual relu", "relu", "relu", "residual relu", "relu", "residual")

    def __init__(self):
        super().__init__()
        self.stem = block(4, 8)
        self.down = nn.Sequential(normalized(nn.SparseConv3d(8, 8, 2, 2)), block(8, 8))
        self.up = normalized(nn.SparseConvTranspose3d(8, 8, 2, 2))
        self.head = nn.Residual(subm(8, 8, groups=8))

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.up(self.down(x), sites=x))


def epilogues(model, x):
    """What each call of the native forward pass did besides convolving."""
    tapconv.conv_backend(x.features.device)  # Its probe convolves too.
    with mock.patch.object(_core, "conv", wraps=_core.conv) as spy, torch.no_grad():
        model(x)
    calls = (call.args[4:6] for call in spy.call_args_list)
    return tuple(
        " ".join(["residual"] * (residual is not None) + [name] * (name != "none")) for residual, (name, _) in calls
    )


def test_a_fused_block_matches_the_reference(device):
    first, second = subm(), subm()
    model = nn.Sequential(nn.Residual(nn.Sequential(first, torch.nn.ReLU(), second)), torch.nn.ReLU())
    model, x = trained(model, device), sparse_input(device)
    map = reference.submanifold_map(reference.Sites(x.coords, x.spatial_shape), (3, 3, 3), (1, 1, 1))
    hidden = reference.conv(map, x.features, first.weight, first.bias).relu()
    expected = (reference.conv(map, hidden, second.weight, second.bias) + x.features).relu()
    for network in model, tapconv.fuse(model):
        with torch.no_grad():
            torch.testing.assert_close(network(x).features, expected, rtol=1e-12, atol=1e-12)


def test_nothing_but_convolutions_is_left_of_a_residual_network(device):
    model, x = trained(UNet(), device), sparse_input(device)
    assert_fuses(model, x, norms_left=0)
    fused = tapconv.fuse(model)
    assert epilogues(fused, x) == UNet.EPILOGUES
    assert not any(isinstance(layer, torch.nn.ReLU) for layer in fused.modules())
    assert "then relu" in repr(fused.up[0])
    assert set(epilogues(model, x)) == {""}


def test_shared_layers_and_blocks_keep_their_meaning_in_each_use(device):
    layer, inner = subm(), nn.Sequential(subm(), nn.BatchNorm(4))
    shared = nn.Residual(inner)
    relu = torch.nn.ReLU()
    model = nn.Sequential(layer, relu, layer, shared, relu, shared, inner, relu, inner, nn.Residual(layer))
    model, x = trained(model, device), sparse_input(device)
    assert_fuses(model, x, norms_left=0)
    assert epilogues(tapconv.fuse(model), x) == ("relu", "", "residual relu", "residual", "relu", "", "residual")


class Negated(torch.nn.Module):
    def forward(self, x):
        return x.with_features(-x.features)


def observed(layer):
    layer.register_forward_hook(lambda _, __, y: y - 1 if torch.is_tensor(y) else y.with_features(y.features - 1))
    return layer


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        (lambda: [observed(subm()), torch.nn.ReLU()], [""]),
        (lambda: [subm(), observed(torch.nn.ReLU())], [""]),
        (lambda: [subm(), observed(torch.nn.Identity()), torch.nn.ReLU()], [""]),
        (lambda: [observed(nn.Sequential(subm())), torch.nn.ReLU()], [""]),
        (lambda: [observed(nn.Residual(subm())), torch.nn.ReLU()], ["residual"]),
        (lambda: [subm(), torch.nn.LeakyReLU()], ["leaky_relu"]),
        (lambda: [subm(), torch.nn.Tanh()], [""]),
        (lambda: [subm(), torch.nn.ReLU(), torch.nn.ReLU()], ["relu"]),
        (lambda: [nn.Residual(Rectified(4, 4, 3)), torch.nn.ReLU()], [""]),
        (lambda: [nn.Residual(normalized(subm())), torch.nn.ReLU()], ["relu"]),
        (lambda: [nn.Residual(nn.Residual(subm())), torch.nn.ReLU()], ["residual"]),
        (lambda: [nn.Residual(torch.nn.Linear(4, 4), subm()), torch.nn.ReLU()], [""]),
        (lambda: [nn.Residual(torch.nn.Sequential(Negated(), subm()))], ["residual"]),
        (lambda: [subm(), nn.Residual(nn.Sequential(torch.nn.ReLU(inplace=True), subm()))], ["", "residual"]),
        # The two branches end on different sites, which the sum joins.
        (lambda: [nn.Residual(nn.SparseConv3d(4, 4, 3, padding=1)), torch.nn.ReLU()], [""]),
        (lambda: [nn.Residual(nn.SparseConv3d(4, 4, 2, 2), nn.SparseConv3d(4, 4, 2, 2))], ["", "residual"]),
    ],
)
@torch.no_grad()
def test_an_epilogue_takes_only_what_it_can_do(layers, expected, device):
    model, x = trained(nn.Sequential(*layers()), device), sparse_input(device)
    assert_fuses(model, x, norms_left=0)
    assert epilogues(tapconv.fuse(model), x) == tuple(expected)


def test_a_hook_on_a_fused_model_still_runs(device):
    fused, seen = tapconv.fuse(trained(normalized(subm()), device)), []
    fused[2].register_forward_hook(lambda _, __, y: seen.append(y))
    assert [fused(sparse_input(device))] == seen


def test_a_fused_model_can_be_fused_again(device):
    fused = tapconv.fuse(trained(UNet(), device))
    assert_fuses(trained(nn.Sequential(fused.stem, nn.BatchNorm(8)), device), sparse_input(device), norms_left=1)
    assert_fuses(fused, sparse_input(device), norms_left=0)


def test_a_fused_model_has_the_originals_gradients(device):
    model, x = trained(UNet(), device).eval(), sparse_input(device)
    x = x.with_features(x.features.requires_grad_())

    def gradients(network, last):
        return torch.autograd.grad(network(x).features.square().sum(), [x.features, last.weight, last.bias])

    fused = tapconv.fuse(model)
    expected = gradients(model, model.head.body)
    torch.testing.assert_close(gradients(fused, fused.head.adding), expected, rtol=1e-10, atol=1e-10)


def test_a_residual_alone_may_need_the_gradient(device):
    fused = tapconv.fuse(trained(nn.Residual(subm(), torch.nn.Linear(4, 4)), device))
    fused.adding.requires_grad_(False)
    x = sparse_input(device)
    fused(x).features.sum().backward()
    assert fused.shortcut.bias.grad.eq(len(x.sites)).all()


@torch.no_grad()
def test_under_autocast_the_dtypes_are_the_originals(device):
    blocks = (nn.Sequential(nn.Residual(subm()), torch.nn.ReLU()) for _ in range(2))
    wide, narrow = next(blocks).to(device), nn.Sequential(subm(), next(blocks)).to(device)
    x = sparse_input(device, dtype=torch.float32)
    x = x.with_features((x.features > 0).float())
    for values in *wide.parameters(), *narrow.parameters():  # Sums that float16 holds exactly.
        values.copy_(torch.randint_like(values, -1, 2))
    with torch.autocast(device, torch.float16):
        for model, dtype, last in (wide, torch.float32, ""), (narrow, torch.float16, "residual relu"):
            fused = tapconv.fuse(model)
            assert fused(x).features.dtype is dtype
            assert epilogues(fused, x)[-1] == last
            torch.testing.assert_close(fused(x).features, model(x).features, rtol=0, atol=0)


def test_a_fused_model_runs_on_the_portable_back_end(device):
    tapconv.set_conv_backend("pytorch")
    try:
        assert_fuses(trained(UNet(), device), sparse_input(device), norms_left=0)
    finally:
        tapconv.set_conv_backend(None)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="older tracers cannot follow the sparse layers")
@pytest.mark.parametrize("fused", [False, True])
@torch.no_grad()
def test_a_residual_network_compiles(fused, device):
    model, x = trained(UNet(), device).eval(), sparse_input(device)
    torch.compiler.reset()
    compiled = torch.compile(tapconv.fuse(model) if fused else model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x).features, model(x).features, rtol=1e-12, atol=1e-12)


@torch.no_grad()
def test_a_fused_model_is_copied_pickled_and_loaded(device):
    fused, x = tapconv.fuse(trained(UNet(), device)), sparse_input(device)
    loaded = tapconv.fuse(trained(UNet(), device))
    loaded.load_state_dict(fused.state_dict())
    for other in copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)), loaded:
        assert torch.equal(other(x).features, fused(x).features)
        assert epilogues(other, x) == UNet.EPILOGUES


@pytest.mark.parametrize("prepare", [torch.nn.Module.eval, tapconv.fuse])
@torch.no_grad()
def test_branches_that_do_not_fit_are_refused(prepare, device):
    x = sparse_input(device)
    with pytest.raises(ValueError, match="cannot add 6 channels and 4"):
        prepare(trained(nn.Residual(subm(4, 6)), device))(x)
    with pytest.raises(TypeError, match=r"each operand must be a tapconv\.SparseTensor, not Tensor"):
        prepare(trained(nn.Residual(subm(), nn.GlobalAvgPool()), device))(x)


def test_containers_refuse_bad_arguments(device):
    with pytest.raises(TypeError, match=r"body must be a torch\.nn\.Module, not list"):
        nn.Residual([subm()])
    with pytest.raises(TypeError, match=r"shortcut must be a torch\.nn\.Module or None, not int"):
        nn.Residual(subm(), 4)
    x = sparse_input(device)
    with pytest.raises(ValueError, match="sites are for the first layer, but this Sequential is empty"):
        nn.Sequential()(x, sites=x)


class Calling(torch.nn.Module):
    """A model that uses its layers in a way of its own."""

    def __init__(self, layers, call):
        super().__init__()
        self.layers, self.call = layers, call

    def forward(self, x):
        return self.call(self.layers, x)


def one_by_one(layers, x):
    for layer in layers:
        x = x.with_features(layer(x.features)) if isinstance(layer, torch.nn.ReLU) else layer(x)
    return x


@pytest.mark.parametrize(
    ("layers", "call"),
    [
        (lambda: normalized(subm()), lambda layers, x: layers[:2](x)),
        (lambda: normalized(subm()), lambda layers, x: layers[0](x)),
        (lambda: normalized(subm()), lambda layers, x: layers[1:](x)),
        (lambda: normalized(subm()), lambda layers, x: layers[::2](x)),
        (lambda: normalized(subm()), lambda layers, x: layers[1](x)),
        (lambda: normalized(subm()), lambda layers, x: layers(layers[0](x))),
        (lambda: normalized(subm()), lambda layers, x: x + layers[0](x)),
        (lambda: normalized(subm()), lambda layers, x: x.with_features(layers[2](x.features))),
        (lambda: normalized(subm()), lambda layers, x: nn.Sequential(layers[0], torch.nn.Tanh())(x)),
        (lambda: torch.nn.Sequential(subm(), nn.BatchNorm(4)), lambda layers, x: layers[:1](x)),
        (lambda: nn.Sequential(nn.Sequential(subm()), torch.nn.ReLU()), lambda layers, x: layers[0](x)),
        (lambda: nn.Sequential(*normalized(subm()), *normalized(subm())), lambda layers, x: layers[4:](layers[0](x))),
        (lambda: block(4, 4), lambda layers, x: layers[0](x)),
        (lambda: block(4, 4), lambda layers, x: layers[0].body(x)),
        (lambda: nn.Residual(subm()), lambda layers, x: layers.body(x)),
    ],
)
def test_a_part_of_what_was_merged_is_refused(layers, call, device):
    model, x = trained(Calling(layers(), call), device), sparse_input(device)
    assert model(x).features.shape == x.shape
    with pytest.raises(RuntimeError, match="only some of those layers were called"):
        tapconv.fuse(model)(x).features  # noqa: B018


@pytest.mark.parametrize("library", [spconv, mx_driving], ids=["spconv", "mx_driving"])
@pytest.mark.parametrize(
    "call",
    [
        lambda layers, x: layers[0](x),
        lambda layers, x: layers(layers[0](x)),
        lambda layers, x: x.replace_feature(layers[1](x.features)),
    ],
)
def test_a_part_of_an_adapters_container_is_refused(library, call, device):
    layers = library.SparseSequential(library.SubMConv3d(4, 4, 3), torch.nn.BatchNorm1d(4))
    model, x = trained(Calling(layers, call), device), sparse_input(device, library.SparseConvTensor)
    assert model(x).features.shape == x.features.shape
    with pytest.raises(RuntimeError, match="only some of those layers were called"):
        tapconv.fuse(model)(x).features  # noqa: B018


@pytest.mark.parametrize(
    "call",
    [
        one_by_one,
        lambda layers, x: layers[:3](x),
        lambda layers, x: layers[3:](x),
        lambda layers, x: layers[2:](layers[:2](x)),
        lambda layers, x: layers[3][0].body[0](x),
    ],
)
def test_parts_that_hold_all_that_was_merged_give_the_models_result(call, device):
    model = Calling(nn.Sequential(*normalized(subm()), block(4, 4)), call)
    assert_fuses(trained(model, device), sparse_input(device), norms_left=0)
