"""`compat.install` and `tapconv exec`. Both change a process for good, so each test starts its own."""

import os
import subprocess
import sys
import textwrap
import types

import pytest

from tapconv import cli, compat


def run_python(folder, files, *arguments):
    """With `folder/site` standing for installed packages."""
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(source))
    path = os.pathsep.join([str(folder / "site"), *filter(None, sys.path)])
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)


def test_install_replaces_only_what_it_is_asked_to(tmp_path):
    files = {
        "site/spconv/__init__.py": "",
        "site/tileops/__init__.py": "genuine = True",
        "site/xformers/__init__.py": "",
        "site/xformers/ops/__init__.py": "from .fmha import attention\nfrom .tiled_matmul import tiled_matmul",
        "site/xformers/ops/fmha.py": "attention = 'genuine'",
        "site/xformers/ops/tiled_matmul.py": "raise SystemExit('not replaced')",
        "main.py": """
            import importlib.util, pytest, tapconv
            assert "site" in importlib.util.find_spec("spconv").origin
            tapconv.compat.install("spconv", "flex_gemm", "xformers")

            import spconv.pytorch.conv, cumm.tensorview, tileops, xformers.ops
            tapconv.compat.install("spconv")
            from spconv.utils import Point2VoxelCPU3d
            assert spconv.pytorch.SubMConv3d is tapconv.compat.spconv.pytorch.conv.SubMConv3d
            assert spconv.__version__ == "2.3.8" and spconv.constants.SPCONV_USE_DIRECT_TABLE
            assert tileops.genuine and xformers.ops.attention == "genuine"
            assert xformers.ops.tiled_matmul.__module__.startswith("tapconv.")

            import flex_gemm.ops.spconv.sparse_conv3d
            assert callable(flex_gemm.ops.spconv.sparse_conv3d)
            with pytest.raises(ImportError, match="does not offer spconv.pytorch.quantization"):
                import spconv.pytorch.quantization
            with pytest.raises(AttributeError, match="does not offer cumm.tensorview.zeros"):
                cumm.tensorview.zeros
            with pytest.raises(ImportError):
                from spconv.utils import VoxelGeneratorV2
        """,
    }
    result = run_python(tmp_path, files, "main.py")
    assert result.returncode == 0, result.stderr


def test_exec_reaches_workers_and_keeps_arguments_and_status(tmp_path):
    files = {
        "site/sitecustomize.py": "import os; os.environ['CUSTOMIZED'] = str(os.getpid())",
        "program/main.py": """
            import multiprocessing, os, sys

            def work():
                assert "torch" not in sys.modules and os.environ["CUSTOMIZED"] == str(os.getpid())
                import flex_gemm, mx_driving._C, spconv, tileops.ops, xformers.ops.tiled_matmul
                return spconv.__name__, xformers.ops.tiled_matmul.__module__

            if __name__ == "__main__":
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    print(*pool.apply(work), *sys.argv)
                sys.exit(7)
        """,
    }
    result = run_python(tmp_path, files, "-m", "tapconv.cli", "exec", "program/main.py", "-m", "--", "--only")
    assert result.returncode == 7, result.stderr
    modules = ["tapconv.compat.spconv", "tapconv.compat.xformers.ops.tiled_matmul"]
    assert result.stdout.split() == [*modules, "program/main.py", "-m", "--", "--only"]


def test_exec_takes_a_module_and_a_choice(monkeypatch, capsys):
    calls = []
    monkeypatch.setattr(os, "execve", lambda *call: calls.append(call))
    cli.main(["exec", "--only", "spconv", "--only", "tileops", "-m", "pytest", "-q"])
    [(_, command, environment)] = calls
    assert command == [sys.executable, "-m", "pytest", "-q"] and environment["TAPCONV_COMPAT"] == "spconv,tileops"
    assert cli.main(["exec"]) == 1 and "needs a script" in capsys.readouterr().err


def test_install_refuses_what_it_cannot_do(monkeypatch):
    finders = list(sys.meta_path)
    with pytest.raises(ValueError, match="no adapter for 'fvdb'"):
        compat.install("spconv", "fvdb")
    with pytest.raises(ValueError, match="only one of torchsparse1 and torchsparse2"):
        compat.install("torchsparse1", "torchsparse2")
    monkeypatch.setitem(sys.modules, "cumm", types.ModuleType("cumm"))
    with pytest.raises(RuntimeError, match="cumm has already been imported"):
        compat.install("spconv")
    assert sys.meta_path == finders


def test_versions_and_stand_ins(tmp_path):
    files = {
        "site/flash_attn/__init__.py": "genuine = True",
        "main.py": """
            import importlib, importlib.metadata as metadata, pytest, tapconv
            tapconv.compat.install()
            with pytest.raises(ImportError, match="set TAPCONV_TORCHSPARSE to 1 or 2"):
                import torchsparse
            tapconv.compat.install("torchsparse1")
            with pytest.raises(ValueError, match="only one of"):
                tapconv.compat.install("torchsparse2")

            for name in "spconv", "cumm", "MinkowskiEngine", "torchsparse":
                assert metadata.version(name) == importlib.import_module(name).__version__
            assert metadata.version("torchsparse") == "1.4.0"
            assert importlib.import_module("flash_attn").genuine
        """,
    }
    result = run_python(tmp_path, files, "main.py")
    assert result.returncode == 0, result.stderr
