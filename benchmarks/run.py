"""One run of the benchmark: every case on every library, saved as it goes."""

import functools
import importlib
import importlib.util
import json
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks import report
from benchmarks.cases import Case, Workloads
from benchmarks.libraries import PEERS, Library, PlainTorch, Tapconv
from benchmarks.measure import Figures, Layer, infer, measure_layer, measure_network, measure_passes
from benchmarks.model import Model
from benchmarks.networks import Network
from benchmarks.problems import Conv, Problem, Sites
from benchmarks.startup import measure_startup
from tapconv._measure import PRECISIONS, device_name

Libraries = dict[str, type[Library]]
Trials = dict[str, Callable[[], Figures]]  # By library.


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
        self._recorded = (workloads.recorded() if comparable else None) or {"device": None}
        self._start = time.perf_counter()
        self.results: report.Results = {"setup": self._setup(), "cases": {}, "notes": []}

    def measure(self, cases: dict[str, Case]) -> None:
        self.results["startup"] = measure_startup(self._settings.device, self._precision.dtype)
        libraries = self._importable_libraries()
        for index, (name, case) in enumerate(cases.items(), 1):
            self._say(f"{name} ({index} of {len(cases)})")
            # Handing each backward call to autograd's thread costs more than a small layer does, and varies widely.
            with torch.autograd.set_multithreading_enabled(False):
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

    def _importable_libraries(self) -> Libraries:
        libraries: Libraries = {"tapconv": Tapconv}
        for name in self._settings.peers:
            try:
                importlib.import_module(PEERS[name].module)
                libraries[name] = PEERS[name]
            except Exception as error:  # A broken installation can raise anything.
                self._note(f"{name} was left out: {error!r}")
        return libraries

    def _measure_case(self, name: str, case: Case, libraries: Libraries) -> dict[str, Any]:
        sites = self._workloads.sites(case, self._settings.device)
        facts = {"suite": case.suite, "geometry": case.geometry, "batch": case.batch, "rows": len(sites.coords)}
        if not isinstance(case.model, Conv):
            trials = self._network_trials(case.model, sites, libraries)
        else:
            problem = Problem(case.model, sites, self._precision.dtype)
            facts |= case.model._asdict() | {"output_rows": len(problem.output.coords), "pairs": problem.pairs}
            trials = self._pass_trials(problem) if case.suite == "depthwise" else self._layer_trials(problem, libraries)

        measured = {}
        for library, trial in trials.items():
            figures = measured[library] = self._attempt(f"{library} on {name}", trial)
            if times := [f"{title} {figures[key]:.3f}" for key, title in report.TIMES.items() if key in figures]:
                self._say(f"  {library}: {', '.join(times)} ms")
        recorded = self._recorded.get(case.suite, {}).get(name, {})
        return facts | {"measured": measured, "recorded": {peer: recorded[peer] for peer in PEERS if peer in recorded}}

    def _layer_trials(self, problem: Problem, libraries: Libraries) -> Trials:
        expected = problem.expected(self._settings.training)

        def trial(library: type[Library]) -> Figures:
            return measure_layer(Layer(library(), problem), expected, self._settings.training)

        return {name: functools.partial(trial, library) for name, library in libraries.items()}

    def _pass_trials(self, problem: Problem) -> Trials:
        """The peers have no groups, so a depthwise layer is compared with tapconv's full convolution."""
        full = Problem(problem.conv._replace(groups=1), problem.sites, self._precision.dtype)
        return {
            "tapconv": lambda: measure_passes(Layer(Tapconv(), problem)),
            "full": lambda: measure_passes(Layer(Tapconv(), full)),
        }

    def _network_trials(self, network: Network, sites: Sites, libraries: Libraries) -> Trials:
        dtype = self._precision.dtype
        expected = infer(Model(network, PlainTorch(), sites, dtype, computed_as=torch.float64))

        def trial(library: type[Library]) -> Figures:
            return measure_network(Model(network, library(), sites, dtype), expected, self._settings.training)

        return {name: functools.partial(trial, library) for name, library in libraries.items()}

    def _attempt(self, label: str, trial: Callable[[], Figures]) -> Figures:
        try:
            figures = trial()
        except Exception as error:  # One failure should not cost the rest of a long run.
            self._note(f"{label} failed: {error!r}")
            return {"failure": repr(error), "correct": False}
        errors, tolerance = figures["errors"], self._precision.tolerance
        wrong = [name for name in errors if not errors[name] <= tolerance]  # NaN too
        for name in wrong:
            self._note(f"{label}: the error of {name} is {errors[name]:.1e}, above {tolerance:.0e}")
        return figures | {"correct": not wrong}

    def _save(self) -> None:
        self.results["speedups"] = {
            suite: {source: report.comparison(cases, source) for source in report.SOURCES}
            for suite, cases in report.by_suite(self.results).items()
        }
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
