"""Faults that other libraries have had, as far as they belong to no other file: modes, processes, memory and speed."""

import array
import concurrent.futures
import functools
import gc
import multiprocessing
import os
import random
import sys
import time

import pytest
import torch

import tapconv
from dense_problems import channels_last
from memory_cap import memory_cap, process_bytes
from problems import (
    DEVICES,
    KERNELS,
    Case,
    Problem,
    assert_same_bits,
    differentiate,
    forcing,
    on_gpu,
    problem,
)
from tapconv import functional as F
from tapconv import nn
from tapconv._backends import native
from tapconv._ops.conv_derivatives import GradSpecs
from tapconv._ops.dense_conv import conv_dense_grads
from tapconv._ops.dense_layer import layer_for
from tapconv.functional import _tuning

needs_gpu = pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU and a build with CUDA")


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("mixed", [False, True])
def test_a_module_computes_and_casts_alike_in_both_modes(mixed, mode, device):
    instance = problem(Case(100, 32, 32), device, None)
    features, weight, bias, output_grad = instance.operands
    dtype = torch.float16 if mixed else torch.float32
    layer = nn.SubmanifoldConv3d(32, 32, 3, device=device).train(mode == "train")
    layer.load_state_dict({"weight": weight, "bias": bias})
    with torch.autocast(device, torch.float16, enabled=mixed):
        output = layer(instance.tensor(features.to(dtype))).features
    output.backward(output_grad.to(dtype))
    expected = instance.expected
    torch.testing.assert_close(output, expected.output.to(dtype), rtol=0, atol=0)
    torch.testing.assert_close(layer.weight.grad, expected.weight_grad.float(), rtol=0, atol=0)


def test_a_sample_without_sites_between_two_others(device):
    x = tapconv.SparseTensor(torch.ones(2, 1, device=device), torch.tensor([[2, 0], [0, 3]], device=device), (4,))
    y = F.sparse_conv(x, torch.tensor([[[2.0], [3.0]]], device=device), stride=2)
    assert y.dense().tolist() == [[[0, 3]], [[0, 0]], [[2, 0]]]


def test_a_view_that_is_yet_to_be_negated_never_loses_its_sign(device):
    ones = torch.ones(2, 2, device=device)
    negated = torch.complex(ones, ones).conj().imag
    assert F.conv1d(negated, ones[..., None]).eq(-2).all()
    with pytest.raises(ValueError, match="resolve_neg"):
        F.tiled_matmul([[negated]], [[ones]])


