"""Checkpointed functions under `tapconv.compile`."""

from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tapconv
from networks import Native, Spconv, make_network, make_scan
from tapconv import _core
from tapconv.compat.spconv import pytorch as spconv
from twins import assert_close, needs_compile, step, twins

pytestmark = needs_compile


def recomputed(function, *arguments, **options):
    return checkpoint(function, *arguments, use_reentrant=False, **options)


@pytest.mark.parametrize("kind", [Native, Spconv])
def test_a_block_is_fused_and_recomputed(kind, device):
    eager, compiled = twins(make_network(kind, device))
    eager.checkpoints = compiled.checkpoints = True
    scan = make_scan(150, device)
    assert_close(step(compiled, *scan), step(eager, *scan))
    assert max(int(count) for name, count in compiled.named_buffers() if name.endswith("tracked")) == 2
    with torch.no_grad():
        assert_close(compiled.eval()(*scan), eager.eval()(*scan))
    text = tapconv.explain(compiled)
    assert text.count("convolution + batch norm + residual + relu") == text.count("2 levels found together") == 2
    assert "left" not in text


class Ways(Spconv):
    calls = 0

    def forward(self, *scan):
        return self.way(spconv.SparseConvTensor(*scan)).features

    def first_on_its_sites(self, x):
        return recomputed(self.block, x.replace_feature(x.features.repeat(1, 2)))

    def creating_sites(self, x):
        return self.rest(recomputed(lambda x: self.block(self.down(x)), x))

    def nested(self, x):
        return recomputed(lambda x: self.rest(recomputed(self.block, x=self.down(x))), x)

    def with_dropout(self, x):
        def function(y):
            return self.block(y.replace_feature(torch.nn.functional.dropout(y.features)))

        return recomputed(function, self.down(x))

    def reentrant_on_features(self, x):
        y = self.down(x)
        features = checkpoint(lambda f: self.block(y.replace_feature(f)).features, y.features, use_reentrant=True)
        return self.rest(y.replace_feature(features))

    def reentrant_on_tensors(self, x):
        return self.rest(checkpoint(self.block, self.down(x), use_reentrant=True))

    def counting(self, x):
        def function(y):
            self.calls += 1
            return self.block(y)

        return recomputed(function, self.down(x))


def compared(way, device):
    networks = twins(make_network(type(way, (Ways,), {"way": getattr(Ways, way)}), device))
    for rows in 150, 170:
        results = []
        for network in networks:
            torch.manual_seed(rows)
            results.append(step(network, *make_scan(rows, device)))
        assert_close(*results)
    return networks


@pytest.mark.parametrize(
    "way", ["first_on_its_sites", "creating_sites", "nested", "with_dropout", "reentrant_on_features"]
)
def test_ways_of_checkpointing_are_fused(way, device):
    text = tapconv.explain(compared(way, device)[1])
    assert "block.conv2: convolution + batch norm + residual + relu" in text
    assert "left" not in text


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_reentrant_checkpointing_passes_no_gradient_through_a_sparse_tensor(device):
    _, compiled = compared("reentrant_on_tensors", device)
    assert compiled.block.conv1.weight.grad is None


def test_the_recomputation_repeats_changes_to_objects(device):
    eager, compiled = compared("counting", device)
    assert compiled.calls == eager.calls == 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_function_may_write_to_buffers(reentrant, device):
    class Network(Spconv):
        def __init__(self):
            super().__init__()
            self.dense = torch.nn.Sequential(torch.nn.BatchNorm3d(8), torch.nn.Tanh())

        def forward(self, *scan):
            y = self.down(spconv.SparseConvTensor(*scan)).dense()
            return checkpoint(self.dense, checkpoint(self.dense, y, use_reentrant=reentrant), use_reentrant=reentrant)

    eager, compiled = twins(make_network(Network, device))
    assert_close(step(compiled, *make_scan(150, device)), step(eager, *make_scan(150, device)))
    assert "left" not in tapconv.explain(compiled)


def test_the_recomputation_builds_no_map():
    _, compiled = compared("first_on_its_sites", "cpu")
    with mock.patch.object(_core, "submanifold_map", wraps=_core.submanifold_map) as build:
        step(compiled, *make_scan())
    build.assert_called_once()


def test_only_the_inputs_of_a_checkpointed_block_are_saved():
    def saved_rows(checkpoints):
        compiled, rows = tapconv.compile(make_network(Spconv)), []
        compiled.checkpoints = checkpoints
        step(compiled, *make_scan())
        with torch.autograd.graph.saved_tensors_hooks(lambda x: rows.append(x.shape) or x, lambda x: x):
            compiled(*make_scan())
        return sum(shape[0] for shape in rows if len(shape) == 2 and shape[1] == 8)

    assert saved_rows(True) < saved_rows(False)
