"""What only a GPU has: streams, graphs, a caching allocator and other devices."""

import gc

import pytest
import torch

import tapconv
from problems import DEVICES, Case, Operands, assert_same_bits, differentiate, make_sites, problem
from tapconv import _core
from tapconv import functional as F
from tapconv._ops.sites import range_of

pytestmark = pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU and a build with CUDA")

CASE = Case(5000, 32, 64, distinct=4900)


@pytest.fixture(params=[True, False], ids=["dlpack", "data_ptr"])
def either_interface(request):
    _core.use_c_interfaces(request.param)
    yield
    _core.use_c_interfaces(True)


def half_operands(instance):
    return Operands(*(operand.half() for operand in instance.operands))


def stall_stream():
    """For some 25 ms, in which work that was queued on a wrong stream would overtake."""
    torch.cuda._sleep(50_000_000)


@pytest.mark.usefixtures("either_interface")
@pytest.mark.parametrize("algorithm", ["auto", "implicit_split_k", "explicit"])
def test_graph_captures_map_forward_and_backward(algorithm):
    """A capture fails on any synchronisation, and misses any work on another stream."""
    instance, other = problem(CASE, "cuda", None), problem(Case(5000, 32, 64, distinct=4900, seed=1), "cuda", None)
    coords, operands = instance.coords.clone(), half_operands(instance)

    def convolve(features, weight, bias):
        x = tapconv.SparseTensor(features, coords, instance.grid, check=False)
        return F.submanifold_conv(x, weight, bias, algorithm=algorithm).features

    differentiate(convolve, operands)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = differentiate(convolve, operands)

    for source in other, instance:
        for static, value in zip([coords, *operands], [source.coords, *source.operands], strict=True):
            static.copy_(value)
        graph.replay()
        source.check(results, "fp16")


def test_graph_reuses_a_prebuilt_map():
    instance = problem(CASE, "cuda", None)
    features, weight, bias, _ = half_operands(instance)
    x, geometry = instance.tensor(features), ((3, 3, 3), (1, 1, 1))
    F.submanifold_conv(x, weight, bias)
    prebuilt = x.sites._submanifold_map(*geometry)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = x.sites._submanifold_map(*geometry)
        y = F.submanifold_conv(x, weight, bias)
    features.neg_()
    graph.replay()
    assert captured is prebuilt
    assert torch.equal(y.features, F.submanifold_conv(x, weight, bias).features)


def test_map_of_a_graph_that_never_ran_is_not_reused():
    instance = problem(CASE, "cuda", None)
    _, weight, bias, _ = instance.operands
    instance.solve()
    x = instance.tensor()
    graphs = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    for graph in graphs:
        with torch.cuda.graph(graph):
            y = F.submanifold_conv(x, weight, bias)
    graphs[1].replay()
    assert torch.equal(y.features.double(), instance.expected.output)


@pytest.mark.usefixtures("either_interface")
def test_side_stream():
    instance = problem(CASE, "cuda", None)
    expected = instance.solve("fp16")
    coords, operands = torch.zeros_like(instance.coords), Operands(*map(torch.zeros_like, half_operands(instance)))

    def convolve(features, weight, bias):
        x = tapconv.SparseTensor(features, coords, instance.grid, check=False)
        return F.submanifold_conv(x, weight, bias).features

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall_stream()
        for late, value in zip([coords, *operands], [instance.coords, *instance.operands], strict=True):
            late.copy_(value)
        results = differentiate(convolve, operands)
    torch.cuda.synchronize()
    assert_same_bits(results, expected)


def test_stream_does_not_read_a_map_that_another_has_yet_to_build():
    instance = problem(CASE, "cuda", None)
    _, weight, bias, _ = instance.operands
    x = instance.tensor()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall_stream()
        late = F.submanifold_conv(x, weight, bias)
    early = F.submanifold_conv(x, weight, bias)
    torch.cuda.synchronize()
    assert torch.equal(early.features.double(), instance.expected.output)
    assert torch.equal(late.features, early.features)


@pytest.mark.usefixtures("either_interface")
def test_maps_live_in_pytorchs_memory_and_leave_with_their_sites():
    instance = problem(CASE, "cuda", None)
    gc.collect()
    baseline = torch.cuda.memory_allocated()
    x = instance.tensor()
    without_map = torch.cuda.memory_allocated()
    F.submanifold_conv(x, instance.operands.weight)
    assert torch.cuda.memory_allocated() > without_map + 4 * CASE.rows
    del x
    assert torch.cuda.memory_allocated() == baseline


@pytest.mark.usefixtures("either_interface")
def test_out_of_memory_is_pytorchs_error_and_leaks_nothing():
    instance = problem(CASE, "cuda", None)
    coords, grid = make_sites(5000)
    sites = tapconv.Sites(coords.cuda().repeat(2000, 1), grid)
    gc.collect()
    baseline = torch.cuda.memory_allocated()
    with pytest.raises(torch.cuda.OutOfMemoryError):
        sites._submanifold_map((31, 31, 31), (1, 1, 1))  # Over a terabyte.
    assert torch.cuda.memory_allocated() == baseline
    instance.check(instance.solve())


def test_tf32_switch_reaches_the_kernels():
    instance = problem(CASE, "cuda", torch.float32)
    exact, fast = instance.solve("fp32"), instance.solve("tf32")
    for name in "output", "input_grad", "weight_grad":
        assert not torch.equal(getattr(exact, name), getattr(fast, name)), name


@pytest.mark.parametrize("stray", ["weight", "bias"])
def test_operand_on_the_cpu_is_refused(stray):
    instance = problem(CASE, "cuda", None)
    operands = instance.operands._replace(**{stray: getattr(instance.operands, stray).cpu()})
    with pytest.raises(ValueError, match=f"{stray} is on cpu"):
        instance.convolve(*operands[:3])
    instance.check(instance.solve())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_work_follows_the_tensors_device():
    instance = problem(CASE, "cuda:1", None)
    with torch.cuda.device(0):
        results = instance.solve("fp16")
        assert torch.cuda.current_device() == 0
    instance.check(results, "fp16")


def test_graph_captures_strided_layers_whose_sites_exist():
    instance = problem(Case(5000, 32, 32, stride=2, padding=1), "cuda", None)
    features, weight, bias, _ = (operand.clone() for operand in instance.operands)
    x = instance.tensor(features)

    def down_and_up():
        return F.sparse_conv_transpose(instance.apply(x, weight, bias), weight, stride=2, padding=1, sites=x).features

    down_and_up()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = down_and_up()
        with pytest.raises(RuntimeError, match="a CUDA graph cannot capture"):
            F.sparse_conv(x, weight, stride=3)
    features.neg_()
    graph.replay()
    assert torch.equal(output, down_and_up())


@pytest.mark.sanitizer
@pytest.mark.parametrize("columns", [2, 3, 4, 5])
@pytest.mark.parametrize("rows", [1, 33, 2049, 300_001])
def test_the_range_of_coordinates(rows, columns):
    coords = torch.randint(-(2**31), 2**31, (rows, columns + 1), dtype=torch.int32)
    assert range_of(coords.cuda()[:, 1:]) == (coords[:, 1:].amin(0).tolist(), coords[:, 1:].amax(0).tolist())
