"""When a build takes nvcc from NVIDIA's Python packages."""

import subprocess
import sys

import pytest

import nvidia_compiler
from nvidia_compiler import requirements

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA is built only on Linux")
REQUIREMENT = nvidia_compiler._toolkit()


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Takes the CUDA version of its driver. It has no nvcc."""

    def set_up(driver):
        monkeypatch.setenv("PATH", str(tmp_path))
        for name in "CMAKE_ARGS", "CUDACXX", "CUDA_PATH", "SKBUILD_CMAKE_ARGS", "SKBUILD_CMAKE_DEFINE":
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(nvidia_compiler, "driver_version", lambda: driver)

    return set_up


@pytest.mark.parametrize(
    ("driver", "option", "takes"),
    [
        (None, "AUTO", False),
        (None, "ON", True),
        (13_000, "AUTO", True),
        (13_020, "ON", True),
        (14_000, "AUTO", True),
        (13_020, "OFF", False),
        (12_080, "OFF", False),
    ],
)
def test_the_driver_and_the_option_decide(driver, option, takes, machine, monkeypatch):
    machine(driver)
    expected = [REQUIREMENT] * takes
    assert requirements({"cmake.define.TAPCONV_CUDA": option}) == expected
    assert requirements({"cmake.args": ["-GNinja", f"-DTAPCONV_CUDA:STRING={option}"]}) == expected
    monkeypatch.setenv("CMAKE_ARGS", f"-DTAPCONV_CUDA_ARCHITECTURES=80 -DTAPCONV_CUDA={option.lower()}")
    assert requirements() == expected


@pytest.mark.parametrize(("glibc", "toolkit"), [("2.9", "13.0"), ("2.41", "13.0"), ("2.42", "13.2"), ("3.0", "13.2")])
def test_a_new_glibc_takes_a_later_toolkit(glibc, toolkit, machine, monkeypatch):
    machine(13_000)
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", glibc))
    assert requirements() == [f"cuda-toolkit[nvcc,cccl]=={toolkit}.*"]


def test_an_old_driver_is_named(machine, capsys):
    machine(12_080)
    assert requirements() == []
    assert "only up to CUDA 12.8" in capsys.readouterr().err
    with pytest.raises(SystemExit, match=r"only up to CUDA 12\.8.*Install a CUDA 12 toolkit"):
        requirements({"cmake.define.TAPCONV_CUDA": "ON"})


@pytest.mark.parametrize(("variable", "value"), [("PATH", "bin"), ("CUDACXX", "bin/nvcc"), ("CUDA_PATH", "")])
def test_the_machines_own_nvcc_comes_first(variable, value, machine, monkeypatch, tmp_path):
    machine(13_000)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch(0o755)
    assert requirements() == [REQUIREMENT]
    monkeypatch.setenv(variable, str(tmp_path / value))
    assert requirements() == []


def test_the_driver_is_asked(tmp_path):
    driver = 'extern "C" int cuDriverGetVersion(int* version) { *version = 13010; return 0; }'
    build = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=driver, text=True, check=True)
    environment = {"PATH": str(tmp_path), "LD_LIBRARY_PATH": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, nvidia_compiler.__file__], env=environment, text=True)
    assert printed == f"{REQUIREMENT}\n"
