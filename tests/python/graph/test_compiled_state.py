"""What an error leaves behind in a compiled model's objects, buffers and generators."""

import contextlib
import gc
import random
import weakref
from unittest import mock

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import tapconv
from networks import Spconv, make_network, make_scan
from tapconv import _core
from tapconv._graph import undo
from tapconv.compat.spconv import pytorch as spconv
from twins import assert_close, needs_compile, step, tracings, twins

pytestmark = needs_compile
latest = None
BLOCK = "convolution + batch norm + residual + relu"


@contextlib.contextmanager
def counting(network):
    try:
        yield
    finally:
        network.calls += 1


class Counting:
    def __init__(self, network):
        self.network = network

    def __enter__(self):
        pass

    def __exit__(self, *error):
        self.network.calls += 1


class Ways(Spconv):
    """`rows` may be at fault after some work, and the coordinates before any."""

    def __init__(self):
        super().__init__()
        self.calls, self.kept = 0, None
        self.register_buffer("total", torch.zeros(2, 4))
        self.register_buffer("large", torch.zeros(300, 300))

    def forward(self, features, coords, grid, batch_size, rows, batch):
        return self.way(spconv.SparseConvTensor(features, coords, grid, batch_size), rows, batch)

    def work(self, x, rows):
        y = self.down(x)
        y = y.replace_feature(F.dropout(y.features))
        scale = y.features[rows].sum()
        return self.block(y).features * scale


class Whole(Ways):
    def attribute(self, x, rows, batch):
        self.calls += 1
        y = self.work(x, rows)
        self.calls += 10
        return y

    def activation(self, x, rows, batch):
        y = self.down(x)
        self.kept = y.features
        batch["picked"] = y.features[rows]
        return self.block(y).features

    def arguments(self, x, rows, batch):
        batch["log"].append(1)
        del batch["old"]
        return self.work(x, rows)

    def global_variable(self, x, rows, batch):
        global latest
        latest = x.features + 1
        return self.work(x, rows)

    def closure(self, x, rows, batch):
        batch["note"](x.features + 1)
        return self.work(x, rows)

    def clean_up(self, x, rows, batch):
        try:
            return self.work(x, rows)
        finally:
            self.calls += 1

    def clean_up_of_errors_alone(self, x, rows, batch):
        y = None
        try:
            y = self.work(x, rows)
        finally:
            if y is None:
                self.calls += 1
        return y

    def manager(self, x, rows, batch):
        with Counting(self):
            return self.work(x, rows)

    def writes(self, x, rows, batch):
        self.calls += 1
        self.total[0] += 1
        self.total.data.mul_(2)
        torch.batch_norm(x.features, None, None, self.total[0], self.total[1], True, 0.1, 1e-5, False)
        with torch.no_grad():
            self.block.conv1.weight.mul_(0.9)
        return self.work(x, rows)

    def statistics_before_the_sites(self, x, rows, batch):
        x = x.replace_feature(F.dropout(x.features))
        self.total.add_(1)
        return self.work(x, rows)

    def checkpointed(self, x, rows, batch):
        self.calls += 1
        with torch.autocast(x.features.device.type, enabled=False):
            return checkpoint(self.work, x, rows, use_reentrant=False)


class Broken(Ways):
    def after_a_graph_break(self, x, rows, batch):
        self.calls += 1
        with torch.autocast(x.features.device.type, enabled=False):
            y = x.replace_feature(x.features * 2)
            torch._dynamo.graph_break()
            self.calls += 10
            return self.work(y, rows)

    def generator(self, x, rows, batch):
        with counting(self):
            return self.work(x, rows)

    def large_write(self, x, rows, batch):
        self.large += 1
        self.calls += 1
        return self.work(x, rows)

    def recorded_write(self, x, rows, batch):
        self.kept = features = x.features * 2
        torch._dynamo.graph_break()
        self.calls += 1
        return self.work(x.replace_feature(features.mul_(2)), rows)

    def replaced_data(self, x, rows, batch):
        self.calls += 1
        self.total.data = self.total + 1
        return self.work(x, rows)

    def python_draws(self, x, rows, batch):
        self.calls += 1
        y = self.work(x.replace_feature(x.features * random.random()), rows)
        return y * random.uniform(1, 2)

    def other_context(self, x, rows, batch):
        y = self.down(x)
        with sdpa_kernel(SDPBackend.MATH):
            scale = y.features[rows].sum()
        return self.block(y).features * scale


def calls(device):
    features, coords, *grid = make_scan(150, device)
    outside = coords.clone()
    outside[7, 2] = grid[0][1]
    rows = torch.tensor([1, 2], device=device)
    usual = features, coords, *grid, rows
    late = [(*usual[:-1], rows + 10_000)] if device == "cpu" else []  # A GPU would not recover.
    return [(features, outside, *grid, rows), usual, *late, usual]


