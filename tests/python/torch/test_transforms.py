"""PyTorch's tools that must see each operation: modes, `make_fx`, the meta device and `torch.func`."""

import copy
import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import tapconv
from problems import Case, Problem, make_sites
from tapconv import SparseTensor, nn
from tapconv import functional as F
from tapconv.compat.spconv import pytorch as spconv

GRID = (6, 7, 8)
needs_tracing = pytest.mark.skipif(torch.__version__ < "2.11", reason="older tracers cannot follow the sparse layers")


def weight_of(x, *shape):
    return torch.arange(math.prod(shape), dtype=x.dtype, device=x.device).cos().view(shape)


def down(x):
    return F.sparse_conv(x, weight_of(x, 2, 2, 2, 2, 2), stride=2)


# Each is a function of a tensor with two channels.
FUNCTIONS = {
    "submanifold": lambda x: F.submanifold_conv(x, weight_of(x, 3, 3, 3, 3, 2), weight_of(x, 3)).features,
    "depthwise": lambda x: F.submanifold_conv(x, weight_of(x, 2, 3, 3, 3, 1), groups=2).features,
    "inverse": lambda x: F.sparse_conv_transpose(down(x), weight_of(x, 2, 2, 2, 2, 2), stride=2, sites=x).features,
    "pool": lambda x: F.global_avg_pool(F.max_pool(x, 2)),
    "union": lambda x: F.add(x, F.prune(x, x.coords[:, 1] > 0)).dense(),
    "sample": lambda x: F.sample(x, torch.tensor([[0, 1.2, 1.4, 0.9], [1, 0.7, 0.6, 0.8]], device=x.device).double()),
    "dense": lambda x: F.conv3d(x.dense(), weight_of(x, 2, 2, 3, 3, 3), stride=3),
    "tiled": lambda x: F.tiled_matmul([x.features.split(1, dim=1)], [[weight_of(x, 1, 3)]] * 2)[0][0],
    "norm": lambda x: nn.GroupNorm(1, 2, affine=False)(x).features,
}
every_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


def inputs(device, rows=20, seed=0):
    return torch.randn(rows, 2, dtype=torch.float64, device=device), make_sites(rows, seed=seed)[0].to(device)


def on_tensors(function):
    return lambda features, coords: function(SparseTensor(features, coords, GRID, 2))


@pytest.mark.parametrize("backend", ["native", "pytorch"])
@every_function
def test_grad_jacrev_and_vmap(function, backend, device):
    features, coords = inputs(device)
    x = SparseTensor(features, coords, GRID, 2)
    tapconv.set_conv_backend(backend)
    try:
        for apply in lambda f: function(x.with_features(f)), lambda f: on_tensors(function)(f, coords):

            def loss(f, apply=apply):
                return apply(f).sin().sum()

            jacobian = torch.func.jacrev(apply)(features)  # First, so that eager calls then use what it has built.
            torch.testing.assert_close(jacobian, torch.autograd.functional.jacobian(apply, features))
            batch = torch.stack([features, features.flip(0), -features], dim=1)
            torch.testing.assert_close(torch.vmap(apply, 1)(batch), torch.stack([*map(apply, batch.unbind(1))]))
            gradients = torch.stack([torch.autograd.functional.jacobian(loss, f) for f in batch.unbind(1)])
            torch.testing.assert_close(torch.vmap(torch.func.grad(loss), 1)(batch), gradients)
            total = torch.func.grad(lambda batch, loss=loss: torch.vmap(loss, 1)(batch).sum())(batch)
            torch.testing.assert_close(total, gradients.transpose(0, 1))
    finally:
        tapconv.set_conv_backend(None)


def test_transforms_of_a_convolution_match_the_reference(device):
    instance = Problem(Case(12, 2, 3, stride=2, padding=1), device, torch.float64)
    features, weight, bias, _ = instance.operands

    def results(convolve):
        def loss(*operands):
            return convolve(*operands).sin().sum()

        hessian = torch.func.jacrev(torch.func.grad(loss, 1), (0, 2))(features, weight, bias)
        return hessian, torch.vmap(convolve, (None, 0, None))(features, torch.stack([weight, weight.cos()]), bias)

    x = instance.tensor()
    actual = results(lambda features, weight, bias: instance.apply(x.with_features(features), weight, bias).features)
    exact = torch.autograd.functional.hessian(
        lambda *o: instance.convolve_exactly(*o).sin().sum(), (features, weight, bias)
    )
    torch.testing.assert_close(actual[0], exact[1][::2])
    torch.testing.assert_close(actual[1][1], instance.convolve_exactly(features, weight.cos(), bias))


def test_transforms_of_the_spconv_adapters_maximum(device):
    features, coords = inputs(device)

    def loss(features):
        return spconv.SparseMaxPool3d(2)(spconv.SparseConvTensor(features, coords, GRID, 2)).features.sum()

    batch = torch.stack([features, -features])
    expected = torch.stack([torch.autograd.functional.jacobian(loss, member) for member in batch])
    assert expected.any()
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(batch), expected)
    torch.testing.assert_close(torch.func.grad(lambda batch: torch.vmap(loss)(batch).sum())(batch), expected)


