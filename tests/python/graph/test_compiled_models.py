"""`tapconv.compile` against the eager model in float64, whose operations have references of their own."""

import copy
import gc
import pickle
import random
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import tapconv
from networks import WIDTH, FlexGemm, Native, NativeBlock, Spconv, make_network, make_scan
from tapconv import SparseTensor, _core, nn
from tapconv._graph import report
from tapconv._ops.cache import cache_of
from tapconv.compat.spconv import pytorch as spconv
from twins import assert_close, needs_compile, step, tracings, twins

pytestmark = needs_compile
with_batch_norms = pytest.mark.parametrize("kind", [Native, Spconv])


def names_in(node):
    return "" if node is None else node.name() + "".join(names_in(source) for source, _ in node.next_functions)


@pytest.mark.parametrize("kind", [Native, Spconv, FlexGemm])
def test_training_and_inference_give_the_eager_results(kind, device, monkeypatch):
    monkeypatch.setattr(report, "FEWEST_VALUES", 0)
    eager, compiled = twins(make_network(kind, device))
    for turn in range(2):
        scan = make_scan(150 + turn, device, seed=turn)
        for training in True, False:
            assert_close(step(compiled.train(training), *scan), step(eager.train(training), *scan))
        with torch.inference_mode():
            assert_close(compiled(*scan), eager(*scan))
        for parameter in *eager.parameters(), *compiled.parameters():
            parameter.data -= parameter.grad / 100  # No version counts this.
    assert "left" not in tapconv.explain(compiled) or kind is FlexGemm


def test_a_plain_sequential_is_compiled(device):
    layers = nn.SubmanifoldConv3d(4, 8, 3), nn.BatchNorm(8), nn.Sequential(torch.nn.ReLU())
    eager, compiled = twins(torch.nn.Sequential(*layers).to(device, torch.float64))
    x = SparseTensor(*make_scan(150, device))
    assert_close(compiled(x).features, eager(x).features)
    assert "0: convolution + batch norm + relu" in tapconv.explain(compiled)


@with_batch_norms
def test_autocast_is_as_near_to_float64_as_without_compiling(kind, device):
    exact = step(make_network(kind, device), *make_scan(600, device))
    eager, compiled = twins(make_network(kind, device, torch.float32))
    with torch.autocast(device, torch.float16):
        expected, actual = (step(network, *make_scan(600, device, torch.float32)) for network in (eager, compiled))
    assert [value.dtype for value in actual.values()] == [value.dtype for value in expected.values()]

    def error(results):
        return torch.cat([(results[name] - exact[name]).flatten() for name in exact]).norm()

    assert error(actual) < 2 * error(expected)


def changing_scans(steps, device):
    choose = random.Random(0)
    for turn in range(steps):
        grid, batch_size = [choose.randint(9, 20) for _ in "xyz"], choose.randint(1, 4)
        samples = [torch.randperm(torch.Size(grid).numel())[: choose.randint(20, 60)] for _ in range(batch_size)]
        if turn % 7 == 3 and batch_size > 1:
            samples[choose.randrange(batch_size)] = samples[0][:0]
        coords = [
            F.pad(torch.stack(torch.unravel_index(cells, grid), 1), (1, 0), value=i) for i, cells in enumerate(samples)
        ]
        coords = torch.cat(coords).int()[: 0 if turn == 50 else None].to(device)
        yield torch.randn(len(coords), 4, dtype=torch.float64, device=device), coords, grid, batch_size


def live_tensors():
    gc.collect()
    return sum(type(value) is torch.Tensor for value in gc.get_objects())


@with_batch_norms
def test_changing_sites_grids_and_batches_compile_twice_and_keep_nothing(kind, device):
    eager, compiled = twins(make_network(kind, device))
    counts = []
    for turn, scan in enumerate(list(changing_scans(200, device))):
        assert_close(step(compiled, *scan), step(eager, *scan))
        if turn in (99, 199):
            counts.append(live_tensors())
    assert tracings(compiled) <= 2
    assert counts[0] == counts[1]


