"""Runs the Metal back end: on a Mac's GPU if there is one, and otherwise in emulation, where the CPU stands for it."""

import pytest
import torch

pytest.register_assert_rewrite("problems")

import tapconv  # noqa: E402
from emulation.compiler import SANITIZERS  # noqa: E402
from emulation.emulator import Emulator  # noqa: E402
from metal_support import DEVICE, forget_kernels  # noqa: E402
from tapconv._backends.metal import launch  # noqa: E402
from tapconv._ops.conv import conv, conv_grads  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--sanitizer", choices=SANITIZERS, default="address", help="what watches the emulated kernels")
    parser.addoption("--cases", type=int, default=40, help="how many random layers to try")
    parser.addoption("--all", action="store_true", help="also run the tests that are marked `long`")


def pytest_configure(config):
    config.addinivalue_line("markers", "long: runs only with --all")
    torch.set_num_threads(1)


def pytest_report_header(config):
    return f"Metal on {DEVICE}" + (f", emulated under the {config.getoption('sanitizer')} sanitizer" * (DEVICE == "cpu"))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("all"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]


@pytest.fixture(scope="session", autouse=True)
def emulator(request):
    """None on a Mac."""
    if DEVICE != "cpu":
        yield None
        return
    emulator = Emulator(request.config.getoption("sanitizer"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "DEVICE_TYPE", "cpu")
        patch.setattr(torch.mps, "compile_shader", emulator.compile_shader, raising=False)
        patch.setattr(torch.mps, "synchronize", lambda: None)
        yield emulator
    emulator.close()


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture(autouse=True)
def no_silent_fallback(monkeypatch):
    """A test would pass on the fallback too. So a failed trial raises, and so does a layer that misses the kernels."""

    def refusing(fallback, layer_index):
        def run(*arguments):
            features, layer = arguments[0], arguments[layer_index]
            is_depthwise = layer.groups == features.shape[1] > 1
            assert is_depthwise or features.dtype is torch.float64 or tapconv._settings.conv_backend.get() != "native"
            return fallback(*arguments)

        return run

    monkeypatch.setattr(conv, "_pytorch", refusing(conv._pytorch, 4))
    monkeypatch.setattr(conv_grads, "_pytorch", refusing(conv_grads._pytorch, 3))
    tapconv.set_conv_backend("native")
    torch.manual_seed(0)
    yield
    tapconv.set_conv_backend(None)


@pytest.fixture
def first_use(monkeypatch):
    """As in a new process: nothing has been compiled or tried. What was is back after the test."""
    forget_kernels(monkeypatch)
