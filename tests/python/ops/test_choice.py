"""Choosing a back end: the probe, the fallback, and the settings."""

import concurrent.futures
import contextlib
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode

import tapconv
from problems import DEVICES, Case, Problem
from tapconv import _core, _settings
from tapconv import functional as F
from tapconv._backends import choice, native
from tapconv.cli import info

VARIABLES = "SPARSE_CONV_BACKEND", "SPARSE_ATTN_BACKEND", "ATTN_BACKEND", "SPARSE_DEBUG"
CASE = Case(200, 8, 8)
on_gpu = pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU and a build with CUDA")


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    for variable in VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    for setting in _settings.conv_backend, _settings.attn_backend, _settings.debug:
        monkeypatch.setattr(setting, "_value", None)
    for name, empty in {"_chosen": {}, "_faults": {}, "_warned": set()}.items():
        monkeypatch.setattr(choice, name, empty)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "tapconv")
        yield
    _core.print_plans(False)


def fail(output):
    raise RuntimeError("no kernel image is available")


def break_native(monkeypatch, damage):
    """Calls on the meta device only check their arguments, and reach no back end."""
    conv = _core.conv
    monkeypatch.setattr(_core, "conv", lambda *arguments: y if (y := conv(*arguments)).is_meta else damage(y))


every_fault = pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (fail, "failed: no kernel image is available"),
        (lambda output: output.flip(0), "wrong values"),
        (lambda output: output * torch.nan, "wrong values"),
        (lambda output: output.half(), "gave torch.float16"),
        (lambda output: output.to("meta"), "on meta"),
    ],
    ids=["error", "values", "nan", "dtype", "device"],
)


def test_a_working_native_back_end_is_probed_once_and_chosen_in_silence(device, monkeypatch, capsys):
    probed, probe = [], choice._probe
    monkeypatch.setattr(choice, "_probe", lambda device: probed.append(device.type) or probe(device))
    for setting in None, "native", "auto":
        tapconv.set_conv_backend(setting)
        assert tapconv.conv_backend(device) == "native"
    assert probed == [device]
    assert capsys.readouterr() == ("", "")


@every_fault
def test_a_broken_native_back_end_falls_back_with_one_warning(damage, reason, device, monkeypatch):
    break_native(monkeypatch, damage)
    instance = Problem(CASE, device)
    with pytest.warns(UserWarning, match=f"falls back .* on {device}.*{reason}") as seen:
        for _ in range(2):
            results = instance.solve()
            tapconv.set_conv_backend("auto")
    assert sum("tapconv" in str(warning.message) for warning in seen) == 1
    assert tapconv.conv_backend(device) == "pytorch"
    assert results.output.device.type == device
    instance.check(results)


@every_fault
def test_asking_for_a_broken_native_back_end_raises(damage, reason, device, monkeypatch):
    break_native(monkeypatch, damage)
    monkeypatch.setenv("SPARSE_CONV_BACKEND", "native")
    instance = Problem(CASE, device)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"does not work on {device}.*{reason}"):
            instance.solve()
    tapconv.set_conv_backend("pytorch")
    instance.check(instance.solve())


def test_threads_that_come_first_together_share_one_probe(monkeypatch):
    probes = []
    break_native(monkeypatch, lambda output: probes.append(None) or output)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert set(pool.map(tapconv.conv_backend, ["cpu"] * 8)) == {"native"}
    assert len(probes) == 1


LATE_USE = """
import atexit, threading, torch, tapconv

def use():
    x = tapconv.SparseTensor(torch.ones(2, 1), torch.tensor([[0, 0], [0, 1]]), (2,))
    layer = tapconv.nn.SubmanifoldConv1d(1, 1, 3)
    layer(x).features.sum().backward()
    print(tapconv.conv_backend("cpu"), layer.weight.grad.flatten().tolist())
"""