def test_the_maps_on_a_level_share_an_index_that_goes_with_the_last(device):
    _, compiled = twins(make_network(Spconv).to(device))
    scan = make_scan(device=device)
    compiled(*scan)
    with (
        mock.patch.object(_core, "submanifold_map", wraps=_core.submanifold_map) as within,
        mock.patch.object(_core, "conv_map", wraps=_core.conv_map) as between,
    ):
        compiled(*scan)
    readers = [(call.args[0], call.args[-1]) for call in within.call_args_list]
    readers += [(call.args[2 * side], call.args[side - 2]) for call in between.call_args_list for side in (0, 1)]
    assert (
        len({(id(coords), id(index)) for coords, index in readers}) == len({id(x) for x, _ in readers}) < len(readers)
    )
    assert any(index for _, index in readers)
    assert not any(cache_of(coords).index for coords, _ in readers)


class Peak(torch.nn.Module):
    def forward(self, features):
        return features / features.max().item()


@pytest.mark.parametrize("library", [nn, spconv])
def test_a_container_that_cannot_be_traced_leaves_the_others_fused(library):
    container, conv, tensor = (
        (nn.Sequential, nn.SubmanifoldConv3d, SparseTensor)
        if library is nn
        else (spconv.SparseSequential, spconv.SubMConv3d, spconv.SparseConvTensor)
    )

    def block(*more):
        return container(conv(4, 4, 3), torch.nn.BatchNorm1d(4), torch.nn.ReLU(), *more)

    for _ in range(2):  # Nor does one model affect the next.
        eager, compiled = twins(container(block(Peak()), block()).double())
        for turn in range(2):
            x = tensor(*make_scan(seed=turn))
            assert_close(compiled(x).features, eager(x).features)
        assert tracings(compiled) == 1 and "0: convolution + batch norm + relu" in tapconv.explain(compiled)
        assert "left: A tensor's value is read (test_compiled_models.py:" in tapconv.explain(compiled)


def test_a_value_that_changes_on_every_call_soon_ends_the_tracing():
    class Scaled(NativeBlock):
        def forward(self, x, scale):
            return super().forward(x).features * scale

    eager, compiled = twins(Scaled().double())
    features, *sites = make_scan()
    x = SparseTensor(features.repeat(1, WIDTH)[:, :WIDTH], *sites)
    for turn in range(12):
        assert_close(compiled(x, 1 / (turn + 2)), eager(x, 1 / (turn + 2)))
    assert tracings(compiled) <= 7
    assert "Further variants run eagerly. The guard that failed last: scale ==" in tapconv.explain(compiled)