def state_after(network, arguments):
    """All that a step leaves, whether or not it raises."""
    global latest
    latest = noted = error = network.kept = None

    def note(value):
        nonlocal noted
        noted = value

    batch = {"log": [], "old": 0, "note": note}
    torch.manual_seed(0)
    random.seed(0)
    try:
        step(network, *arguments, batch)
    except (ValueError, IndexError, AssertionError, RuntimeError) as raised:
        error = repr(raised), raised.__context__
    del batch["note"]
    draws = torch.rand(2, device=arguments[0].device), random.random()
    flags = torch.is_grad_enabled(), torch.backends.cuda.flash_sdp_enabled()
    return error, [network.calls, network.kept, network.state_dict(), batch, latest, noted, draws, flags]


def compared(network, steps):
    eager, compiled = twins(network)
    errors = []
    for arguments in steps:
        (expected_error, expected), (error, actual) = state_after(eager, arguments), state_after(compiled, arguments)
        assert error == expected_error
        assert_close(actual, expected)
        errors.append(error)
    assert errors.count(None) == 2
    return compiled


def ways_of(kind):
    ways = [way for name, way in vars(kind).items() if not name.startswith("_")]
    return pytest.mark.parametrize("kind", [type(way.__name__, (Ways,), {"way": way}) for way in ways])


@ways_of(Whole)
def test_it_is_what_the_eager_model_leaves_and_the_graph_stays_whole(kind, device):
    text = tapconv.explain(compared(make_network(kind, device), calls(device)))
    assert BLOCK in text
    assert "left" not in text


@ways_of(Broken)
def test_it_is_so_too_where_the_graph_ends(kind, device):
    assert BLOCK in tapconv.explain(compared(make_network(kind, device), calls(device)))


@pytest.mark.parametrize("way", [Whole.attribute, Whole.clean_up, Whole.manager])
def test_it_is_so_too_after_an_error_that_the_tracer_meets(way, device):
    features, *rest = usual = calls(device)[1]
    compared(make_network(type("Network", (Ways,), {"way": way}), device), [usual, (features[:, :3], *rest), usual])


def test_a_hook_that_is_always_called_is_called(device):
    class Network(Ways):
        def way(self, x, rows, batch):
            return self.block(self.stem(x)).features[rows]

    network = make_network(Network, device)
    network.stem = spconv.SubMConv3d(4, 8, 3).to(device, torch.float64)

    def hook(*_):
        global latest
        latest = 1

    network.stem.register_forward_hook(hook, always_call=True)
    compared(network, calls(device))


def counter():
    return make_network(type("Network", (Ways,), {"way": Whole.checkpointed}))


def test_a_graph_that_runs_out_of_memory_frees_its_tensors_and_the_call_runs_eagerly():
    eager, compiled = twins(counter())
    usual, build, held, alive = calls("cpu")[1], _core.submanifold_map, [], []

    def build_or_fail(*args, **kwargs):
        if not held:
            held.append(weakref.ref(tensor := torch.zeros(1)))  # noqa: F841
            raise torch.OutOfMemoryError
        alive.append(held[0]() is not None)
        return build(*args, **kwargs)

    for network in eager, compiled:
        state_after(network, usual)
    with contextlib.ExitStack() as stack, mock.patch.object(_core, "submanifold_map", build_or_fail):
        gc.disable()
        stack.callback(gc.enable)
        error, actual = state_after(compiled, usual)
    assert error is None and alive and not any(alive)
    assert_close(actual, state_after(eager, usual)[1])
    assert "left: A call ran eagerly, since its graph raised OutOfMemoryError" in tapconv.explain(compiled)


def test_an_interrupt_is_raised_and_leaves_the_model_as_it_was():
    compiled, usual = tapconv.compile(counter()), calls("cpu")[1]
    state_after(compiled, usual)
    before = compiled.calls, [buffer.clone() for buffer in compiled.buffers()]
    with mock.patch.object(_core, "submanifold_map", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        state_after(compiled, usual)
    assert_close((compiled.calls, list(compiled.buffers())), before)


def test_nothing_is_copied_for_changes_after_the_last_operation():
    class Network(Spconv):
        def forward(self, x, batch):
            with torch.autocast("cpu", enabled=False):
                batch["output"] = self.block(self.down(x))

    compiled = tapconv.compile(make_network(Network))
    with mock.patch.object(undo, "saver", side_effect=AssertionError):
        compiled(spconv.SparseConvTensor(*make_scan()), {})
    assert tracings(compiled) == 1 and "left" not in tapconv.explain(compiled)
