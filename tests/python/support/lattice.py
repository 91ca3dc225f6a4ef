"""Sites with signed coordinates, and sums over them that go cell by cell through a dictionary, in float64."""

import itertools

import torch


def signed_sites(rows=80, dimensions=3, low=-5, high=4, samples=2):
    """Distinct int32 `[N, 1 + D]`, shuffled."""
    coords = torch.cat([torch.randint(samples, (rows, 1)), torch.randint(low, high + 1, (rows, dimensions))], dim=1)
    coords = coords.unique(dim=0)
    return coords[torch.randperm(len(coords))].int()


def box(*axes):
    """The offsets of a kernel that has these along each axis, with the last axis fastest."""
    return list(itertools.product(*axes))


def scaled(coords, stride):
    return torch.cat([coords[:, :1], coords[:, 1:] * torch.tensor(stride)], dim=1).int()


def floored(coords, stride):
    return torch.cat([coords[:, :1], coords[:, 1:] // torch.tensor(stride)], dim=1).unique(dim=0).int()


def neighbours(inputs, outputs, offsets):
    """`[outputs, taps]`: the lowest row of `inputs` at each output plus each offset, or -1."""
    rows = {tuple(site): row for row, site in reversed(list(enumerate(inputs.tolist())))}
    table = [
        [rows.get((sample, *(a + b for a, b in zip(position, offset, strict=True))), -1) for offset in offsets]
        for sample, *position in outputs.tolist()
    ]
    return torch.tensor(table, dtype=torch.long).view(len(outputs), len(offsets))


def negated(offsets):
    return [[-cells for cells in offset] for offset in offsets]


def rows_at(features, table, absent=0.0):
    features = features.cpu().double()
    return torch.cat([features, features.new_full((1, features.shape[1]), absent)])[table]


def convolved(features, table, matrices, bias=None):
    """`matrices` is `[taps, C_in, C_out]`."""
    sums = torch.einsum("nti,tio->no", rows_at(features, table), matrices.cpu().double())
    return sums if bias is None else sums + bias.cpu().double()


def pooled(features, table, reduction):
    present = (table >= 0).sum(1, keepdim=True)
    if reduction == "max":
        return rows_at(features, table, -torch.inf).amax(1).where(present > 0, 0)
    return rows_at(features, table).sum(1) / (present.clamp(min=1) if reduction == "mean" else 1)


def tent_weights(points, centres):
    """`[points, sites]`: the weights of linear interpolation between features that lie at `centres`."""
    distances = (points.cpu().double()[:, None] - centres.cpu().double()).abs()
    return (1 - distances[:, :, 1:]).clamp(min=0).prod(2) * (distances[:, :, 0] == 0)


def leaf(*shape, device):
    return torch.randn(shape, dtype=torch.float64, device=device).requires_grad_()


def assert_close_with_gradients(actual, expected, leaves):
    assert actual.dtype is torch.float64 and expected.count_nonzero() > expected.numel() / 10
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=1e-10, atol=1e-10)
    grad = torch.randn(actual.shape, dtype=torch.float64)
    results = (torch.autograd.grad(y, leaves, grad.to(y.device), retain_graph=True) for y in (actual, expected))
    for left, right in zip(*results, strict=True):
        assert right.count_nonzero() > 0
        torch.testing.assert_close(left, right, rtol=1e-10, atol=1e-10)
