"""The reference that all else is compared with, against two definitions that are simpler still."""

import itertools

import pytest
import torch

from problems import (
    Case,
    DenseProblem,
    Problem,
    Results,
    assert_same_bits,
    cases,
    describe_faults,
    differentiate,
    make_sites,
    problem,
    random_case,
)
from tapconv import _core


def assert_equal(actual, expected):
    for name, left, right in zip(Results._fields, actual, expected, strict=True):
        assert right.count_nonzero() > right.numel() // 2, f"{name} is too nearly zero to prove anything"
        torch.testing.assert_close(left, right, rtol=1e-12, atol=1e-12, msg=lambda text, name=name: f"{name}: {text}")


@cases(Case(60, 2, 3, (5,), (2,)), Case(200, 3, 3, (3, 5), (2, 1)), Case(400, 4, 6, (3, 1, 5), (1, 1, 2), groups=2))
def test_equals_dense_convolution_at_the_sites(case, device):
    instance = Problem(case, device, torch.float64)
    operands = [operand.cpu() for operand in instance.operands]
    assert_equal([result.cpu() for result in instance.expected], DenseProblem(case, "cpu").reference(operands))


@pytest.mark.parametrize("onto", [None, 200])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_equals_dense_convolution_between_sites(seed, transposed, onto):
    case = random_case(seed, 1 + seed % 3, transposed=transposed, onto=onto)
    sparse, dense = Problem(case, "cpu"), DenseProblem(case, "cpu")
    assert sparse.output.grid == dense.output.grid
    assert torch.equal(sparse.output.coords, dense.output.coords)
    assert_same_bits(sparse.expected, dense.expected)


def brute_force_map(coords, kernel, dilation):
    """[rows, taps], with -1 for absent neighbours."""
    sites = [tuple(site) for site in coords.tolist()]
    lowest_row = {site: row for row, site in reversed(list(enumerate(sites)))}
    offsets = list(itertools.product(*(range(-(size // 2), size // 2 + 1) for size in kernel)))

    def source(row, offset):
        sample, *position = sites[row]
        neighbour = (sample, *(p + o * d for p, o, d in zip(position, offset, dilation, strict=True)))
        return lowest_row.get(neighbour, -1) if any(offset) else row

    return torch.tensor([[source(row, offset) for offset in offsets] for row in range(len(sites))])


awkward_cases = pytest.mark.parametrize(
    "case",
    [Case(150, 2, 3, (3, 3, 3), (1, 1, 1), distinct=60), Case(300, 2, 2, (3, 1, 3, 3), (1, 1, 2, 1), distinct=250)],
    ids=str,
)


@awkward_cases
def test_equals_a_dictionary_of_sites(case):
    instance = Problem(case, "cpu", torch.float64)
    sources = brute_force_map(instance.coords, case.kernel, case.dilation)

    def convolve(features, weight, bias):
        gathered = features[sources] * (sources >= 0).unsqueeze(-1)
        return gathered.flatten(1) @ weight.flatten(1).T + bias

    assert_equal(instance.expected, differentiate(convolve, instance.operands))


@awkward_cases
def test_count_pairs(case, device):
    instance = problem(case, device, None)
    map = instance.tensor().sites._submanifold_map(case.kernel, case.dilation)
    assert _core.count_pairs(map) == (brute_force_map(instance.coords, case.kernel, case.dilation) >= 0).sum()


@pytest.mark.parametrize("dimensions", [1, 2, 3, 4])
def test_generated_sites_have_some_neighbours_but_not_all(dimensions):
    coords, _ = make_sites(300, dimensions)
    present = brute_force_map(coords, (3,) * dimensions, (1,) * dimensions) >= 0
    assert len(coords.unique(dim=0)) == 300
    assert 0.2 < present.double().mean() < 0.8


def test_float32_bound_rejects_tf32():
    instance = Problem(Case(500, 64, 64), "cpu", torch.float32)
    rounded = instance.reference([operand.half() for operand in instance.operands])  # The same 10 bits as TF32.
    results = Results(*(result.float() for result in rounded))
    instance.check(results, "tf32")
    with pytest.raises(AssertionError, match=r"(?s)output.*input_grad.*weight_grad.*bias_grad"):
        instance.check(results, "fp32")


def test_nan_is_a_fault():
    assert describe_faults("output", torch.tensor([0, torch.nan]), torch.zeros(2), torch.inf)
