"""Dense convolution as a replacement for PyTorch's: arguments, layouts, autograd, modules, plans and errors."""

import itertools
import math

import pytest
import torch

from dense_problems import Case, channels_last, cudnn, problem
from problems import DEVICES, FAMILIES, Operands, cases, differentiate, forcing, poisoned_memory, tf32
from tapconv import _core, nn
from tapconv import functional as F
from tapconv._backends import native
from tapconv.functional import _tuning

LAYER = Case((2, 16, 7, 9), 24, 3, padding=1)
LAYERS = Case((2, 6, 11), 4, 4, padding="same", groups=2), LAYER, Case((2, 4, 5, 4, 6), 6, 3, (1, 2, 2), 1, groups=2)
needs_gpu = pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU and a build with CUDA")


def with_gaps(tensor):
    return torch.stack([tensor, tensor], dim=-1)[..., 0]


def some_channels_of_channels_last(tensor):
    return channels_last(torch.cat([tensor, tensor], dim=1))[:, : tensor.shape[1]]


def grid_transposed(tensor):
    return tensor.mT.contiguous().mT


LAYOUTS = torch.clone, channels_last, with_gaps, some_channels_of_channels_last, grid_transposed


@cases(*LAYERS)
def test_operands_may_have_any_strides(case, device):
    instance = problem(case)
    features, weight, bias, output_grad = instance.on(device, "fp32")
    for layout, other in zip(LAYOUTS * 2, LAYOUTS + LAYOUTS[::-1], strict=True):
        operands = Operands(layout(features), other(weight), with_gaps(bias), other(output_grad))
        instance.check(differentiate(case.ours, operands), "fp32", f"{layout.__name__} and {other.__name__}")


@cases(LAYER, Case((1, 1, 4, 5), 8, 3), Case((2, 8, 1, 1), 8, 1), Case((2, 8, 4, 5), 8, 3, groups=8))
def test_the_output_has_the_layout_that_pytorch_chooses(case):
    def converted(tensor):
        return tensor.to(memory_format=torch.channels_last)

    features, weight, *_ = problem(case).operands
    for layout, other in itertools.product([*LAYOUTS, converted], repeat=2):
        ours, theirs = (function(layout(features), other(weight)) for function in (case.ours, case.theirs))
        for memory_format in torch.contiguous_format, torch.channels_last:
            assert ours.is_contiguous(memory_format=memory_format) == theirs.is_contiguous(memory_format=memory_format)


@cases(*LAYERS)
def test_channels_last_tensors_cross_without_a_copy_and_keep_their_layout(case, device, monkeypatch):
    features, weight, bias, output_grad = problem(case).on(device, "fp16")
    operands = Operands(channels_last(features), channels_last(weight), bias, channels_last(output_grad))
    case.ours(*operands[:3])
    addresses, dense_conv = [], _core.dense_conv

    def spy(input, weight, *rest):
        addresses.extend([input.data_ptr(), weight.data_ptr()])
        dense_conv(input, weight, *rest)

    monkeypatch.setattr(_core, "dense_conv", spy)
    results = differentiate(case.ours, operands)
    assert addresses == [operands.features.data_ptr(), operands.weight.data_ptr()]
    assert all(result.movedim(1, -1).is_contiguous() for result in results[:3])


@cases(*LAYERS)
def test_unbatched_input(case, device):
    instance = problem(case)
    features, weight, bias, _ = instance.on(device, "fp64")
    assert torch.equal(case.ours(features[1], weight, bias).cpu(), instance.expected.output[1])
    assert F.conv_plan(features[1], weight, bias, *case.arguments).flops == case.products


def test_arguments_may_be_lists_single_entries_or_keywords():
    features, weight, *_ = problem(LAYER).operands
    options = {"stride": [2, 1], "padding": (1,), "dilation": [2], "groups": 1}
    expected = torch.nn.functional.conv2d(features.double(), weight.double(), **options)
    assert torch.equal(F.conv2d(input=features, weight=weight, bias=None, **options).double(), expected)


def test_older_pytorch_reads_strides_too(device):
    features, weight, bias, output_grad = problem(LAYER).on(device, "fp32")
    _core.use_c_interfaces(False)
    try:
        results = differentiate(LAYER.ours, Operands(channels_last(features), weight, bias, output_grad))
    finally:
        _core.use_c_interfaces(True)
    problem(LAYER).check(results, "fp32")


@cases(Case((0, 4, 5, 5), 6, 3), Case((2, 0, 5, 5), 6, 3), Case((0, 4, 0), 6, 1, padding=1, groups=2))
@pytest.mark.parametrize("wanted", [(0, 1, 2), (2,)], ids=["all", "bias"])
def test_empty_input_gives_empty_output_and_zero_gradients(case, wanted, device):
    operands = [torch.ones(shape, device=device) for shape in (case.input, case.weight, (case.outputs,))]
    leaves = [operands[index].requires_grad_() for index in wanted]
    with poisoned_memory():
        output = case.ours(*operands)
        grads = torch.autograd.grad(output.sum(), leaves)
    assert output.shape == case.theirs(*operands).shape
    assert all(torch.equal(grad, torch.zeros_like(leaf)) for grad, leaf in zip(grads, leaves, strict=True))


