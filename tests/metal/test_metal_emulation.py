"""The emulation finds the faults that it is there to find, when they are planted in the shipped kernels."""

import pytest

from emulation.emulator import KernelFault
from metal_support import check_exactly, edit_kernels, only_emulated
from problems import Case
from tapconv._backends.metal import guard, launch

pytestmark = only_emulated
BARRIERS = [
    pytest.param(path.name, line, id=f"{path.name}:{number}")
    for path in sorted(launch.KERNELS.iterdir())
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if "_barrier(" in line
]
SKIP = "if (product.masked && !slab_masks"
READ = "source >= 0 ? count : 0"
MEMORY = "threadgroup float memory[kMemoryFloats];"
START = "const int tiles ="


@pytest.fixture
def run_with(first_use, monkeypatch, tmp_path):
    """Runs an ordinary test's layer with one edit to the kernels. The guard would only repeat the work."""

    def run(file, old, new):
        edit_kernels(monkeypatch, tmp_path, file, old, new)
        monkeypatch.setattr(guard, "admits", lambda *_: True)
        check_exactly(Case(150, 40, 70, (3, 3)), "fp32", "masked_split_k")

    return run


@pytest.mark.under("thread")
@pytest.mark.parametrize(("file", "line"), BARRIERS)
def test_every_barrier_is_missed(file, line, run_with):
    with pytest.raises(KernelFault, match="ThreadSanitizer: data race"):
        run_with(file, line, "")


@pytest.mark.under("thread")
@pytest.mark.parametrize(
    ("file", "old", "new", "complaint"),
    [
        ("features.metal", SKIP, "if (simd == 1) continue; " + SKIP, "divergent barrier"),
        ("features.metal", "(tile, a, b, extent, simd)", "(tile, a, b, extent, index % 4)", "divergent simdgroup"),
        ("features.metal", MEMORY, "threadgroup float memory[9000];", "too much threadgroup memory"),
        ("sums.metal", "  output[at] =", "  output[at % 129] =", "data race"),
    ],
    ids=["barrier that some skip", "lanes apart", "memory too large", "race between threadgroups"],
)
def test_faults_of_threads(file, old, new, complaint, run_with):
    with pytest.raises(KernelFault, match=complaint):
        run_with(file, old, new)


@pytest.mark.under("thread")
def test_unwritten_threadgroup_memory_is_nan(run_with):
    with pytest.raises(AssertionError, match=r"[1-9]\d* of them NaN"):
        run_with("tile.h", "from[start + i] : Element(0.0f)", "from[start + i] : to[i]")


@pytest.mark.under("address")
@pytest.mark.parametrize(
    ("old", "new"),
    [(READ, "count"), (MEMORY, "threadgroup float memory[kMemoryFloats - 8];")],
    ids=["row -1", "memory"],
)
def test_faults_of_addresses(old, new, run_with):
    with pytest.raises(KernelFault, match="AddressSanitizer"):
        run_with("features.metal", old, new)


@pytest.mark.under("thread")
@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("threadgroup Element* b =", "device Element* b =", "address space"),
        ("threadgroup Element* b =", "Element* b =", "address space"),
        (START, "const double x = 1; " + START, "double"),
        (START, "if (int x = 0; x) return; " + START, r"C\+\+17"),
        (START, "int fragment; " + START, "keyword of Metal"),
        (START, "// 8 \N{MULTIPLICATION SIGN} 8\n" + START, "ascii"),
        ("[[thread_index_in_threadgroup]]", "[[thread_index_in_group]]", "unknown attribute"),
    ],
    ids=["wrong space", "no space", "double", "C++17", "keyword", "not ASCII", "attribute"],
)
def test_what_metal_refuses(old, new, complaint, run_with):
    with pytest.raises((SyntaxError, UnicodeError), match=complaint):
        run_with("features.metal", old, new)
