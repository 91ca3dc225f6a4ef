"""The network that `tapconv run` times."""

import itertools
from collections.abc import Sequence

import torch

from tapconv import SparseTensor, functional, nn


class UNet(torch.nn.Module):
    """Halves the grid for each width after the first. Every convolution is followed by a layer norm and ReLU."""

    def __init__(self, in_channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        levels = list(itertools.pairwise(widths))
        self.stem = nn.SubmanifoldConv3d(in_channels, widths[0], 3)
        self.down = torch.nn.ModuleList(nn.SparseConv3d(fine, coarse, 3, 2, 1) for fine, coarse in levels)
        self.encode = torch.nn.ModuleList(nn.SubmanifoldConv3d(coarse, coarse, 3) for _, coarse in levels)
        self.up = torch.nn.ModuleList(nn.SparseConvTranspose3d(coarse, fine, 3, 2, 1) for fine, coarse in levels[::-1])
        self.decode = torch.nn.ModuleList(nn.SubmanifoldConv3d(2 * fine, fine, 3) for fine, _ in levels[::-1])

    def forward(self, x: SparseTensor) -> SparseTensor:
        x = _activate(self.stem(x))
        skips = []
        for down, encode in zip(self.down, self.encode, strict=True):
            skips.append(x)
            x = _activate(encode(_activate(down(x))))
        for up, decode, skip in zip(self.up, self.decode, reversed(skips), strict=True):
            x = _activate(decode(functional.cat([_activate(up(x, skip)), skip])))
        return x


def _activate(x: SparseTensor) -> SparseTensor:
    features = torch.nn.functional.layer_norm(x.features, x.features.shape[1:])
    return x.with_features(features.relu())