@cases(*LAYERS)
@pytest.mark.parametrize("wanted", [(0, 1, 2), (0,), (1,), (2,)], ids=str)
def test_derivatives_of_higher_order(case, wanted, device):
    def third_derivatives(function, device):
        operands = [operand.to(device, torch.float64) / 4 for operand in problem(case).operands[:3]]
        leaves = [operands[index].requires_grad_() for index in wanted]
        grads = [function(*operands)]
        for _ in range(3):
            grads = torch.autograd.grad(sum(grad.square().mean() for grad in grads), leaves, create_graph=True)
        return [grad.cpu() for grad in grads]

    torch.testing.assert_close(third_derivatives(case.ours, device), third_derivatives(case.theirs, "cpu"))


def test_a_frozen_weight_does_not_keep_the_input():
    features, weight, *_ = problem(LAYER).operands
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape), lambda _: weight):
        LAYER.ours(features.clone().requires_grad_(), weight)
    assert saved == [weight.shape]


def test_autocast(device):
    instance = problem(LAYER)
    with torch.autocast(device, torch.bfloat16):
        output, *grads = differentiate(LAYER.ours, instance.on(device, "fp32"))
        assert LAYER.ours(*instance.on(device, "fp64")[:3]).dtype == torch.float64
    assert [grad.dtype for grad in grads] == [torch.float32] * 3
    instance.check(type(instance.expected)(output, *(grad.bfloat16() for grad in grads)), "bf16")


@needs_gpu
def test_tf32_follows_the_cudnn_switch_on_cuda():
    instance = problem(Case((2, 64, 16, 16), 64, 3), torch.float32)
    operands = instance.on("cuda", "fp32")
    with cudnn(allow_tf32=False), tf32(True):
        accurate = differentiate(instance.case.ours, operands)
    with cudnn(allow_tf32=True), tf32(False):
        fast = differentiate(instance.case.ours, operands)
    instance.check(accurate, "fp32")
    instance.check(fast, "tf32")
    assert not torch.equal(fast.output, accurate.output)


@needs_gpu
@cases(*LAYERS, Case((2, 16, 9, 9), 16, 3, groups=16))
def test_a_cuda_graph_captures_both_passes_and_never_tunes(case):
    instance = problem(case)
    operands = Operands(*map(torch.zeros_like, instance.on("cuda", "fp16")))
    differentiate(case.ours, operands)
    _tuning._winners.clear()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = differentiate(lambda *leaves: case.ours(*leaves, tune=True), operands)
    for static, value in zip(operands, instance.operands, strict=True):
        static.copy_(value)
    graph.replay()
    instance.check(results, "fp16")
    assert not _tuning._winners


@pytest.mark.parametrize("padding_mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("options", [{"padding": "same", "dilation": 3}, {"padding": 1, "stride": 2, "bias": False}])
@pytest.mark.parametrize("dimensions", [1, 2, 3])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_modules_take_pytorchs_arguments_and_state(dimensions, options, padding_mode, device):
    options = {"groups": 2, "padding_mode": padding_mode, "dtype": torch.float64, **options}
    theirs = getattr(torch.nn, f"Conv{dimensions}d")(4, 6, 2, **options)
    ours = getattr(nn, f"Conv{dimensions}d")(4, 6, 2, device=device, **options)
    ours.load_state_dict(theirs.state_dict())
    input = torch.randn(2, 4, *[5] * dimensions, dtype=torch.float64)
    output = ours(input.to(device))
    assert "Convolution" not in output.grad_fn.name()
    assert repr(ours) == repr(theirs)
    torch.testing.assert_close(output.cpu(), theirs(input))


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        (Case((2, 32, 20), 64, 1), "pointwise"),
        (Case((2, 3, 6, 6), 64, 1), "pointwise"),
        (Case((1, 16, 6, 6), 64, 1, padding=1), "general"),
        (Case((1, 16, 6, 6), 64, 1, stride=2), "general"),
        (Case((1, 8, 4, 6, 6), 16, 3), "general"),
        (Case((1, 3, 16, 16), 64, 7, 2, 3), "stem"),
        (Case((1, 1, 16), 1, 3), "stem"),
        (Case((1, 16, 6, 6), 32, 3, groups=4), "grouped"),
        (Case((1, 16, 6, 6), 32, 3, groups=16), "grouped"),
        (Case((1, 16, 6, 6), 16, 3, groups=16), "depthwise"),
    ],
    ids=str,
)
def test_plan(case, kind, device):
    *operands, output = problem(case).on(device, "fp16")
    plan = F.conv_plan(*operands, *case.arguments)
    assert (plan.kind, plan.flops) == (kind, 2 * case.products)
    assert plan.bytes == sum(tensor.nbytes for tensor in [*operands, output])
    assert plan.kernel


