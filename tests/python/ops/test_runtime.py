"""Living beside PyTorch: its versions, threads and switches, and the start, fork and end of a process."""

import concurrent.futures
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import tapconv
from problems import PRECISIONS, Case, assert_same_bits, check_case, differentiate, problem, tf32
from tapconv import _core
from tapconv._backends import native


@pytest.fixture
def older_pytorch():
    """Tensors cross by `data_ptr()`, memory comes from `torch.empty`, and the threads are the library's own."""
    _core.use_c_interfaces(False)
    yield
    _core.use_c_interfaces(True)


@pytest.fixture
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("older_pytorch")
@pytest.mark.parametrize("precision", PRECISIONS)
def test_without_the_c_interfaces(precision, device):
    check_case(Case(2000, 16, 24, distinct=1900), device, precision)


@pytest.mark.parametrize("c_interfaces", [True, False])
def test_converter_refuses_what_it_cannot_view(c_interfaces, older_pytorch, device):
    _core.use_c_interfaces(c_interfaces)
    rows, total = torch.ones(3, 4, device=device), torch.empty(4, device=device)
    with pytest.raises(TypeError, match="output_grad must be a tensor, not list"):
        _core.conv_bias_grad(rows.tolist(), total)
    with pytest.raises(ValueError, match="output_grad must be contiguous"):
        _core.conv_bias_grad(rows.T, total)
    with pytest.raises(ValueError, match=r"not torch\.bool"):
        _core.conv_bias_grad(rows.bool(), total)
    _core.conv_bias_grad(rows[1:], total)
    assert total.tolist() == [2] * 4


@pytest.mark.usefixtures("restore_threads")
@pytest.mark.parametrize("c_interfaces", [True, False])
def test_thread_count_does_not_change_the_bits(c_interfaces, older_pytorch):
    _core.use_c_interfaces(c_interfaces)
    instance = problem(Case(20_000, 16, 16, distinct=19_000), "cpu", torch.float32)
    torch.set_num_threads(1)
    alone = instance.solve()
    torch.set_num_threads(3)
    assert_same_bits(instance.solve(), alone)


def test_python_threads_share_sites(device):
    instance = problem(Case(3000, 16, 16), device, None)
    x = instance.tensor()

    def convolve(features, weight, bias):
        return tapconv.functional.submanifold_conv(x.with_features(features), weight, bias).features

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for results in pool.map(differentiate, [convolve] * 12, [instance.operands] * 12):
            instance.check(results)


@pytest.mark.parametrize("allowed", [True, False])
def test_tf32_follows_the_old_switch(allowed):
    with tf32(allowed):
        assert native.matmul_options(torch.float32)[0] is allowed


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs PyTorch 2.9")
@pytest.mark.parametrize(("setting", "allowed"), [("tf32", True), ("ieee", False)])
def test_tf32_follows_the_new_switch(setting, allowed):
    with tf32(not allowed):
        torch.backends.cuda.matmul.fp32_precision = setting
        assert native.matmul_options(torch.float32)[0] is allowed


def test_public_names():
    assert all(hasattr(tapconv, name) for name in tapconv.__all__)
    with pytest.raises(AttributeError, match="no attribute 'conv'"):
        _ = tapconv.conv


def run_python(script):
    """Returns what a fresh interpreter prints, which must end well and without a word on stderr."""
    environment = {**os.environ, "PYTHONPATH": str(Path(tapconv.__file__).parents[1])}
    # PyTorch 2.4 warns of its own call to `torch.load` whenever a tensor is unpickled.
    ignored = "-Wignore::DeprecationWarning", "-Wignore::FutureWarning:torch.storage"
    command = [sys.executable, *ignored, "-c", textwrap.dedent(script)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_a_process_from_import_through_fork_to_exit():
    """One script, since each interpreter takes seconds to import PyTorch."""
    output = run_python(
        """
        import multiprocessing, pickle, sys
        import torch, tapconv

        assert not torch.cuda.is_initialized() and "tapconv.scans" not in sys.modules

        # Large enough for the library to use threads, but not for PyTorch, whose own would hang in a child.
        torch.set_num_threads(2)
        coords = torch.nn.functional.pad(torch.arange(8000).view(-1, 1), (1, 0))
        features, weight = torch.randn(8000, 64), torch.randn(64, 3, 64)

        def convolve():
            return tapconv.functional.submanifold_conv(tapconv.SparseTensor(features, coords, (8000,)), weight)

        def pickled(_):
            return pickle.dumps(convolve())

        expected = convolve()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            for result in pool.map_async(pickled, range(2)).get(timeout=60):
                assert torch.equal(pickle.loads(result).features, expected.features)

        # Maps from both allocators are still alive when the interpreter ends.
        tapconv._core.use_c_interfaces(False)
        sys.survivors = [expected, convolve()]
        """
    )
    assert output == ""
