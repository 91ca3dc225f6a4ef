"""Runs the Metal back end: on a Mac's GPU if there is one, and otherwise in emulation, where the CPU stands for it."""

import pytest
import torch

pytest.register_assert_rewrite("problems")

import problems  # noqa: E402
import tapconv  # noqa: E402
from emulation.compiler import SANITIZERS  # noqa: E402
from emulation.emulator import Emulator  # noqa: E402
from metal_support import DEVICE, EMULATED, forget_kernels  # noqa: E402
from tapconv import _settings  # noqa: E402
from tapconv._backends.metal import launch  # noqa: E402
from tapconv._ops.conv import conv, conv_grads  # noqa: E402

# For the borrowed tests, before any is imported.
# Metal has one family of kernels, whatever the CPU that stands for it has.
problems.DEVICES, problems.KERNELS, problems.FAMILIES = ["cpu"], [("cpu", "")], [("cpu", "")]


def pytest_addoption(parser):
    parser.addoption("--sanitizer", choices=SANITIZERS, default="address", help="what watches the emulated kernels")
    parser.addoption("--all", action="store_true", help="also run the tests that are marked `long`")


def pytest_configure(config):
    config.addinivalue_line("markers", "long: runs only with --all")
    config.addinivalue_line("markers", "under(sanitizer): in emulation, runs with only that one")
    torch.set_num_threads(1)


def pytest_report_header(config):
    return f"Metal: emulated, under the {config.getoption('sanitizer')} sanitizer" if EMULATED else "Metal: on the GPU"


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        # On Metal the first of these is fp32 again, and the second does not exist.
        if hasattr(item, "callspec") and item.callspec.params.get("precision") in ("tf32", "fp64"):
            return False
        if EMULATED and (under := item.get_closest_marker("under")) and under.args[0] != config.getoption("sanitizer"):
            return False
        return config.getoption("all") or not item.get_closest_marker("long")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture(scope="session", autouse=True)
def emulator(request):
    """None on a Mac."""
    if not EMULATED:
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
def _no_silent_fallback(monkeypatch):
    """The fallback would pass these tests too. So a failed trial raises, as does a layer that misses the kernels."""

    def watch(operation, place_of_layer):
        def run(*arguments):
            features, layer = arguments[0], arguments[place_of_layer]
            has_no_kernel = layer.groups == features.shape[1] > 1 or features.dtype is torch.float64
            assert has_no_kernel or _settings.conv_backend.get() != "native", f"{operation.name} fell back"
            return fallback(*arguments)

        fallback = operation._pytorch
        monkeypatch.setattr(operation, "_pytorch", run)

    watch(conv, 4)
    watch(conv_grads, 3)
    tapconv.set_conv_backend("native")
    torch.manual_seed(0)
    yield
    tapconv.set_conv_backend(None)


@pytest.fixture
def first_use(monkeypatch):
    """As in a new process, nothing has been compiled or tried. What had been is back after the test."""
    forget_kernels(monkeypatch)
