import pytest
import torch

pytest.register_assert_rewrite("problems")

from problems import DEVICES  # noqa: E402
from tapconv import read_points  # noqa: E402
from tapconv._backends import native  # noqa: E402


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


@pytest.fixture
def read(tmp_path):
    """Reads bytes as a scan file of the given name, and expects the given type."""

    def write_and_read(name, data, dtype="float32", **options):
        (tmp_path / name).write_bytes(data)
        points = read_points(tmp_path / name, **options)
        assert points.is_contiguous()
        assert points.numpy().dtype == dtype
        return points.numpy()

    return write_and_read


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
