"""Sites that very many rows share, as zero padding and points that were never merged give."""

import functools

import pytest
import torch

import tapconv
from problems import (
    DEVICES,
    FAMILIES,
    KERNELS,
    PRECISIONS,
    Case,
    Problem,
    assert_same_bits,
    differentiate,
    every_precision,
    forcing,
    make_sites,
    on_gpu,
)
from tapconv import functional as F
from tapconv._backends import native
from tapconv.functional import _tuning

needs_gpu = pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU and a build with CUDA")
KINDS = ["padding", "27 cells", "graded", "scattered"]


def crowded_sites(kind, rows):
    generator = torch.Generator().manual_seed(0)
    if kind == "27 cells":
        return torch.nn.functional.pad(torch.randint(3, (rows, 3), generator=generator), (1, 0)).int(), (3, 3, 3)
    coords, grid = make_sites(rows // 2)
    spare = rows - len(coords)
    chosen = {
        "padding": torch.full((spare,), int(coords[:, 1].argmax())),
        "graded": (len(coords) ** torch.rand(spare, generator=generator)).long() - 1,  # Crowds of every size.
        "scattered": torch.arange(spare) // 11,  # Each just too small for a crowd.
    }[kind]
    return torch.cat([coords, coords[chosen]])[torch.randperm(rows, generator=generator)], grid


@functools.lru_cache(maxsize=4)
def crowded(case, kind, device, dtype):
    return Problem(case, device, dtype, crowded_sites(kind, case.rows))


@forcing(FAMILIES)
@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", [Case(3000, 16, 20), Case(3000, 12, 12, groups=12)], ids=str)
def test_crowds_are_summed_exactly(case, kind, precision, device, kernel):
    instance = crowded(case, kind, device, None)
    with native.force(kernel):
        instance.check(instance.solve(precision), precision)


@forcing(on_gpu(KERNELS))
@every_precision
@pytest.mark.parametrize("algorithm", ["auto", "implicit", "masked_split_k", "explicit"])
@pytest.mark.parametrize("case", [Case(20_000, 64, 72), Case(5000, 6, 9, (5, 3, 3), groups=3)], ids=str)
def test_every_kernel_reads_a_crowds_sum(case, algorithm, precision, device, kernel):
    instance = crowded(case, "graded", device, PRECISIONS[precision])
    with native.force(kernel):
        results = instance.solve(precision, algorithm)
        instance.check(results, precision)
        assert_same_bits(instance.solve(precision, algorithm), results)


@pytest.mark.parametrize("transposed", [False, True])
def test_crowds_among_given_output_sites(transposed, device):
    case = Case(600, 8, 16, stride=2, padding=1, transposed=transposed, distinct=30, onto=20, onto_repeats=3000)
    instance = Problem(case, device)
    instance.check(instance.solve("fp16"), "fp16")


@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize("kind", ["padding", "27 cells"])
def test_an_input_gradient_is_rounded_once_though_a_crowds_sum_is_beyond_float16(kind, groups, device):
    rows = 262_144 if device == "cuda" else 20_000
    instance = Problem(Case(rows, 16, 16, groups=groups), device, torch.float16, crowded_sites(kind, rows))
    features, weight, bias, output_grad = instance.operands
    operands = instance.operands._make([features, weight.abs() / 2**14, bias, output_grad.abs() * 10])
    actual, expected = differentiate(instance.convolve, operands).input_grad, instance.reference(operands).input_grad
    torch.testing.assert_close(actual.double(), expected, rtol=1.02 * 2**-11, atol=2**-24)


@needs_gpu
def test_a_graph_follows_crowds_that_come_and_go():
    case = Case(4000, 16, 16)
    instances = [Problem(case, "cuda"), crowded(case, "padding", "cuda", None)]
    grid = tuple(map(max, *(instance.grid for instance in instances)))
    coords = instances[0].coords.clone()

    def convolve(features, weight, bias):
        return F.submanifold_conv(tapconv.SparseTensor(features, coords, grid, 2, check=False), weight, bias).features

    differentiate(convolve, instances[0].operands)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = differentiate(convolve, instances[0].operands)
    for instance in instances * 2:
        coords.copy_(instance.coords)
        graph.replay()
        instance.check(results)


@needs_gpu
@pytest.mark.parametrize("groups", [1, 64])
@pytest.mark.parametrize("kind", KINDS)
def test_crowds_take_at_most_five_times_as_long(kind, groups):
    def milliseconds(sites):
        instance = Problem(Case(262_144, 64, 64, groups=groups), "cuda", torch.float16, sites)
        step = functools.partial(differentiate, instance.convolve, instance.operands)
        return min(_tuning._host_ms(lambda: (step(), torch.cuda.synchronize())) for _ in range(20))

    assert milliseconds(crowded_sites(kind, 262_144)) < 5 * milliseconds(None)


@pytest.mark.sanitizer
@pytest.mark.parametrize("algorithm", ["auto", "explicit"])
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize("case", [Case(2400, 5, 12), Case(2400, 72, 72, groups=72), Case(2400, 40, 40)], ids=str)
def test_crowds_briefly(case, precision, algorithm, device):
    for kind in "padding", "graded":
        instance = crowded(case, kind, "cpu", None)
        instance.check(instance.solve(precision, algorithm, device), precision)