@forcing([(device, name) for device, name in FAMILIES if name != "direct"])
def test_a_forced_kernel_comes_before_a_tuned_one(device, kernel):
    operands = problem(Case((2, 64, 8, 8), 64, 3)).on(device, "fp16")[:3]
    with native.force(kernel):
        assert kernel in F.conv_plan(*operands).kernel
        assert kernel in F.conv_plan(*operands, tune=True).kernel


@cases(Case((2, 32, 32, 32), 64, 1), LAYER)
def test_tuning_gives_right_results(case, device):
    instance = problem(case)
    results = differentiate(lambda *leaves: case.ours(*leaves, tune=True), instance.on(device, "fp16"))
    plan = F.conv_plan(*instance.on(device, "fp16")[:3], *case.arguments, tune=True)
    instance.check(results, "fp16", f"tuned to {plan.kernel}")


@pytest.mark.skipif(len(native.kernel_names("cpu")) < 2, reason="needs a choice of instruction sets")
def test_tuning_keeps_the_winners_of_the_most_recent_shapes(monkeypatch):
    timed = []

    def last_is_fastest(launch):
        timed.append(launch().shape[0])
        return -len(timed)

    monkeypatch.setattr(_tuning, "_host_ms", last_is_fastest)
    monkeypatch.setattr(_tuning, "_winners", type(_tuning._winners)())
    monkeypatch.setattr(_tuning, "CAPACITY", 2)
    for samples in 1, 2, 1, 3, 1, 2:
        plan = F.conv_plan(torch.ones(samples, 8, 5), torch.ones(8, 8, 3), tune=True)
        assert plan.kernel == native.kernel_names("cpu")[-1]
    assert [samples for samples, _ in itertools.groupby(timed)] == [1, 2, 3, 2]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": [1.0]}, TypeError, "input must be a tensor, not list"),
        ({"weight": None}, TypeError, "weight must be a tensor, not NoneType"),
        ({"bias": 1.0}, TypeError, "bias must be a tensor, not float"),
        ({"input": (5, 5)}, ValueError, r"2-dimensional grid, not \[5, 5\]"),
        ({"weight": (6, 4, 3)}, ValueError, r"2-dimensional kernel, not \[6, 4, 3\]"),
        ({"weight": (6, 3, 3, 3)}, ValueError, "input has 4 channels, but weight .* takes 3 per group"),
        ({"weight": (0, 4, 3, 3)}, ValueError, "at least one output channel and one tap"),
        ({"weight": (6, 4, 0, 3)}, ValueError, "at least one output channel and one tap"),
        ({"input": (2, 4, 0, 5), "padding": 2}, ValueError, "not an empty grid"),
        ({"bias": (5,)}, ValueError, r"bias must have shape \[6\]"),
        ({"groups": 0}, ValueError, "groups must be positive"),
        ({"groups": 1.0}, TypeError, "groups must be an integer"),
        ({"groups": 3}, ValueError, "4 channels, which do not divide into 3 groups"),
        ({"groups": 4}, ValueError, "6 output channels, which do not divide into 4 groups"),
        ({"stride": 0}, ValueError, "stride must be positive"),
        ({"stride": 1.5}, TypeError, "stride must hold integers"),
        ({"stride": (1, 1, 1)}, ValueError, "stride must be one integer or 2"),
        ({"padding": -1}, ValueError, "padding must be zero or positive"),
        ({"padding": "full"}, ValueError, "padding must be .* not 'full'"),
        ({"padding": "same", "stride": 2}, ValueError, "needs a stride of 1"),
        ({"dilation": 3}, ValueError, r"spans \[7, 7\] cells, but the padded input has only \[5, 5\]"),
        ({"padding": 40_000}, ValueError, "the limit on all their cells"),
        ({"padding": 5000, "dilation": 5000}, ValueError, "the limit on their product"),
        ({"weight": torch.float16}, ValueError, "weight is float16, but input is float32"),
        ({"bias": torch.float64}, ValueError, "bias is float64, but input is float32"),
        ({"input": torch.int64, "weight": torch.int64}, ValueError, "input must be float16, .* not int64"),
        ({"input": torch.complex64}, ValueError, "complex64"),
    ],
)
def test_bad_arguments_are_refused(changes, error, message, device):
    shapes = {"input": (2, 4, 5, 5), "weight": (6, 4, 3, 3), "bias": (6,)}
    good = {name: torch.ones(shape, device=device) for name, shape in shapes.items()}
    bad = good | changes
    for name in shapes:
        if isinstance(bad[name], torch.dtype):
            bad[name] = good[name].to(bad[name])
        elif isinstance(bad[name], tuple):
            bad[name] = torch.ones(bad[name], device=device)
    with pytest.raises(error, match=message):
        F.conv2d(**bad)
    assert F.conv2d(**good).eq(1 + math.prod(shapes["weight"][1:])).all()


@needs_gpu
def test_operands_on_the_cpu_and_on_cuda_are_refused():
    features, weight, bias, _ = problem(LAYER).on("cuda", "fp32")
    with pytest.raises(ValueError, match="weight is on cpu, but input is on cuda"):
        F.conv2d(features, weight.cpu(), bias)
    with pytest.raises(ValueError, match="bias is on cpu, but input is on cuda"):
        F.conv2d(features, weight, bias.cpu())
