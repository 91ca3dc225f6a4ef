import pytest
import torch

pytest.register_assert_rewrite("problems")

from problems import DEVICES  # noqa: E402
from tapconv.backends import native  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, default=200, help="how many random calls test_properties.py makes")


def pytest_configure():
    # The reference is thousands of small operations, and on a busy machine each would wait for its slowest thread.
    # The tests of threading ask for more.
    torch.set_num_threads(1)


def pytest_report_header():
    return [f"tapconv kernels on {device}: {' '.join(native.kernel_names(device))}" for device in DEVICES]


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