@pytest.mark.parametrize(
    "start",
    ["atexit.register(use)", "threading.Thread(target=lambda: (threading.main_thread().join(), use())).start()"],
    ids=["atexit", "thread"],
)
def test_first_use_after_the_main_thread_has_ended(start):
    process = subprocess.run([sys.executable, "-c", LATE_USE + start], capture_output=True, text=True, timeout=100)
    assert process.stdout == "native [1.0, 2.0, 1.0]\n", process.stderr


def test_the_probe_starts_no_thread(device, monkeypatch):
    monkeypatch.setattr("threading.Thread.start", None)  # Python 3.12 refuses new threads while it shuts down.
    assert tapconv.conv_backend(device) == "native"


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap, torch.func.functionalize])
def test_first_use_inside_a_function_transform(transform):
    def function(values):
        assert choice.choice_for(values.device)["conv"]
        return values.sum()

    transform(function)(torch.ones(2))


def test_first_use_among_fake_tensors():
    with FakeTensorMode():
        assert choice.choice_for(torch.device("cpu"))["conv"]


@pytest.mark.parametrize(
    ("device", "hip", "reason"),
    [("xpu:0", None, "only CPUs and NVIDIA"), ("cuda:0", "6.2", "only CPUs and NVIDIA"), ("cuda:0", None, "nvcc")],
)
def test_devices_that_the_build_does_not_serve_are_not_touched(device, hip, reason, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(_core, "cuda_architectures", list)
    monkeypatch.setattr(choice, "_probe", None)
    with pytest.warns(UserWarning, match=reason):
        assert not choice.choice_for(torch.device(device))["conv"]


def test_lack_of_memory_is_no_verdict(monkeypatch):
    def exhaust(output):
        raise torch.cuda.OutOfMemoryError("full")

    with monkeypatch.context() as patch, pytest.raises(torch.cuda.OutOfMemoryError):
        break_native(patch, exhaust)
        tapconv.conv_backend("cpu")
    assert tapconv.conv_backend("cpu") == "native"


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "surroundings",
    [
        lambda device: torch.autocast(device, torch.bfloat16),
        lambda device: torch.inference_mode(),
        lambda device: native.force("no such kernel", 3),
        lambda device: torch.device("meta"),
        lambda device: default_dtype(torch.float64),
    ],
    ids=["autocast", "inference_mode", "force", "default_device", "default_dtype"],
)
def test_the_probe_ignores_its_surroundings_and_draws_no_random_numbers(surroundings, device):
    def generator_states():
        return torch.cat([torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == "cuda" else [])])

    before = generator_states()
    with surroundings(device):
        forced = native._forced
        assert tapconv.conv_backend(device) == "native"
        assert native._forced == forced
    assert torch.equal(generator_states(), before)


