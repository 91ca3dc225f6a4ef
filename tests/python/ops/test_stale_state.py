"""Coordinates that are changed in place, and CUDA graphs that outlive their sites."""

import contextlib
import gc
import pickle
import time

import pytest
import torch

from problems import DEVICES, make_sites
from tapconv import SparseTensor
from tapconv import functional as F

needs_gpu = pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU and a build with CUDA")
needs_tracing = pytest.mark.skipif(torch.__version__ < "2.11", reason="older tracers cannot follow the sparse layers")

OPERATIONS = {
    "submanifold": lambda x: F.submanifold_conv(x, x.features.new_ones(8, 3, 3, 3, 8)).features,
    "strided": lambda x: F.sparse_conv(x, x.features.new_ones(8, 2, 2, 2, 8), stride=2).features,
    "pool": lambda x: F.max_pool(x, 2).features,
    "upsample": lambda x: F.upsample(x, 2).features,
    "global": F.global_avg_pool,
    "sample": lambda x: F.sample(x, x.features[:, :4].abs()),
    "dense": lambda x: x.dense(),
    "curve": F.encode_sites,
}


def tensor(device, is_open=False):
    coords, grid = make_sites(300)
    return SparseTensor(torch.randn(300, 8, device=device), coords.to(device), None if is_open else grid, 2)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("operation", [*OPERATIONS.values(), pickle.dumps], ids=[*OPERATIONS, "pickle"])
def test_changed_coords_are_refused(operation, mode, device):
    with mode():
        x = tensor(device)
        column = x.coords[:, 1]
        operation(x)
        column.copy_(15 - column)
        with pytest.raises(RuntimeError, match="changed in place"):
            operation(x)
        assert torch.equal(x.coords[:, 1], column)


def test_a_change_through_numpy_is_refused():
    x = tensor("cpu")
    array = x.coords.numpy()
    OPERATIONS["submanifold"](x)
    array[-1, 1] ^= 1
    with pytest.raises(RuntimeError, match="changed in place"):
        OPERATIONS["submanifold"](x)


@needs_tracing
@pytest.mark.parametrize("name", ["submanifold", "global", "dense"])
def test_a_compiled_graph_refuses_changed_coords(name, device):
    torch.compiler.reset()
    x, compiled = tensor(device), torch.compile(OPERATIONS[name], backend="aot_eager", fullgraph=True)
    compiled(x)
    x.coords[0, 1] ^= 1
    with pytest.raises(RuntimeError, match="changed in place"):
        compiled(x)


@needs_tracing
@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_a_change_within_compiled_code_is_refused(operation, device):
    def flip(x):
        x.coords[:, 1] = 15 - x.coords[:, 1]
        return operation(x)

    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="changed in place"):
        torch.compile(flip, backend="eager")(tensor(device))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("is_open", [False, True])
def test_changing_a_result_leaves_later_results_alone(is_open, mode, device):
    with mode():
        x = tensor(device, is_open)
        y = F.max_pool(x, 2)
        expected = y.coords.clone()
        y.coords[:, 1:] *= 2
        again = F.max_pool(x, 2)
        assert torch.equal(again.coords, expected)
        assert torch.equal(again.features, y.features)
        assert F.max_pool(x, 2).sites is again.sites
        with pytest.raises(RuntimeError, match="changed in place"):
            F.upsample(F.max_pool(again, 2), 2, sites=y)


def test_a_change_does_not_reach_a_pending_backward_pass(device):
    x = tensor(device)
    x.features.requires_grad_()
    dense = x.dense()
    weights = torch.randn_like(dense)
    (expected,) = torch.autograd.grad(dense, x.features, weights, retain_graph=True)
    x.coords.zero_()
    assert torch.equal(torch.autograd.grad(dense, x.features, weights)[0], expected)


def settled_memory():
    """CUDA tells of a graph's end on a thread of its own."""
    gc.collect()
    torch.cuda.synchronize()
    time.sleep(0.05)
    gc.collect()
    return torch.cuda.memory_allocated()


@needs_gpu
@pytest.mark.parametrize(("same_stream", "is_open"), [(False, False), (True, True)])
@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_a_graph_keeps_what_it_reads(operation, same_stream, is_open):
    x, stream = tensor("cuda", is_open), torch.cuda.Stream()
    features = x.features
    torch.cuda.synchronize()
    with torch.cuda.stream(stream if same_stream else torch.cuda.current_stream()):
        expected = operation(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = operation(x)
    del x
    gc.collect()
    litter = []
    for each in stream, torch.cuda.current_stream():  # Freed memory goes back to the stream that had it.
        with torch.cuda.stream(each):
            litter += [torch.zeros(2**size, device="cuda") for size in range(18, 6, -1) for _ in range(16)]
    torch.cuda.synchronize()
    graph.replay()
    assert torch.equal(result, expected)
    del features


@needs_gpu
def test_what_a_graph_kept_is_freed_with_it():
    def capture():
        x, graph = tensor("cuda"), torch.cuda.CUDAGraph()
        OPERATIONS["pool"](x)
        with torch.cuda.graph(graph):
            OPERATIONS["pool"](x)
        return graph

    capture()  # PyTorch keeps some state of its own from its first graph on.
    baseline = settled_memory()
    graph = capture()
    assert settled_memory() > baseline + 27 * 300 // 4
    del graph
    assert settled_memory() == baseline


@needs_gpu
def test_coords_of_captured_sites_follow_each_replay():
    x = tensor("cuda")
    coords, graph = x.coords.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = SparseTensor(x.features, coords, x.spatial_shape, 2, check=False)
    for _ in range(2):
        coords.copy_(coords.roll(1, 0))
        graph.replay()
        assert torch.equal(y.coords, coords)


@needs_gpu
def test_pinned_sites_move_without_waiting():
    x = tensor("cpu", is_open=True)
    pinned = x.sites._pinned()
    assert pinned._grid_coords.is_pinned()
    assert torch.equal(pinned._to(torch.device("cuda", 0), non_blocking=True).coords.cpu(), x.coords)
