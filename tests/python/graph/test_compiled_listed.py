"""`tapconv.compile` on the adapters for MinkowskiEngine and torchsparse, against the eager model in float64."""

import pytest
import torch

import lattice
import tapconv
from tapconv.compat import MinkowskiEngine as ME
from tapconv.compat import torchsparse1, torchsparse2
from tapconv.compat.MinkowskiEngine.modules.resnet_block import BasicBlock
from twins import assert_close, needs_compile, step, twins

pytestmark = needs_compile


class Minkowski(torch.nn.Module):
    def __init__(self):
        super().__init__()
        conv = ME.MinkowskiConvolution(3, 4, 3, dimension=3)
        self.stem = torch.nn.Sequential(conv, ME.MinkowskiBatchNorm(4), ME.MinkowskiReLU())
        self.down = ME.MinkowskiConvolution(4, 4, 2, 2, dimension=3)
        self.block = BasicBlock(4, 4, dimension=3)
        self.up = ME.MinkowskiConvolutionTranspose(4, 4, 2, 2, dimension=3)

    def forward(self, features, coords):
        x = self.stem(ME.SparseTensor(features, coords))
        return ME.cat(x, self.up(self.block(self.down(x)))).F


class Torchsparse(torch.nn.Module):
    def __init__(self, library):
        super().__init__()
        nn, self.kind = library.nn, library.SparseTensor
        self.stem = torch.nn.Sequential(nn.Conv3d(3, 4, 3), nn.BatchNorm(4), nn.ReLU())
        self.rest = torch.nn.Sequential(nn.Conv3d(4, 4, 2, 2), nn.Conv3d(4, 4, 2, 2, transposed=True))

    def forward(self, features, coords):
        x = self.stem(self.kind(features, coords))
        return (x + self.rest(x)).F


@pytest.mark.parametrize("library", [ME, torchsparse1, torchsparse2], ids=["minkowski", "torchsparse1", "torchsparse2"])
def test_training_and_inference_give_the_eager_results(library, device):
    eager, compiled = twins((Minkowski() if library is ME else Torchsparse(library)).to(device, torch.float64))
    for turn in range(3):
        coords = lattice.signed_sites(150 + 20 * turn, low=0, high=7 + turn).to(device)
        scan = lattice.leaf(len(coords), 3, device=device), coords.roll(-1, 1) if library is torchsparse1 else coords
        assert_close(step(compiled.train(), *scan), step(eager.train(), *scan))
        with torch.inference_mode():
            assert_close(compiled.eval()(scan[0], scan[1].clone()), eager.eval()(*scan))
    if library is ME:
        for report in tapconv.explain(compiled).split("# Inference"):
            assert "convolution + batch norm + relu" in report
            assert "convolution + batch norm + residual + relu" in report
