"""Inputs for the adapters, and PyTorch's dense operations in float64 to check them against."""

import torch

from problems import make_sites

BATCH = 2


def make_input(device, channels=3, rows=120, dimensions=3):
    """Small integers, which every dtype multiplies exactly, at distinct sites."""
    coords, grid = make_sites(rows, dimensions)
    return integers(rows, channels).to(device), coords.to(device), list(grid)


def integers(*shape):
    return torch.randint(-3, 4, shape).float()


def with_integers(layer, device):
    for parameter in layer.parameters():
        parameter.data = integers(*parameter.shape)
    return layer.to(device)


def to_dense(features, coords, grid):
    """Channels first, on the CPU."""
    dense = torch.zeros(BATCH, *grid, features.shape[1], dtype=torch.float64)
    return dense.index_put(coords.cpu().long().unbind(1), features.cpu().double()).movedim(-1, 1)


def read(dense, coords):
    return dense.movedim(1, -1)[coords.cpu().long().unbind(1)]


def dense_conv(dense, weight, bias=None, transposed=False, **geometry):
    """`weight` is `[C_out, *kernel, C_in]`."""
    weight = weight.cpu().double().movedim(-1, 0 if transposed else 1)
    convolve = getattr(torch.nn.functional, f"conv{'_transpose' if transposed else ''}{weight.ndim - 2}d")
    return convolve(dense, weight, None if bias is None else bias.cpu().double(), **geometry)


def reached(coords, grid, kernel, **geometry):
    """The cells that a layer's inputs reach, in lexicographic order."""
    occupied = to_dense(torch.ones(len(coords), 1), coords, grid)
    return dense_conv(occupied, torch.ones(1, *kernel, 1), **geometry)[:, 0].nonzero()


def assert_equal(actual, expected):
    assert expected.count_nonzero() > 0
    torch.testing.assert_close(actual.cpu().double(), expected.cpu().double(), rtol=0, atol=0)


def assert_equal_with_gradients(actual, expected, leaves):
    assert_equal(actual, expected)
    grad = integers(*actual.shape)
    results = (torch.autograd.grad(output, leaves, grad.to(output)) for output in (actual, expected))
    for left, right in zip(*results, strict=True):
        assert_equal(left, right)
