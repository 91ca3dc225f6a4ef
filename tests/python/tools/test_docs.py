"""The code in the README and the manual."""

import functools
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[3]


def blocks(page, language):
    """Each block's code, after as many empty lines as make a traceback give the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in found]


def pages_with(language):
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    return pytest.mark.parametrize("page", [page for page in pages if blocks(page, language)], ids=lambda p: p.stem)


def run_page(page, folder):
    os.chdir(folder)
    torch.set_num_threads(1)
    # This traces as the default does, which would go on to run a C++ compiler for a minute.
    torch.compile = functools.partial(torch.compile, backend="aot_eager")
    torch.rand(1000, 4).numpy().tofile("scan.bin")
    names = {"__name__": page.stem}
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), names)


@pages_with("python")
def test_a_pages_python_runs_from_top_to_bottom(page, tmp_path):
    if page.stem == "compile" and torch.__version__ < "2.11":
        pytest.skip("older tracers cannot follow the sparse layers")
    # Some pages change their process for good. A fork server gives each its own, and imports PyTorch only once.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "torch"])
    with ProcessPoolExecutor(1, context) as process:
        process.submit(run_page, page, tmp_path).result()


@pages_with("cpp")
def test_a_pages_cpp_is_quoted_from_the_example(page):
    """`scripts/test-install cmake` builds and runs those."""
    example = {line.strip() for file in ROOT.glob("examples/cpp/*.cpp") for line in file.read_text().splitlines()}
    quoted = {line.strip() for block in blocks(page, "cpp") for line in block.splitlines()}
    assert not quoted - example
