"""Past each documented limit the refusal comes within a second and 4 GB, and at the limit the result is right."""

import io
import time

import numpy as np
import pytest
import torch

import tapconv
from memory_cap import memory_cap
from tapconv import SparseTensor
from tapconv import functional as F

ROWS, CHANNELS, TAPS, EXTENT, PADDING = 2**31 - 1024, 2**20, 2**15, 2**30, 2**29


class Operands:
    """Arrays of any shape that take no memory until they are copied."""

    def __init__(self, device):
        self.device = device

    def __call__(self, *shape, dtype=torch.float32):
        return torch.ones((), dtype=dtype, device=self.device).expand(shape)

    def line(self, channels=1, grid=(200_000,), rows=200_000, **options):
        """So many rows that a map or an output for a vast layer would not fit."""
        coords = torch.zeros(rows, 1 + len(grid), dtype=torch.int32, device=self.device)
        coords[:, 1] = torch.arange(rows, device=self.device) % grid[0]
        return SparseTensor(self(rows, channels), coords, grid, **options)

    def repeated(self, rows, **options):
        return SparseTensor(self(rows, 1), self(rows, 2, dtype=torch.int32), (2,), **options)


BEYOND = {
    "dimensions": lambda t: t.line(grid=(2,) * 5),
    "rows": lambda t: t.repeated(ROWS + 1),
    "unchecked rows": lambda t: t.repeated(ROWS + 1, check=False),
    "created rows": lambda t: F.upsample(t.line(grid=(200_000, 1, 1)), 32),
    "pooled samples": lambda t: F.global_max_pool(t.line(4, batch_size=ROWS + 1)),
    "sampled points": lambda t: F.sample(t.line(), t(ROWS + 1, 2)),
    "voxelised points": lambda t: tapconv.voxelize(t(ROWS + 1, 3), 1.0),
    "decoded sites": lambda t: F.decode_sites(t(ROWS + 1, dtype=torch.int64), (4,)),
    "cells searched for sites": lambda t: SparseTensor.from_dense(t(2, 1, 2**15, 2**15)),
    "input channels": lambda t: F.submanifold_conv(t.line(CHANNELS + 1), t(1, 1, CHANNELS + 1)),
    "output channels": lambda t: F.submanifold_conv(t.line(), t(CHANNELS + 1, 1, 1)),
    "pooled channels": lambda t: F.max_pool(t.line(CHANNELS + 1), 2),
    "channels from dense": lambda t: SparseTensor.from_dense(t(1, CHANNELS + 1, 2**12)),
    "taps": lambda t: F.submanifold_conv(t.line(), t(1, TAPS + 1, 1)),
    "strided taps": lambda t: F.sparse_conv(t.line(), t(1, TAPS + 1, 1)),
    "transposed taps": lambda t: F.sparse_conv_transpose(t.line(grid=(9,) * 4), t(1, *[2**15] * 4, 1)),
    "pooled taps": lambda t: F.avg_pool(t.line(grid=(2**20,) * 3), 2**20),
    "upsampled taps": lambda t: F.upsample(t.line(grid=(9, 9, 9)), 33),
    "taps times channels": lambda t: F.submanifold_conv(t.line(2**16), t(1, TAPS - 1, 2**16)),
    "taps times output channels": lambda t: F.sparse_conv(t.line(), t(2**16, TAPS, 1)),
    "extent": lambda t: t.line(grid=(EXTENT + 1,)),
    "unchecked extent": lambda t: t.line(grid=(EXTENT + 1,), check=False).dense(),
    "extent beyond 64 bits": lambda t: t.line(grid=(2, 2**64)),
    "created extent": lambda t: F.sparse_conv_transpose(t.line(grid=(EXTENT,)), t(1, 2, 1)),
    "voxelised extent": lambda t: tapconv.voxelize(t(9, 3).cumsum(0), 1e-9),
    "stride": lambda t: F.sparse_conv(t.line(), t(1, 1, 1), stride=EXTENT + 1),
    "span": lambda t: F.submanifold_conv(t.line(), t(1, 3, 1), dilation=EXTENT // 2),
    "padding": lambda t: F.sparse_conv(t.line(), t(1, 1, 1), padding=PADDING + 1),
    "cells": lambda t: t.line(grid=(EXTENT, EXTENT, 5)),
    "unchecked cells": lambda t: t.line(grid=(EXTENT,) * 4, check=False).dense(),
    "cells of all samples": lambda t: t.line(grid=(EXTENT, EXTENT), batch_size=5),
    "voxelised cells": lambda t: tapconv.voxelize(t(9, 3).cumsum(0), 1e-6),
    "dense dimensions": lambda t: F.conv_plan(t(1, 1, *[256] * 4), t(*[1] * 6)),
    "dense input channels": lambda t: F.conv1d(t(1, CHANNELS + 1, 2**12), t(1, CHANNELS + 1, 1)),
    "dense output channels": lambda t: F.conv1d(t(1, 1, 2**12), t(CHANNELS + 1, 1, 1)),
    "dense taps": lambda t: F.conv1d(t(1, 8, 2**28), t(8, 8, TAPS + 1)),
    "dense taps times channels": lambda t: F.conv1d(t(1, 2**16, TAPS), t(1, 2**16, TAPS)),
    "dense stride": lambda t: F.conv1d(t(1, 8, 2**28), t(8, 8, 1), stride=EXTENT + 1),
    "dense padding": lambda t: F.conv1d(t(1, 8, 1), t(8, 8, 1), padding=PADDING + 1),
    "dense cells": lambda t: F.conv2d(t(2, 1, 2**15, 2**15), t(1, 1, 1, 1)),
    "dense cells under autocast": lambda t: torch.autocast(t.device)(F.conv1d)(t(2, 4, 2**30), t(1, 4, 1)),
    "dense span": lambda t: F.conv2d(t(1, 8, 2**14, 2**14), t(8, 8, 2, 2), dilation=2**13),
    "tiled rows": lambda t: F.tiled_matmul([[t(2**30, 1)]] * 2, [[t(1, 4)]]),
    "tiled columns": lambda t: F.tiled_matmul([[t(4, 1)]], [[t(1, ROWS + 1)]]),
    "tiled depth": lambda t: F.tiled_matmul([[t(2**16, 2**30)] * 2], [[t(2**30, 2**16)]] * 2),
}


def assert_refused_at_once(call, device, message):
    tapconv.conv_backend(device)  # A device's first use loads its kernels.
    with memory_cap(device, 4 * 10**9):
        start = time.process_time()  # Unlike the wall clock, it ignores what else the machine is doing.
        with pytest.raises(ValueError, match=message):
            call()
        assert time.process_time() - start < 1


@pytest.mark.parametrize("quantity", BEYOND)
def test_beyond_a_limit(quantity, device):
    operands = Operands(device)
    tapconv.voxelize(operands(9, 3).cumsum(0), 1.0), operands.line()  # Loads PyTorch's kernels.
    assert_refused_at_once(lambda: BEYOND[quantity](operands), device, "limit|between|1 to [34]")


def test_a_header_that_claims_billions_of_points(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (4 * 10**9, 3)})
    headers = {
        "scan.npy": header.getvalue(),
        "scan.ply": b"ply\nformat binary_little_endian 1.0\nelement vertex 4000000000\n"
        b"property float x\nproperty float y\nproperty float z\nend_header\n",
        "scan.pcd": b"FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\n"
        b"WIDTH 4000000000\nHEIGHT 1\nPOINTS 4000000000\nDATA binary\n",
    }
    for name, data in headers.items():
        (path := tmp_path / name).write_bytes(data + bytes(48))
        assert_refused_at_once(lambda path=path: tapconv.read_points(path), "cpu", "promises 4,000,000,000 points")


