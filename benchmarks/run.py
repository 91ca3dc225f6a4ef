"""One run of the benchmark: every case on every library, saved as it goes."""

import importlib
import importlib.util
import json
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks import report
from benchmarks.cases import Case, Problem, Workloads
from benchmarks.libraries import PEERS, Library, Tapconv
from benchmarks.measure import measure
from benchmarks.startup import measure_startup
from tapconv._measure import PRECISIONS, device_name


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: str
    training: bool
    peers: Sequence[str]
    kernel: str
    output: Path


class Run:
    def __init__(self, workloads: Workloads, settings: Settings) -> None:
        self._workloads = workloads
        self._settings = settings
        self._precision = PRECISIONS[settings.dtype]
        comparable = settings.device.type == "cuda" and settings.dtype == "fp16"
        self._recorded = (workloads.recorded() if comparable else None) or {"device": None, "submanifold": {}}
        self._start = time.perf_counter()
        self.results: report.Results = {"setup": self._setup(), "cases": {}, "notes": []}

    def measure(self, cases: dict[str, Case]) -> None:
        self.results["startup"] = measure_startup(self._settings.device, self._precision.dtype)
        libraries = self._importable_libraries()
        for index, (name, case) in enumerate(cases.items(), 1):
            self._say(f"{name} ({index} of {len(cases)})")
            self.results["cases"][name] = self._measure_case(name, case, libraries)
            self._save()
        self._plot()

    def passed(self) -> bool:
        return all(case["measured"]["tapconv"]["correct"] for case in self.results["cases"].values())

    def _setup(self) -> dict[str, Any]:
        return {
            "device": device_name(self._settings.device),
            "dtype": self._settings.dtype,
            "kernel": self._settings.kernel,
            "threads": torch.get_num_threads(),
            "torch": torch.__version__,
            "recorded_device": self._recorded["device"],
        }

    def _importable_libraries(self) -> dict[str, type[Library]]:
        libraries: dict[str, type[Library]] = {"tapconv": Tapconv}
        for name in self._settings.peers:
            try:
                importlib.import_module(PEERS[name].module)
                libraries[name] = PEERS[name]
            except Exception as error:  # A broken installation can raise anything.
                self._note(f"{name} was left out: {error!r}")
        return libraries

    def _measure_case(self, name: str, case: Case, libraries: dict[str, type[Library]]) -> dict[str, Any]:
        problem = self._workloads.problem(case, self._settings.device, self._precision)
        expected = problem.expected(self._settings.training)
        pairs = Tapconv(problem).count_pairs()
        measured = {}
        for library, adapter in libraries.items():
            figures = measured[library] = self._measure_library(f"{library} on {name}", adapter, problem, expected)
            if "forward_ms" in figures:
                figures["forward_tflops"] = 2 * pairs * case.c_in * case.c_out / figures["forward_ms"] / 1e9
                times = (f"{title} {figures[key]:.3f}" for key, title in report.TIMES.items() if key in figures)
                self._say(f"  {library}: {', '.join(times)} ms")
        recorded = self._recorded["submanifold"].get(name, {})
        return {
            **case._asdict(),
            "rows": len(problem.coords),
            "pairs": pairs,
            "measured": measured,
            "recorded": {peer: recorded[peer] for peer in PEERS if peer in recorded},
        }

    def _measure_library(
        self, label: str, adapter: type[Library], problem: Problem, expected: Sequence[torch.Tensor]
    ) -> dict[str, Any]:
        try:
            figures = measure(adapter(problem), expected, self._settings.training)
        except Exception as error:  # One failure should not cost the rest of a long run.
            self._note(f"{label} failed: {error!r}")
            return {"failure": repr(error), "correct": False}
        errors, tolerance = figures["errors"], self._precision.tolerance
        wrong = [name for name in errors if not errors[name] <= tolerance]  # NaN too
        for name in wrong:
            self._note(f"{label}: the error of {name} is {errors[name]:.1e}, above {tolerance:.0e}")
        return figures | {"correct": not wrong}

    def _save(self) -> None:
        self.results["speedups"] = {source: report.comparison(self.results, source) for source in report.SOURCES}
        (self._settings.output / "results.json").write_text(json.dumps(self.results, indent=1))
        (self._settings.output / "results.md").write_text(report.markdown(self.results))

    def _plot(self) -> None:
        if importlib.util.find_spec("matplotlib") is None:
            self._say("No plot was drawn, because matplotlib is not installed.")
            return
        importlib.import_module("benchmarks.plot").plot(self.results, self._settings.output / "speedups.png")

    def _note(self, message: str) -> None:
        self.results["notes"].append(message)
        self._say(message)

    def _say(self, message: str) -> None:
        print(f"[{time.perf_counter() - self._start:5.1f} s] {message}", file=sys.stderr, flush=True)
