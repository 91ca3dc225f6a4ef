"""What `tapconv.explain` says of a compiled model."""

import pytest
import torch
from torch.nn import functional as F

import tapconv
from networks import Spconv, make_network, make_scan
from tapconv import SparseTensor, nn
from tapconv.compat.spconv import pytorch as spconv
from twins import assert_close, needs_compile, tracings, twins

pytestmark = needs_compile


def test_it_says_what_it_fused_and_what_it_left():
    class Network(Spconv):
        def forward(self, *scan):
            y = self.block(self.down(spconv.SparseConvTensor(*scan)))
            hidden = self.block.conv1(y).features
            y = self.block.bn1(hidden) * hidden
            return y + 1 if y.sum() > 0 else y

    compiled = tapconv.compile(make_network(Network))
    assert tapconv.explain(compiled) == "Nothing has been compiled: call the model first."
    compiled(*make_scan())
    lines = [line.strip() for line in tapconv.explain(compiled).splitlines()]
    assert "down.0: convolution + batch norm + relu" in lines
    assert "block.conv2: convolution + batch norm + residual + relu" in lines
    assert "block.conv1: convolution alone, because its result has several readers, or leaves the graph" in lines
    branch = Network.forward.__code__.co_firstlineno + 4
    assert f"left: A branch depends on a tensor (test_explain.py:{branch})" in lines


class SiluBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(8)

    def forward(self, x):
        return F.silu(self.norm(x) + x)


def test_explain_names_an_activation_that_training_leaves(device):
    compiled = tapconv.compile(SiluBlock().to(device))
    compiled(torch.randn(10, 8, device=device))
    text = tapconv.explain(compiled)
    assert "batch norm + residual and no more, because silu cannot be fused after a residual" in text


def test_explain_says_why_a_convolution_leaves_its_activation(device):
    compiled = tapconv.compile(nn.Sequential(nn.SubmanifoldConv3d(4, 8, 3), torch.nn.ReLU()).to(device))
    features, *sites = make_scan(device=device)
    compiled(SparseTensor(torch.randn(len(features), 4, device=device), *sites))
    assert "0: convolution alone, because relu cannot be fused with gradients" in tapconv.explain(compiled)


def test_explain_says_why_a_sum_is_no_residual(device):
    class Scaled(SiluBlock):
        def forward(self, x):
            return torch.add(self.norm(x), x, alpha=2)

    compiled = tapconv.compile(Scaled().to(device))
    compiled(torch.randn(10, 8, device=device))
    assert "batch norm alone, because the sum after it may scale" in tapconv.explain(compiled)


def test_explain_says_why_a_result_with_another_reader_takes_no_residual(device):
    class Shared(SiluBlock):
        def forward(self, x):
            y = self.norm(x)
            return y + x, y.mean()

    compiled = tapconv.compile(Shared().to(device))
    compiled(torch.randn(10, 8, device=device))
    assert "batch norm alone, because its result has several readers" in tapconv.explain(compiled)


def test_explain_counts_a_pointwise_layer_that_has_joined_a_run(device):
    def block(kernel_size):
        return spconv.SubMConv3d(8, 8, kernel_size), torch.nn.BatchNorm1d(8), torch.nn.ReLU()

    features, *sites = make_scan(device=device)
    x = spconv.SparseConvTensor(torch.randn(len(features), 8, device=device), *sites)
    joined, alone = (tapconv.compile(spconv.SparseSequential(*block(k), *block(1)).to(device)) for k in (3, 1))
    joined(x), alone(x)
    assert "4: convolution + batch norm + relu" in tapconv.explain(joined)
    assert "4: batch norm + relu" in tapconv.explain(alone)


def test_explain_tells_the_graphs_of_one_function_apart(device):
    compiled = tapconv.compile(SiluBlock().to(device))
    for dtype in torch.float32, torch.float64:
        compiled.to(dtype)(torch.randn(10, 8, dtype=dtype, device=device))
    first, second = (line for line in tapconv.explain(compiled).splitlines() if line.startswith("forward"))
    assert first.endswith(": compiled")
    assert ": compiled; an earlier graph's guard failed:" in second and "dtype" in second


@pytest.mark.parametrize(
    "pool", [spconv.SparseMaxPool3d(2), spconv.pool.SparseAvgPool(3, subm=True)], ids=["max", "submanifold"]
)
def test_a_pool_that_runs_eagerly_is_named_and_traces_nothing_again(pool, device):
    block = spconv.SparseSequential(spconv.SubMConv3d(4, 4, 3), torch.nn.BatchNorm1d(4))
    eager, compiled = twins(spconv.SparseSequential(block, pool).to(device, torch.float64))
    for rows in 150, 151, 152:
        x = spconv.SparseConvTensor(*make_scan(rows, device))
        assert_close(compiled(x).features, eager(x).features)
    assert "a part of tapconv that always runs eagerly" in tapconv.explain(compiled)
    assert tracings(compiled) == 1