def test_the_most_taps(device):
    t = Operands(device)
    x = t.line(grid=(32, 32, 32), rows=20)
    assert F.sparse_conv(x, t(1, 32, 32, 32, 1)).features.tolist() == [[20]]
    assert F.avg_pool(x, 32).features.tolist() == [[1]]
    assert F.conv3d(t(1, 1, 32, 32, 32), t(1, 1, 32, 32, 32)).item() == TAPS


def test_the_most_channels(device):
    t = Operands(device)
    wide = F.submanifold_conv(t.line(rows=2), t(CHANNELS, 1, 1))
    assert F.submanifold_conv(wide, t(1, 1, CHANNELS)).features.tolist() == [[CHANNELS]] * 2
    assert F.conv1d(F.conv1d(t(1, 1, 2), t(CHANNELS, 1, 1)), t(1, CHANNELS, 1)).tolist() == [[[CHANNELS] * 2]]


def test_the_longest_steps(device):
    t = Operands(device)
    x = SparseTensor(t(2, 1), torch.tensor([[0, 0], [0, EXTENT - 1]], device=device), (EXTENT,))
    weight = torch.tensor([2.0, 3.0], device=device).view(1, 2, 1)
    assert F.sparse_conv(x, weight, dilation=EXTENT - 1).features.tolist() == [[5]]
    assert F.sparse_conv(x, weight, stride=EXTENT).features.tolist() == [[2]]
    padded = F.sparse_conv(x, weight, stride=PADDING, padding=PADDING)
    assert (padded.coords.tolist(), padded.features.tolist()) == ([[0, 1]], [[2]])
