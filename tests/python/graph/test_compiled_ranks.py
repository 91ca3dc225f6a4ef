"""Compiled models on two gloo ranks, against eager ones there."""

import datetime
import itertools
import os

import pytest
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

import tapconv
from networks import Native, Spconv, make_network, make_scan
from tapconv.compat.spconv import pytorch as spconv

pytestmark = pytest.mark.skipif(torch.__version__ < "2.11", reason="older tracers cannot follow the sparse layers")


def train(network, rank, device):
    optimizer = torch.optim.SGD(network.parameters(), 0.01)
    for step in range(3):
        optimizer.zero_grad()
        output = network(*make_scan(120 + 40 * rank + step, device, seed=2 * step + rank))
        output.sin().mean().backward()
        optimizer.step()
    return output, [parameter.grad for parameter in network.parameters()], network.state_dict()


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.down = spconv.SparseSequential(spconv.SparseConv3d(4, 4, 2, 2), torch.nn.ReLU())

    def forward(self, features, coords, *grid):
        rows = coords.new_ones(len(coords)).sum()
        distributed.all_reduce(rows)
        return self.down(spconv.SparseConvTensor(features, coords, *grid)).features, rows


def check_that_a_rank_without_sites_repeats_no_collective(rank, device):
    features, coords, grid, batch_size = make_scan(120, device)
    grid = (grid[0] | 1, *grid[1:])
    if rank:
        coords[:, 1] = grid[0] - 1  # Beyond the last window.
    output, rows = tapconv.compile(make_network(Counting, device))(features, coords, grid, batch_size)
    assert (len(output) == 0, int(rows)) == (bool(rank), 240)


def run_rank(rank, folder, device):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=300)
    distributed.init_process_group("gloo", f"file://{folder / 'store'}", timeout, world_size=2, rank=rank)
    # PyTorch shares statistics only between GPUs.
    for kind, shares_statistics in itertools.product([Native, Spconv], [False, True][: 1 + (device != "cpu")]):
        networks = [make_network(kind, device) for _ in range(2)]
        if shares_statistics:
            networks = [tapconv.nn.SyncBatchNorm.convert_sync_batchnorm(network) for network in networks]
        compiled = tapconv.compile(networks[1])
        expected, actual = (train(DistributedDataParallel(n), rank, device) for n in (networks[0], compiled))
        torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)
        assert shares_statistics or "convolution + batch norm + residual + relu" in tapconv.explain(compiled)
    check_that_a_rank_without_sites_repeats_no_collective(rank, device)
    distributed.destroy_process_group()


def test_two_ranks_train_as_they_do_eagerly(device, tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path, device), nprocs=2)