class Traps(torch.nn.Module):
    """What looks like a block, but is not one."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.SubmanifoldConv3d(4, 4, 3), torch.nn.BatchNorm1d(4)

    def forward(self, features, *sites):
        x = SparseTensor(features * 1, *sites)
        return self.trap(x, self.conv(x).features)

    def changed_view(self, x, y):
        y[:, 0] += 1
        return self.norm(y).relu()

    def changed_input(self, x, y):
        x.features.data.mul_(2)
        return self.norm(y) + x.features

    def sum_into_the_residual(self, x, y):
        total = x.features * 2
        alias = total.view(-1)
        total += self.norm(y)
        return alias.view_as(y).relu()

    def shared_norm(self, x, y):
        first, second = self.norm(y), self.norm(x.features)
        return (first + second).relu() + self.norm.running_mean

    def scaled_or_broadcast_sum(self, x, y):
        return torch.add(self.norm(y), x.features, alpha=2).relu() + self.conv(x).features.add(x.features[:1])

    def switched_off_gradients(self, x, y):
        with torch.no_grad():
            normalized = self.norm(y)
        return normalized.relu() + self.conv(x).features

    def broadcast_sum_of_one_site(self, x, y):
        sample = SparseTensor(x.features, x.coords * 0, x.spatial_shape, 1)
        return y + tapconv.functional.sparse_conv(sample, self.conv.weight, stride=2, padding=1).features

    def changed_statistics(self, x, y):
        self.norm.running_mean.data.add_(1)
        return self.norm(y).relu()


@pytest.mark.parametrize("trap", [name for name in vars(Traps) if not name.startswith(("_", "forward"))])
def test_what_only_looks_like_a_block_keeps_its_meaning(trap):
    eager, compiled = twins(make_network(type(trap, (Traps,), {"trap": getattr(Traps, trap)})))
    scan = make_scan()
    assert_close(step(compiled, *scan), step(eager, *scan))
    with torch.no_grad():
        assert_close(compiled.eval()(*scan), eager.eval()(*scan))
    assert tracings(compiled)


def test_indices_that_are_written_to_get_new_maps(device):
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = spconv.SubMConv3d(4, 4, 3)

        def forward(self, x):
            x = self.conv(x)
            x.indices[:, 1] //= 2
            return self.conv(x)

    eager, compiled = twins(make_network(Network, device))
    outputs = []
    for network in eager, compiled:
        x = network(network(spconv.SparseConvTensor(*make_scan(150, device))))
        x.indices[:, 2] //= 2
        outputs.append(network(x).features)
    assert_close(*outputs)


@with_batch_norms
def test_bad_input_gets_the_eager_error_and_the_next_call_works(kind, device):
    eager, compiled = twins(make_network(kind, device).eval())
    features, coords, grid, batch_size = scan = make_scan(150, device)
    outside = coords.clone()
    outside[7, 2] = grid[1]
    for bad in (features[:, :3], coords), (features, outside), (features[1:], coords):
        with pytest.raises((ValueError, AssertionError)) as expected:
            eager(*bad, grid, batch_size)
        with pytest.raises(expected.type) as actual:
            compiled(*bad, grid, batch_size)
        assert str(actual.value) == str(expected.value)
        assert_close(compiled(*scan), eager(*scan))
    output = compiled(*scan)
    assert "BlockRun" in names_in(output.grad_fn)


def test_the_twin_is_the_model_but_for_its_forward():
    model = NativeBlock()
    compiled = tapconv.compile(model)
    assert isinstance(compiled, NativeBlock)
    assert tapconv.compile(compiled) is compiled
    assert list(compiled.state_dict()) == list(model.state_dict())
    assert compiled.conv.weight is model.conv.weight
    compiled.eval()
    assert not model.training
    assert type(pickle.loads(pickle.dumps(compiled))) is NativeBlock
    other = copy.deepcopy(compiled)
    assert other.conv.weight is not model.conv.weight
    assert tapconv.explain(other).startswith("Nothing")
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module written in Python, not function"):
        tapconv.compile(lambda x: x)
    with pytest.raises(TypeError, match="not a plain NativeBlock"):
        tapconv.explain(model)


def test_hooks_fire_whenever_they_were_added():
    compiled = tapconv.compile(make_network(Spconv).eval())
    scan, seen = make_scan(), []
    before = compiled(*scan)
    hook = compiled.block.bn1.register_forward_hook(lambda _, __, output: seen.append(output.clone()))
    assert_close(compiled(*scan), before)
    assert len(seen) == 1
    assert seen[0].min() < 0
    hook.remove()
    compiled(*scan)
    assert len(seen) == 1
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module), with_kwargs=True):
        compiled(*scan)
    assert compiled.block.bn1 in seen[1:]
    output = compiled(*scan)
    assert "BlockRun" in names_in(output.grad_fn)


def test_parameters_may_be_thawed_and_cast_between_calls():
    eager, compiled = twins(make_network(Spconv, dtype=torch.float32).requires_grad_(False).eval())
    for _ in range(3):  # Guards take short cuts once they have passed.
        compiled(*make_scan(dtype=torch.float32))
    outputs = []
    for network in eager, compiled:
        network.block.bn1.requires_grad_()
        network(*make_scan(dtype=torch.float32)).sum().backward()
        outputs.append([network.block.bn1.weight.grad.clone(), network.double()(*make_scan())])
    torch.testing.assert_close(outputs[0][0], outputs[1][0])
    assert_close(outputs[0][1], outputs[1][1])


def test_graph_breaks_keep_no_dead_tensors(monkeypatch):
    monkeypatch.setattr(report, "FEWEST_VALUES", 0)
    results, alive = [], []

    @torch.compiler.disable
    def untraceable(x):
        alive.append(sum(result() is not None for result in results))
        results.append(weakref.ref(y := x + 1))
        return y

    class Network(torch.nn.Module):
        def forward(self, x):
            x = F.layer_norm(untraceable(x), (4,))
            x = F.layer_norm(untraceable(x), (4,))
            x = F.layer_norm(untraceable(x), (4,))
            return F.layer_norm(untraceable(x), (4,))

    compiled, x = tapconv.compile(Network()), torch.randn(5, 4, dtype=torch.float64)
    compiled(x)
    gc.collect()
    alive.clear()
    actual = compiled(x)
    assert max(alive) <= 1
    assert tracings(compiled) == 4
    assert_close(actual, Network()(x))


def test_every_change_to_a_layer_is_seen():
    eager, compiled = twins(make_network(Spconv).eval())
    scan = make_scan()
    changes = [
        lambda network: setattr(network.block.bn1, "eps", 0.5),
        lambda network: setattr(network.block.bn2, "running_mean", network.block.bn2.running_mean + 1),
        lambda network: network.rest[0][0].padding.__setitem__(0, 2),
        lambda network: setattr(network.down[2], "__class__", torch.nn.Tanh),
        lambda network: network.down.add(torch.nn.Sigmoid()),
    ]
    for change in changes:
        with torch.no_grad():
            before = compiled(*scan)
            for network in eager, compiled:
                change(network)
            assert not torch.allclose(before, eager(*scan))
            assert_close(compiled(*scan), eager(*scan))


@pytest.mark.parametrize("norm", [torch.nn.LayerNorm(4).double(), lambda x: F.layer_norm(x, x.shape[-1:])])
def test_a_large_layer_norm_is_fused_in_a_function_that_runs_eagerly(norm, monkeypatch):
    class Network(torch.nn.Module):
        def forward(self, x):
            for _ in range(2):
                torch._dynamo.graph_break()  # Within a loop, it leaves the whole function to run eagerly.
            return norm(x)

    monkeypatch.setattr(report, "FEWEST_VALUES", 100)
    torch.compiler.reset()
    eager, compiled = twins(Network())
    for rows in 30, 40:
        x = torch.randn(rows, 4, dtype=torch.float64)
        assert_close(results := step(compiled, x), step(eager, x))
        assert results["output"].grad_fn.name() == "_LayerNormBackward"
    assert tracings(compiled) == 1


def test_containers_are_fused_after_torch_compile_has_given_up_on_one():
    def container():
        return spconv.SparseSequential(spconv.SubMConv3d(4, 4, 3), torch.nn.BatchNorm1d(4), torch.nn.ReLU())

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.block = container()

        def forward(self, *scan):
            for _ in range(2):
                torch._dynamo.graph_break()
            return self.block(spconv.SparseConvTensor(*scan)).features

    scan = make_scan(150, "cpu", torch.float32)
    torch.compiler.reset()
    torch.compile(container(), backend="eager")(spconv.SparseConvTensor(*scan))
    eager, compiled = twins(Network())
    torch.testing.assert_close(compiled(*scan), eager(*scan))
    assert "convolution + batch norm + relu" in tapconv.explain(compiled)


def test_small_tensors_between_graph_breaks_are_left_alone(device):
    eager, compiled = twins(make_network(FlexGemm, device, torch.float32))
    scan = make_scan(150, device, torch.float32)
    for _ in range(2):
        assert torch.equal(compiled(*scan), eager(*scan))
    assert not tracings(compiled)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def test_other_operations_and_second_derivatives(device):
    class Network(NativeBlock):
        def forward(self, features, *sites):
            ops = tapconv.functional
            y = super().forward(SparseTensor(features.repeat(1, 2), *sites))
            finer = ops.upsample(ops.max_pool(ops.prune(y, y.features[:, 0] > 0), 2), 2, y)
            return Square.apply(ops.global_avg_pool(finer + y) + ops.global_max_pool(y))

    results = []
    for network in twins(make_network(Network, device)):
        features, *sites = make_scan(150, device)
        [grad] = torch.autograd.grad(
            network(features.requires_grad_(), *sites).sqrt().mean(), features, create_graph=True
        )
        results.append([grad, *torch.autograd.grad(grad.square().mean(), list(network.parameters()))])
    assert_close(*results)
    assert tracings(network)


class OnNumPyGrid(Spconv):
    def __init__(self, grid, before, after):
        super().__init__()
        self.grid = self.alias = np.array(grid)
        self.before, self.after = before, after

    def forward(self, features, coords, _, batch_size):
        first = self.before(self)
        x = self.down(spconv.SparseConvTensor(features, coords, self.grid, batch_size))
        return x.features * x.spatial_shape[0] + first + self.after(self)


def nothing(_):
    return 0


def grow(network):
    network.alias[0] += 2
    return 0


def is_large(network):
    depth, *_ = network.grid
    return 0 if ~(depth > 2) else 1  # The complement of a Python `bool` is never false.


@pytest.mark.parametrize("use", [nothing, grow, is_large, lambda network: (network.grid[1:] * 2).sum()])
@pytest.mark.parametrize("is_first", [False, True])
def test_a_grid_in_a_numpy_array_is_a_constant_until_it_changes(use, is_first):
    scan = make_scan()
    eager, compiled = twins(OnNumPyGrid(scan[2], *((use, nothing) if is_first else (nothing, use))).double())
    for growth in 0, 0, 4:
        for network in eager, compiled:
            network.grid += growth
        assert_close(compiled(*scan), eager(*scan))
        assert (compiled.grid == eager.grid).all()
    assert use is not nothing or "left" not in tapconv.explain(compiled)


@pytest.mark.parametrize(
    "use",
    [
        lambda network: np.int32(1) / network.grid[0],
        lambda network: network.whole / 3,
        lambda network: len(str(network.whole)),
        lambda network: 1 if network.whole == 7 else 2,
        lambda network: 1 if network.whole in (6, 7) else 2,
        lambda network: 1 if network.whole - 7 else 2,
        lambda network: (network.grid != 0).sum(),
        lambda network: network.fraction * torch.ones(1),
        lambda network: isinstance(network.fraction * 2, float),
        lambda network: isinstance(np.prod(network.grid), np.integer),
        lambda network: isinstance(np.sqrt(2), float),
    ],
)
def test_numpy_keeps_its_types_and_its_rounding(use):
    scan = make_scan()
    network = OnNumPyGrid(scan[2], nothing, use).double()
    network.whole, network.fraction = np.int32(7), np.float64(0.3)
    eager, compiled = twins(network)
    assert_close(compiled(*scan), eager(*scan))
    assert all(words in tapconv.explain(compiled) for words in ("convolution + batch norm", "works on a NumPy value"))
    for network in eager, compiled:
        network.whole, network.fraction = np.int32(8), np.float64(0.7)
    assert_close(compiled(*scan), eager(*scan))


class SampleMeans(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.SubmanifoldConv3d(4, 8, 3), nn.BatchNorm(8), torch.nn.ReLU())

    def forward(self, features, *sites):
        y = self.block(SparseTensor(features, *sites))
        return torch.stack([y.features[y.coords[:, 0] == sample].mean(0) for sample in range(2)])


def test_a_graph_may_end_at_a_comprehension(device):
    eager, compiled = twins(SampleMeans().to(device, torch.float64))
    features, *sites = make_scan(device=device)
    features = torch.randn(len(features), 4, device=device, dtype=torch.float64)
    assert_close(step(compiled, features, *sites), step(eager, features, *sites))
    assert "block.0: convolution + batch norm + relu" in tapconv.explain(compiled)