def results_for_comparison(device):
    rows, channels = (100_000, 64) if device == "cuda" else (3000, 16)
    cases = Case(rows, channels, channels), Case(rows // 10, channels, channels, stride=2, padding=1)
    return [[result.cpu().numpy() for result in Problem(case, device, torch.float32).solve()] for case in cases]


def test_another_process_gets_the_same_bits(device):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        other = pool.submit(results_for_comparison, device)
        for ours, theirs in zip(results_for_comparison(device), other.result(timeout=300), strict=True):
            assert_same_bits(map(torch.from_numpy, ours), map(torch.from_numpy, theirs))


@forcing(on_gpu(KERNELS))
def test_500_repeats_of_a_strided_layer_have_equal_bits(device, kernel):
    instance = problem(Case(200_000, 128, 128, (2, 2, 2), stride=2), device, torch.float16)
    x = instance.tensor()

    def convolve(features, weight, bias):
        return instance.apply(x.with_features(features), weight, bias).features

    with native.force(kernel):
        first = differentiate(convolve, instance.operands)
        differences = torch.zeros((), dtype=torch.int64, device=device)
        for _ in range(500):  # Nothing waits, so each launch meets the tail of the one before.
            for result, expected in zip(differentiate(convolve, instance.operands), first, strict=True):
                differences += (result != expected).any()
    instance.check(first, "fp16")
    assert differences.item() == 0


def line_of(rows, channels, device):
    coords = torch.nn.functional.pad(torch.arange(rows, device=device)[:, None], (1, 0))
    return tapconv.SparseTensor(torch.ones(rows, channels, dtype=torch.float16, device=device), coords, (rows,))


def memory_in_use(device):
    """Python's objects, the process's bytes and the GPU's."""
    gc.collect()
    return sys.getallocatedblocks(), process_bytes()[1], torch.cuda.memory_allocated() if device == "cuda" else 0


def assert_memory_levels_off(step, sizes, settling, device):
    """The first `settling` steps may fill caches."""
    for size in sizes[:settling]:
        step(size)
    before = memory_in_use(device)
    for size in sizes[settling:]:
        step(size)
    objects, resident, gpu = (now - then for now, then in zip(memory_in_use(device), before, strict=True))
    assert objects < 1000
    assert resident < 32 * 2**20
    assert gpu <= 0


def test_a_new_number_of_sites_costs_no_tuning_and_no_memory(device):
    least = 50_000 if device == "cuda" else 5000
    weight = torch.ones(16, 3, 16, dtype=torch.float16, device=device, requires_grad=True)
    seconds = array.array("d")  # A list would add an object at every step.

    def step(rows):
        start = time.process_time()
        output = F.submanifold_conv(line_of(rows, 16, device), weight, dilation=2).features
        (gradient,) = torch.autograd.grad(output[-3:].sum(), weight)
        assert output[-3:, 0].tolist() == [48, 32, 32]
        assert gradient[0, :, 0].tolist() == [3, 3, 1]
        seconds.append(time.process_time() - start)

    sizes = [3 * least, *random.Random(0).sample(range(least, 3 * least), 199)]
    assert_memory_levels_off(step, sizes, 20, device)
    assert seconds[0] < 5  # It may be the first use of the device.
    assert max(seconds[1:]) < 1
    assert sum(seconds[1:]) < 10


def test_ten_thousand_dense_shapes_cost_no_memory(device):
    channels = 8 if device == "cuda" else 1
    weight = torch.ones(channels, channels, 4, 4, 3, device=device)
    memory = torch.ones(channels * 16 * 10_002, device=device)

    def step(length):
        input = memory[: channels * 16 * length].view(1, channels, 4, 4, length)
        assert F.conv3d(input, weight, stride=(1, 1, 1 if device == "cuda" else 64))[0, 0, 0, 0, -1] == 48 * channels

    assert_memory_levels_off(step, range(10_002, 2, -1), 2500, device)


@needs_gpu
def test_cuda_recovers_from_running_out_of_memory_again_and_again():
    small = problem(Case(1000, 32, 32), "cuda", None)
    small.check(small.solve())
    weight = torch.ones(32, 27, 32, dtype=torch.float16, device="cuda")
    large = line_of(5_000_000, 32, "cuda")
    coords = large.coords
    baseline = memory_in_use("cuda")[2]
    for attempt in range(20):  # With more room each time, so that different allocations fail.
        with memory_cap("cuda", (100 + 25 * attempt) * 2**20):
            with pytest.raises(torch.cuda.OutOfMemoryError):
                F.submanifold_conv(tapconv.SparseTensor(large.features, coords, large.spatial_shape), weight)
            assert memory_in_use("cuda")[2] == baseline
            small.check(small.solve())


def test_the_cpu_uses_pytorchs_number_of_threads():
    cores = min(len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count(), 4)
    instance = problem(Case(10_000, 32, 32), "cpu", None)
    convolve = functools.partial(instance.convolve, *instance.operands[:3])

    def measure(threads):
        """The best wall time, and the share of the processor time that other threads took."""
        torch.set_num_threads(threads)
        own, total = time.thread_time(), time.process_time()
        best = min(_tuning._host_ms(convolve) for _ in range(40))
        return best, 1 - (time.thread_time() - own) / (time.process_time() - total)

    try:
        alone, others = measure(1)
        assert others < 0.2
        together, others = measure(max(cores, 2))
        assert others > 0.2
        assert together < 3 * alone
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last], ids=["first", "last"])
def test_a_depthwise_layer_is_faster_than_a_full_one_in_every_pass(layout, device):
    grid, dtype = ((15, 75, 315), torch.float16) if device == "cuda" else ((5, 15, 63), torch.float32)
    input = layout(torch.ones(1, 64, *grid, dtype=dtype, device=device))
    clock = functools.partial(_tuning._device_ms, device=input.device) if input.is_cuda else _tuning._host_ms

    def milliseconds(groups):
        weight = input.new_ones(64, 64 // groups, 3, 3, 3)
        layer, specs = layer_for(input, weight, 1, 1, 1, groups), GradSpecs(weight.shape, dtype, None)
        passes = {
            "forward": lambda: F.conv3d(input, weight, None, 1, 1, 1, groups),
            "input_grad": lambda: conv_dense_grads(input, None, weight, layer, specs),
            "weight_grad": lambda: conv_dense_grads(input, input, None, layer, specs),
        }
        return {name: min(clock(launch) for _ in range(8)) for name, launch in passes.items()}

    depthwise, full = milliseconds(64), milliseconds(1)
    assert all(depthwise[name] < 0.8 * full[name] for name in full), f"{depthwise} against {full}"