@pytest.mark.parametrize("name", ["submanifold", "pool", "dense"])
def test_vmap_over_an_empty_batch(name, device):
    features, coords = inputs(device)
    apply = on_tensors(FUNCTIONS[name])
    assert torch.vmap(apply, (0, None))(features[None][:0], coords).shape == (0, *apply(features, coords).shape)


def test_make_fx_refuses_to_make_constants_of_an_arguments_sites():
    with pytest.raises(TypeError, match="pass its features and coordinates as tensors"):
        make_fx(lambda x: FUNCTIONS["submanifold"](x))(SparseTensor(*inputs("cpu"), GRID, 2))


def test_attention_on_the_meta_device():
    x = SparseTensor(*inputs("cpu"), GRID, 2).to("meta")
    context = x.features.new_empty(2, 5, 2)
    assert F.attention(x, x, x).shape == F.attention(x, context, context).shape == (20, 2)


def test_vmap_over_sites_is_refused(device):
    features, coords = inputs(device)
    with pytest.raises(RuntimeError, match="vmap can map over features"):
        torch.vmap(on_tensors(FUNCTIONS["submanifold"]), (None, 0))(features, torch.stack([coords, coords]))


@needs_tracing
@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}, {"tracing_mode": "symbolic"}], ids=str)
@every_function
def test_make_fx_records_a_graph_that_serves_other_inputs(function, options, device):
    def step(features, coords):
        output = on_tensors(function)(features, coords)
        return output, *(() if "pre_dispatch" in options else torch.autograd.grad(output.sin().sum(), features))

    (features, coords), (others, other_coords) = inputs(device), inputs(device, seed=1)
    if "tracing_mode" not in options:  # Real tensors make constants of all sizes, such as the number of created sites.
        other_coords = coords.flip(0)
    graph = make_fx(step, **options)(features.requires_grad_(), coords)
    torch.testing.assert_close(graph(others.requires_grad_(), other_coords), step(others, other_coords))


@every_function
def test_the_meta_device_gives_the_shapes(function):
    features, coords = inputs("cpu")
    expected = on_tensors(function)(features, coords)
    leaf = features.to("meta").requires_grad_()
    output = on_tensors(function)(leaf, coords.to("meta"))
    output.sum().backward()
    assert (output.shape, output.dtype, output.device.type) == (expected.shape, expected.dtype, "meta")
    assert leaf.grad.shape == leaf.shape


def test_the_meta_device_makes_the_checks_and_bounds_the_rows():
    x = SparseTensor(*inputs("cpu"), GRID).to("meta")
    assert len(F.max_pool(x, 2)) == 20
    assert len(F.max_pool(x, 3, 1, 1)) == 20 * 27
    assert len(F.max_pool(x, 6)) == 2
    with pytest.raises(ValueError, match="bias must have shape"):
        F.submanifold_conv(x, weight_of(x, 3, 3, 3, 3, 2), weight_of(x, 4))
    with pytest.raises(RuntimeError, match="give a spatial_shape"):
        tapconv.Sites(x.coords)


def flops_of(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


@pytest.mark.parametrize("case", [Case(50, 4, 6, groups=2), Case(50, 4, 6, stride=2)], ids=str)
def test_sparse_flops_count_the_taps_that_find_a_row(case, device):
    instance = Problem(case, device)
    ones = [torch.ones_like(operand, dtype=torch.float64) for operand in instance.operands[:2]]
    flops = 2 * instance.convolve_exactly(*ones, torch.zeros_like(instance.operands.bias)).sum()
    assert flops_of(lambda: instance.convolve(*instance.operands[:3])) == flops
    assert flops_of(lambda: instance.solve()) == 3 * flops


def test_dense_and_tiled_flops_are_pytorchs(device):
    ours = nn.Conv2d(4, 6, 3, stride=2, device=device)
    theirs = copy.deepcopy(ours)
    theirs.__class__ = torch.nn.Conv2d
    image, a, b = (torch.randn(shape, device=device, requires_grad=True) for shape in [(2, 4, 9, 9), (5, 6), (6, 7)])
    assert flops_of(lambda: ours(image).sum().backward()) == flops_of(lambda: theirs(image).sum().backward()) > 0
    tiled = flops_of(
        lambda: F.tiled_matmul([a.split([2, 4], 1)], [[part] for part in b.split([2, 4])])[0][0].sum().backward()
    )
    assert tiled == flops_of(lambda: (a @ b).sum().backward()) > 0


@pytest.mark.parametrize("watched", ["forward", "backward"])
@every_function
def test_a_mode_may_cover_either_pass_alone(function, watched, device):
    features, coords = inputs(device)
    apply, results = on_tensors(function), {}
    (expected,) = torch.autograd.grad(apply(features.requires_grad_(), coords).sin().sum(), features)
    passes = {
        "forward": lambda: results.update(loss=apply(features, coords).sin().sum()),
        "backward": lambda: results["loss"].backward(),
    }
    for name, run in passes.items():
        flops_of(run) if name == watched else run()
    assert torch.equal(features.grad, expected)