@on_gpu
def test_first_cuda_use_where_waiting_is_an_error():
    instance = Problem(CASE, "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        output = instance.convolve(*instance.operands[:3])
        assert torch.cuda.get_sync_debug_mode() == 2
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert tapconv.conv_backend("cuda") == "native"
    assert torch.equal(output.double(), instance.expected.output)


@on_gpu
def test_first_cuda_use_inside_a_capture():
    instance = Problem(CASE, "cuda")
    tapconv.set_debug(True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = instance.convolve(*instance.operands[:3])
    graph.replay()
    assert not choice._faults
    assert torch.equal(output.double(), instance.expected.output)
    assert tapconv.conv_backend("cuda") == "native"


def test_a_change_reaches_old_sites_but_not_a_pending_backward_pass(device):
    instance = Problem(Case(200, 8, 8, stride=2), device)
    features, weight, bias, output_grad = instance.operands
    x = instance.tensor(features.requires_grad_())
    for first, second in ("native", "pytorch"), ("pytorch", "native"):
        tapconv.set_conv_backend(first)
        assert isinstance(x.sites._submanifold_map((3, 3, 3), (1, 1, 1)), _core.Map) == (first == "native")
        y, pooled = instance.apply(x, weight, bias), F.global_max_pool(x)
        tapconv.set_conv_backend(second)
        assert torch.equal(
            torch.autograd.grad(y.features, features, output_grad)[0], instance.expected.input_grad.float()
        )
        assert torch.autograd.grad(pooled.sum(), features)[0].sum() == pooled.numel()


def test_operations_that_a_back_end_lacks_fall_back_one_by_one(device, monkeypatch):
    tapconv.conv_backend(device)
    tapconv.set_conv_backend("auto")
    monkeypatch.setattr(_core, "supports", lambda _, name: name.startswith(("conv", "submanifold_map")))
    for name in "reached_levels", "reduce", "reduce_grad", "conv", "conv_grads":
        monkeypatch.setattr(_core, name, mock.Mock(wraps=getattr(_core, name)))
    instance = Problem(Case(200, 8, 8, stride=2), device)
    instance.check(instance.solve())
    x = instance.tensor(instance.operands.features.double().requires_grad_())
    F.avg_pool(x, 2, padding=1).features.sum().backward()
    assert x.features.grad.sum().item() == pytest.approx(8 * len(F.avg_pool(x, 2, padding=1)))

    def devices(function):
        return {value.device.type for call in function.call_args_list for value in call.args if torch.is_tensor(value)}

    assert devices(_core.conv) == devices(_core.conv_grads) == {device}
    assert devices(_core.reached_levels) == devices(_core.reduce) == devices(_core.reduce_grad) == {"meta"}


def test_debug_prints_each_plan(device, capfd):
    instance = Problem(CASE, device)
    for enabled in True, False:
        tapconv.set_debug(enabled)
        instance.solve()
        assert (("sm" if device == "cuda" else native.kernel_names("cpu")[0]) in capfd.readouterr().err) == enabled


@pytest.mark.parametrize(
    ("value", "backend"),
    [("pytorch", "pytorch"), *((name, "native") for name in ["", "auto", "flex_gemm", "spconv", "torchsparse"])],
)
def test_the_environment_is_read_at_first_use_and_a_setter_overrides_it(value, backend, monkeypatch):
    monkeypatch.setenv("SPARSE_CONV_BACKEND", value)
    assert tapconv.conv_backend("cpu") == backend
    for name in "pytorch", "native":
        tapconv.set_conv_backend(name)
        assert tapconv.conv_backend("cpu") == name
    tapconv.set_conv_backend(None)
    assert tapconv.conv_backend("cpu") == backend


def test_unknown_names(monkeypatch):
    monkeypatch.setenv("SPARSE_CONV_BACKEND", "abacus")
    with pytest.warns(UserWarning, match="ignores SPARSE_CONV_BACKEND=abacus"):
        assert tapconv.conv_backend("cpu") == "native"
    with pytest.raises(ValueError, match="auto, native, pytorch, not 'abacus'"):
        tapconv.set_conv_backend("abacus")
    with pytest.raises(ValueError, match="sdpa, flash_attn"):
        tapconv.set_attn_backend("abacus")


def test_the_sparse_attention_variable_comes_before_the_general_one(monkeypatch):
    for variable, name in (None, "sdpa"), ("ATTN_BACKEND", "xformers"), ("SPARSE_ATTN_BACKEND", "flash_attn"):
        if variable:
            monkeypatch.setenv(variable, name)
        tapconv.set_attn_backend(None)
        assert _settings.attn_backend.get() == name


def test_debug_checks_unchecked_sites_and_names_the_back_end(device, monkeypatch, capsys):
    monkeypatch.setenv("SPARSE_DEBUG", "1")
    coords = torch.tensor([[0, 9]], device=device)
    with pytest.raises(ValueError, match="position 9 on axis 0"):
        tapconv.Sites(coords, (4,), check=False)
    assert f"{coords.device} uses the native back end" in capsys.readouterr().err
    tapconv.set_debug(False)
    assert len(tapconv.Sites(coords, (4,), check=False)) == 1


def test_info_gives_the_back_end_and_the_reason(monkeypatch, capsys):
    break_native(monkeypatch, fail)
    info.show()
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("Back end, cpu"))
    assert line.split()[3] == "pytorch"
    assert "no kernel image is available" in line
