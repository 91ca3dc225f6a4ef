"""Compiles a Metal library for the host, as C++ for OpenCL, into a program that serves its launches."""

import hashlib
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
CACHE = HERE.parents[2] / "build" / "metal"
CLANG = os.environ.get("CLANG", "clang++-19")
SANITIZERS = {
    "address": ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "thread": ["-fsanitize=thread"],
}
# Metal has no double and no mutable globals. Nor has it generic pointers, but clang cannot copy a struct without them.
AS_METAL = [
    *("-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "-isystem", str(HERE)),
    *("-Xclang", "-cl-ext=-all,+cl_khr_fp16,+__opencl_c_generic_address_space"),
    *("-Wall", "-Werror", "-Wimplicit-float-conversion", "-Wpre-c++17-compat", "-Wno-pass-failed"),
    "-Wno-unused-const-variable",
]
BUILT_INS = {
    "threadgroup_position_in_grid": "group",
    "thread_index_in_threadgroup": "index",
    "simdgroup_index_in_threadgroup": "index / 32",
}


class Parameter(NamedTuple):
    type: str
    attribute: str | None

    @property
    def is_written(self) -> bool:
        return self.type.startswith("device ")


def kernels_in(source: str) -> dict[str, list[Parameter]]:
    def parameter(text: str) -> Parameter:
        parts = re.fullmatch(r"\s*(.*?)\s*\b\w+\s*(?:\[\[(\w+)\]\])?\s*", text, re.DOTALL)
        assert parts, text
        return Parameter(parts[1], parts[2])

    signatures = re.findall(r"^kernel void (\w+)\(([^)]*)\)", re.sub("//.*", "", source), re.MULTILINE)
    return {name: list(map(parameter, parameters.split(","))) for name, parameters in signatures}


def program_for(source: str, sanitizer: str) -> Path:
    """Raises SyntaxError for what Metal should refuse, as PyTorch does."""
    if not source.isascii():
        raise SyntaxError("the source is not ASCII")
    source += _entry(kernels_in(source))
    runner = _cached("runner", lambda to: _run(CLANG, "-O2", "-std=c++20", "-c", HERE / "runner.cpp", "-o", to))

    def build(to: Path) -> None:
        library, compiled, flags = to.with_name("library.metal"), to.with_name("library.o"), SANITIZERS[sanitizer]
        library.write_text(source)
        tree = _run(CLANG, *AS_METAL, library, "-fsyntax-only", "-Xclang", "-ast-print")
        if bare := re.search(r"__generic [^;(){]*[*&]", tree):
            raise SyntaxError(f"'{bare[0]}' lacks an address space")
        _run(CLANG, "-O1", "-g1", "-fno-strict-aliasing", *flags, *AS_METAL, library, "-c", "-o", compiled)
        if sanitizer == "thread":  # The runner measures and poisons this section. Red zones would be in the way.
            _run("objcopy", "--rename-section", ".bss=threadgroup_memory", compiled)
        _run(CLANG, *flags, "--rtlib=compiler-rt", "--unwindlib=libgcc", compiled, runner, "-o", to)

    return _cached(sanitizer + source, build)


def _entry(kernels: dict[str, list[Parameter]]) -> str:
    """Buffers bind by position, as PyTorch binds them."""

    def argument(place: int, parameter: Parameter) -> str:
        if parameter.attribute:
            return BUILT_INS.get(parameter.attribute, "0")
        pointer = f"({parameter.type[:-1]}*)buffers[{place}]"
        return f"*{pointer}" if parameter.type.endswith("&") else pointer

    calls = "".join(
        f"  if (which == {which}) {name}({', '.join(argument(*pair) for pair in enumerate(parameters))});\n"
        for which, (name, parameters) in enumerate(kernels.items())
    )
    signature = 'extern "C" void emulated_entry(ulong which, const device ulong* buffers, uint group, uint index)'
    return f"{signature} {{\n{calls}}}\n"


def _cached(key: str, build: Callable[[Path], object]) -> Path:
    """Several processes may build the same file at once, so each works in a folder of its own."""
    tools = "".join((HERE / name).read_text() for name in ("compiler.py", "metal_stdlib", "runner.cpp"))
    path = CACHE / hashlib.sha256((CLANG + tools + key).encode()).hexdigest()[:24]
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            build(built := Path(folder) / "built")
            built.replace(path)
    return path


def _run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise SyntaxError(done.stderr)
    return done.stdout
