"""Errors that bad input raises within a compiled model."""

import contextlib

import pytest
import torch

import tapconv
from networks import Spconv, make_network, make_scan
from tapconv import nn
from tapconv.compat.spconv import pytorch as spconv
from twins import assert_close, needs_compile, step, twins

pytestmark = needs_compile


def scans(device):
    features, coords, grid, batch_size = make_scan(150, device)
    outside = coords.clone()
    outside[7, 2] = grid[1]
    return [(features, sites, grid, batch_size) for sites in (coords, outside, coords)]


@contextlib.contextmanager
def forgiving():
    try:  # noqa: SIM105
        yield
    except IndexError:
        pass


@contextlib.contextmanager
def finishing(network):
    try:
        yield
    finally:
        network.is_done = True


class Section:
    def __enter__(self):
        self.is_open = True

    def __exit__(self, *error):
        self.is_open = False


class Swallowing(Section):
    def __exit__(self, *error):
        return True


class Translating(Section):
    def __exit__(self, kind, error, traceback):
        if error is not None:
            raise RuntimeError("no such row") from error


class Ways(Spconv):
    def forward(self, *scan):
        return self.way(spconv.SparseConvTensor(*scan))

    def named(self, x):
        try:
            return self.block(self.down(x)).features
        except ValueError:
            return x.features * 2

    def bare(self, x):
        try:
            y = self.down(x)
        except:  # noqa: E722
            return x.features * 2
        return self.block(y).features

    def around_other_blocks(self, x):
        try:
            with torch.autocast(x.features.device.type, enabled=False):
                try:
                    return self.block(self.down(x)).features
                finally:
                    self.is_done = True
        except ValueError as error:
            return x.features * len(str(error))

    def suppressed(self, x):
        with contextlib.suppress(ValueError):
            x = self.block(self.down(x))
        return x.features * 2


@pytest.mark.parametrize("way", [name for name in vars(Ways) if not name.startswith(("_", "forward"))])
def test_a_try_catches_them_and_its_modules_stay_fused(way, device):
    eager, compiled = twins(make_network(type(way, (Ways,), {"way": getattr(Ways, way)}), device))
    widths = []
    for scan in scans(device):
        assert_close(results := step(compiled, *scan), step(eager, *scan))
        widths.append(results["output"].shape[1])
    assert widths == [8, 4, 8]
    assert "convolution + batch norm + residual + relu" in tapconv.explain(compiled)


class Rows(torch.nn.Module):
    def __init__(self, context):
        super().__init__()
        self.context = context

    def forward(self, x, rows):
        with self.context():
            x = x[rows]
        return x


@pytest.mark.parametrize("context", [forgiving, Swallowing, lambda: contextlib.suppress(IndexError)])
def test_a_context_manager_catches_them(context):
    compiled, x = tapconv.compile(Rows(context)), torch.randn(5, 4)
    assert torch.equal(compiled(x, torch.tensor([1, 2])), x[1:3])
    assert compiled(x, torch.tensor([1, 9])) is x


def test_a_context_manager_replaces_them():
    compiled, x = tapconv.compile(Rows(Translating)), torch.randn(5, 4)
    assert torch.equal(compiled(x, torch.tensor([1, 2])), x[1:3])
    with pytest.raises(RuntimeError, match="no such row"):
        compiled(x, torch.tensor([1, 9]))


def test_a_try_catches_those_of_pytorch_too():
    class Network(torch.nn.Module):
        def forward(self, x, rows):
            try:
                return x[rows]
            except IndexError:
                return x

    compiled, x = tapconv.compile(Network()), torch.randn(5, 4)
    assert torch.equal(compiled(x, torch.tensor([1, 2])), x[1:3])
    assert compiled(x, torch.tensor([1, 9])) is x


def test_code_that_catches_nothing_stays_in_one_graph():
    class Network(Spconv):
        def forward(self, *scan):
            try:
                scale = self.scale
            except AttributeError:
                scale = 2
            try:
                with finishing(self), Section():
                    return super().forward(*scan) * scale
            finally:
                self.is_done = True

    eager, compiled = twins(make_network(Network))
    assert_close(step(compiled, *make_scan()), step(eager, *make_scan()))
    assert "left" not in tapconv.explain(compiled)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_they_leave_no_context_switched_on(context):
    class Network(Spconv):
        def forward(self, features, coords, *grid):
            with context():
                x = spconv.SparseConvTensor(features, coords, *grid)
                return self.block.conv1(x.replace_feature(features.repeat(1, 2))).features

    compiled, (usual, bad, _) = tapconv.compile(make_network(Network)), scans("cpu")
    compiled(*usual)
    with pytest.raises(ValueError, match="row 7") as error:
        compiled(*bad)
    assert error.tb  # It keeps the graph's frame alive.
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled() and not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("extents", [(8, 16), (16, 8, 16)], ids=["first", "later"])
def test_a_grid_that_is_too_small_for_a_late_layer_is_refused_in_its_turn(extents, device):
    layers = nn.SubmanifoldConv3d(4, 4, 3), nn.BatchNorm(4), nn.SparseConv3d(4, 4, 2, 2), nn.BatchNorm(4)
    eager, compiled = twins(nn.Sequential(*layers, nn.SparseConv3d(4, 4, 5, 2)).to(device, torch.float64))
    features = torch.randn(100, 4, dtype=torch.float64, device=device)
    coords = torch.cartesian_prod(*map(torch.arange, (1, 4, 5, 5))).to(device)
    for extent in extents:
        for network in eager, compiled:
            with pytest.raises(ValueError, match="larger than the grid") if extent == 8 else contextlib.nullcontext():
                network(tapconv.SparseTensor(features, coords, (extent,) * 3, 1))
        assert_close(compiled.state_dict(), eager.state_dict())
    assert "2 levels found together" in tapconv.explain(compiled)
