"""`tapconv.compile` where a layer creates no sites."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tapconv
from networks import make_network, make_scan
from tapconv import SparseTensor, nn
from tapconv.compat.spconv import pytorch as spconv
from twins import assert_close, needs_compile, step, tracings, twins

pytestmark = needs_compile


def scans(device):
    """A usual scan, one whose sites all lie beyond the last window of a stride of 2, and the usual one again."""
    features, coords, grid, batch_size = make_scan(150, device)
    grid = (grid[0] | 1, *grid[1:])
    edge = coords.clone()
    edge[:, 1] = grid[0] - 1
    return [(features, sites, grid, batch_size) for sites in (coords, edge, coords)]


class Ways(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.norm = torch.nn.BatchNorm1d(4), torch.nn.BatchNorm1d(4)
        self.stem = spconv.SparseSequential(spconv.SubMConv3d(4, 4, 3), torch.nn.BatchNorm1d(4), torch.nn.Dropout())
        self.down = spconv.SparseSequential(
            spconv.SparseConv3d(4, 4, 2, 2), torch.nn.BatchNorm1d(4), torch.nn.ReLU(), torch.nn.Linear(4, 3)
        )

    def forward(self, features, coords, *grid):
        return self.way(features, coords, grid)

    def plain(self, features, coords, grid):
        return self.down(self.stem(spconv.SparseConvTensor(features, coords, *grid))).features

    def after_other_work(self, features, coords, grid):
        with torch.autocast(features.device.type, enabled=False):
            return self.plain(self.before(features), coords.long().int(), grid)

    def checkpointed(self, features, coords, grid):
        return checkpoint(self.plain, self.before(features), coords, grid, use_reentrant=False)

    def norm_outside_a_container(self, features, coords, grid):
        return self.norm(self.down[0](self.stem(spconv.SparseConvTensor(features, coords, *grid))).features).relu()

    def after_a_graph_break(self, features, coords, grid):
        features = self.before(features)
        torch._dynamo.graph_break()
        return self.down(self.stem(spconv.SparseConvTensor(features, coords, *grid))).features

    def within_an_eager_loop(self, features, coords, grid):
        x = spconv.SparseConvTensor(features, coords, *grid)
        for layer in self.stem, self.down:
            x = layer(x)
            torch._dynamo.graph_break()
        return x.features

    def sites_that_depend_on_features(self, features, coords, grid):
        features = self.before(features)
        return self.plain(features, coords * (features[:, :1] < 100), grid)

    def sites_that_are_written_to(self, features, coords, grid):
        coords = coords.clone()
        coords[:, 0] = 0
        return self.plain(self.before(features), coords, grid)


@pytest.mark.parametrize("way", [name for name in vars(Ways) if not name.startswith(("_", "forward"))])
def test_spconv_gives_the_eager_results(way, device):
    eager, compiled = twins(make_network(type(way, (Ways,), {"way": getattr(Ways, way)}), device))
    rows, counts = [], []
    for scan in scans(device):
        results = []
        for network in eager, compiled:
            torch.manual_seed(0)
            results.append(step(network, *scan))
        assert_close(*results)
        rows.append(len(results[0]["output"]))
        counts.append(tracings(compiled))
    assert rows[0] > rows[1] == 0
    assert counts[0] == counts[2]
    text = tapconv.explain(compiled)
    assert "convolution + batch norm + relu" in text
    assert "left" not in text or not way.startswith(("plain", "after_other", "checkpointed", "norm"))


def test_a_first_call_without_sites_skips_the_plain_layers_and_leaves_the_model_compiled(device):
    seen = []

    class Network(Ways):
        def forward(self, features, coords, *grid):
            with torch.no_grad():
                seen.append(y := super().plain(features, coords, grid))
            return (lambda: y + features.sum())()

    eager, compiled = twins(make_network(Network, device).eval())
    _, edge, usual = scans(device)
    assert compiled(*edge).shape == (0, 4)
    assert seen.pop().shape == (0, 4) and not seen  # A list of another length would be traced anew.
    assert torch.is_grad_enabled()
    assert_close(compiled(*usual), eager(*usual))
    assert tracings(compiled) == 1


@pytest.mark.parametrize(("norm", "count"), [(nn.BatchNorm, 4), (torch.nn.BatchNorm1d, 6)])
def test_each_norm_counts_a_pruned_batch_as_it_does_eagerly(norm, count, device):
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.Sequential(nn.SubmanifoldConv3d(4, 4, 3), norm(4), torch.nn.ReLU())

        def forward(self, features, *sites):
            x = tapconv.functional.prune(SparseTensor(features, *sites), features[:, 0] > 0)
            return self.block(self.block(x)).features

    eager, compiled = twins(make_network(Network, device))
    features, *sites = make_scan(150, device)
    for values in features, -features.abs(), features:
        assert_close(step(compiled, values, *sites), step(eager, values, *sites))
    assert compiled.block[1].num_batches_tracked == count
    assert tapconv.explain(compiled).count("convolution + batch norm + relu") == 2
    assert tracings(compiled) == 1
