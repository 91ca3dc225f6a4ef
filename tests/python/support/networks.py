"""Small networks as their users write them, with a `forward` of their own: native, and on each sparse adapter."""

import torch
from torch.utils.checkpoint import checkpoint

import tapconv
from problems import make_sites
from tapconv import nn
from tapconv.compat.flex_gemm.ops.spconv import sparse_submanifold_conv3d
from tapconv.compat.spconv import pytorch as spconv

WIDTH = 8


class NativeBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.SubmanifoldConv3d(WIDTH, WIDTH, 3), nn.BatchNorm(WIDTH), torch.nn.SiLU())
        self.conv, self.norm = nn.SubmanifoldConv3d(WIDTH, WIDTH, 3, bias=False), nn.BatchNorm(WIDTH)

    def forward(self, x):
        y = self.norm(self.conv(self.first(x))) + x
        return y.with_features(y.features.relu())


class Native(torch.nn.Module):
    checkpoints = False

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.SparseConv3d(4, WIDTH, 2, 2), nn.BatchNorm(WIDTH), torch.nn.ReLU())
        self.block = NativeBlock()
        self.deeper = nn.SparseConv3d(WIDTH, WIDTH, 3, 2, 1)
        self.back = nn.SparseConvTranspose3d(WIDTH, WIDTH, 3, 2, 1)
        self.up = nn.SparseConvTranspose3d(WIDTH, WIDTH, 2, 2)
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), torch.nn.GELU(), torch.nn.Linear(WIDTH, 3))

    def forward(self, features, coords, grid, batch_size):
        x = tapconv.SparseTensor(features, coords, grid, batch_size)
        y = self.down(x)
        y = checkpoint(self.block, y, use_reentrant=False) if self.checkpoints else self.block(y)
        return self.head(self.up(self.back(self.deeper(y), sites=y) + y, sites=x)).features


class SpconvBlock(spconv.SparseModule):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = (spconv.SubMConv3d(WIDTH, WIDTH, 3, indice_key="block") for _ in "12")
        self.bn1, self.bn2 = (torch.nn.BatchNorm1d(WIDTH, eps=1e-3, momentum=0.2) for _ in "12")
        self.relu = torch.nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.conv1(x)
        y = self.conv2(y.replace_feature(self.relu(self.bn1(y.features))))
        features = self.bn2(y.features)
        features += x.features
        return y.replace_feature(self.relu(features))


def _stage(conv):
    return spconv.SparseSequential(conv, torch.nn.BatchNorm1d(WIDTH), torch.nn.ReLU())


class Spconv(torch.nn.Module):
    checkpoints = False

    def __init__(self):
        super().__init__()
        self.down = _stage(spconv.SparseConv3d(4, WIDTH, 3, 2, 1, bias=False, indice_key="down"))
        self.block = SpconvBlock()
        self.rest = spconv.SparseSequential(
            _stage(spconv.SparseConv3d(WIDTH, WIDTH, 3, 2, 1, indice_key="deeper")),
            spconv.SparseInverseConv3d(WIDTH, WIDTH, 3, "deeper"),
            _stage(spconv.SubMConv3d(WIDTH, WIDTH, 1)),
            spconv.SparseInverseConv3d(WIDTH, 3, 3, "down"),
        )

    def forward(self, features, coords, grid, batch_size):
        y = self.down(spconv.SparseConvTensor(features, coords, grid, batch_size))
        y = checkpoint(self.block, y, use_reentrant=False) if self.checkpoints else self.block(y)
        return self.rest(y).features


class FlexGemm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(WIDTH, 3, 3, 3, 4) / 8)
        self.norm = torch.nn.LayerNorm(WIDTH)
        self.mlp = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.SiLU(), torch.nn.Linear(WIDTH, 4))

    def forward(self, features, coords, grid, batch_size):
        cache = None
        for _ in range(2):
            y, cache = sparse_submanifold_conv3d(features, coords, (batch_size, 4, *grid), self.weight, None, cache)
            features = self.mlp(self.norm(y)) + features
        return features


def make_network(kind, device="cpu", dtype=torch.float64):
    """With norms that are not the identity."""
    torch.manual_seed(0)
    network = kind()
    for layer in network.modules():
        if isinstance(layer, (torch.nn.BatchNorm1d, torch.nn.LayerNorm)):
            for values in layer.state_dict().values():
                values.uniform_(0.5, 1.5) if values.ndim else values.zero_()
    return network.to(device, dtype)


def make_scan(rows=150, device="cpu", dtype=torch.float64, seed=0):
    """A network's arguments."""
    coords, grid = make_sites(rows, seed=seed)
    features = torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))
    return features.to(device, dtype), coords.to(device), grid, 2
