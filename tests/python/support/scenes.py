"""Random sites with a dense picture of them, against which operations other than convolution are checked."""

import math
import random

import pytest
import torch

from problems import PRECISIONS, describe_faults, error_bound, make_sites, poisoned_memory
from tapconv import SparseTensor

SAMPLES = 3  # The last is empty.
FLOATING = ["fp16", "bf16", "fp32", "fp64"]


def over_scenes(test):
    """Every precision in every number of dimensions. One scene for each precision runs under the sanitizer."""
    cases = [
        pytest.param(dimensions, precision, marks=[pytest.mark.sanitizer] * (dimensions == 1 + index))
        for dimensions in (1, 2, 3, 4)
        for index, precision in enumerate(FLOATING)
    ]
    return pytest.mark.parametrize(("dimensions", "precision"), cases)(test)


class Scene:
    """Shuffled sites, some of them repeated. References read them on the CPU, and `tensor` puts them on the device."""

    def __init__(self, dimensions, precision, device, rows=300):
        self.precision, self.device = precision, device
        seed = 4 * dimensions + FLOATING.index(precision)
        self.random = random.Random(seed)
        self.coords, self.grid = make_sites(rows, dimensions, rows * 4 // 5, seed)

    def tensor(self, features, coords=None):
        coords = self.coords if coords is None else coords
        return SparseTensor(features, coords.to(self.device), self.grid, SAMPLES)

    def draw(self, low, high):
        """An integer for each axis."""
        return tuple(self.random.randint(low, high) for _ in self.grid)

    def owners(self, coords=None):
        """`[SAMPLES, *grid]`: the lowest row at each cell, or -1."""
        coords = self.coords if coords is None else coords
        cells = torch.arange(SAMPLES * math.prod(self.grid)).view(SAMPLES, *self.grid)
        lowest = torch.full((cells.numel(),), -1)
        lowest.scatter_reduce_(0, cells[coords.unbind(1)], torch.arange(len(coords)), "amin", include_self=False)
        return lowest.view_as(cells)

    def check(self, operation, reference, coords=None, widths=(5, 48)):
        """Compares the sites, values and gradients of two functions of the features, and repeats the first.

        The reference must have no negative coefficient. Of the default widths, one is ragged and one in whole chunks.
        """
        dtype = PRECISIONS[self.precision]
        for width in widths:
            features = torch.randn(len(self.coords), width).to(dtype)
            exact = features.double().requires_grad_()
            expected = reference(exact)
            assert expected.count_nonzero() > expected.numel() / 50
            grad = torch.randn(expected.shape).to(dtype)
            (expected_grad,) = torch.autograd.grad(expected, exact, grad.double(), retain_graph=True)
            magnitudes = reference(exact.detach().abs()), torch.autograd.grad(expected, exact, grad.double().abs())[0]

            results = self._differentiate(operation, features, grad, coords)
            for name, actual, wanted, magnitude in zip(
                ("output", "gradient"), results, (expected.detach(), expected_grad), magnitudes, strict=True
            ):
                assert (actual.shape, actual.dtype) == (wanted.shape, dtype), name
                assert not describe_faults(name, actual, wanted, error_bound(self.precision, wanted, magnitude, 0))
            assert all(map(torch.equal, results, self._differentiate(operation, features, grad, coords)))
            assert torch.equal(values_of(operation(features.to(self.device))).cpu(), results[0]), "without autograd"

    def _differentiate(self, operation, features, grad, coords):
        leaf = features.to(self.device, copy=True).requires_grad_()
        with poisoned_memory():
            result = operation(leaf)
            (leaf_grad,) = torch.autograd.grad(values_of(result), leaf, grad.to(self.device))
        if coords is not None:
            assert torch.equal(result.coords.cpu(), coords.int())
            assert result.batch_size == SAMPLES
        return values_of(result).detach().cpu(), leaf_grad.cpu()


def values_of(result):
    return result.features if isinstance(result, SparseTensor) else result


def read(features, rows, absent=0.0):
    """`features[rows]`, with `absent` for row -1."""
    return torch.cat([features, features.new_full((1, features.shape[1]), absent)])[rows]


def column(values, coords, grid, device, **options):
    """A tensor with one channel that needs a gradient."""
    features = torch.tensor(values, dtype=torch.float32, device=device).view(-1, 1).requires_grad_()
    return SparseTensor(features, torch.tensor(coords, device=device), grid, **options)
