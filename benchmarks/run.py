"""One run of the benchmark: every case on every library, saved as it goes."""

import functools
import gc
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

from benchmarks import provenance
from benchmarks.geometry import SCANS
from benchmarks.internals import PRECISIONS, Precision, reference_device
from benchmarks.peers import PEERS
from benchmarks.peers.base import Library, Tapconv
from benchmarks.peers.pytorch import PlainTorch
from benchmarks.reports import summary
from benchmarks.suites.cases import Case
from benchmarks.suites.costs import measure_costs
from benchmarks.suites.dense import DenseCase
from benchmarks.suites.measure import (
    Figures,
    Layer,
    infer,
    kernel_times,
    measure_layer,
    measure_network,
    measure_passes,
)
from benchmarks.suites.model import Model
from benchmarks.suites.networks import Network
from benchmarks.suites.problems import Conv, Problem, Sites
from benchmarks.suites.race import Runner, conditions, race

Libraries = dict[str, type[Library]]
Trials = dict[str, Callable[[], Figures]]  # By library.


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: str
    training: bool
    peers: Sequence[str]
    kernel: str
    splits: int
    voxels: Path | None  # The real scans, in place of generated geometry.
    recorded: dict[str, Any] | None  # Peers' fp16 times from an earlier run on a GPU, by suite and case.
    commit: str
    output: Path


class Run:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._precision = PRECISIONS[settings.dtype]
        self._recorded = settings.recorded or {"device": None}
        self._start = time.perf_counter()
        self.results: summary.Results = {"setup": self._setup(), "cases": {}, "notes": []}

    def measure(self, cases: dict[str, Case | DenseCase]) -> None:
        libraries: Libraries = {}
        if any(isinstance(case, Case) for case in cases.values()):
            self.results["costs"] = measure_costs(self._settings.device, self._precision.dtype)
            libraries = self._importable_libraries()
        # Handing each backward call to autograd's thread costs more than a small layer does, and varies widely.
        with torch.autograd.set_multithreading_enabled(False):
            for index, (name, case) in enumerate(cases.items(), 1):
                self._say(f"{name} ({index} of {len(cases)})")
                self.results["cases"][name] = (
                    self._measure_case(name, case, libraries) if isinstance(case, Case) else self._race(name, case)
                )
                self._save()
            # Last, because launches stay slower once the profiler has run.
            for name, case in cases.items():
                if isinstance(case, DenseCase) and self._settings.device.type == "cuda":
                    self._profile(case, self.results["cases"][name]["measured"]["tapconv"])
        self._save()
        self._plot()

    def passed(self) -> bool:
        return all(case["measured"]["tapconv"]["correct"] for case in self.results["cases"].values())

    def _setup(self) -> dict[str, Any]:
        settings = self._settings
        return {
            **provenance.machine(settings.device),
            "versions": provenance.versions(["tapconv", "triton", *(PEERS[name].package() for name in settings.peers)]),
            "commit": settings.commit,
            "geometry": "real scans" if settings.voxels else "generated geometry",
            "dtype": settings.dtype,
            "kernel": settings.kernel,
            "splits": settings.splits,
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
        sites = case.sites(self._settings.voxels, self._settings.device)
        facts = {"suite": case.suite, "geometry": case.geometry, "batch": case.batch, "rows": len(sites.coords)}
        if not isinstance(case.model, Conv):
            trials = self._network_trials(case.model, sites, libraries)
        else:
            problem = Problem(case.model, sites, self._precision.dtype)
            facts |= case.model._asdict() | {"output_rows": len(problem.output.coords), "pairs": problem.pairs}
            trials = self._pass_trials(problem) if case.suite == "depthwise" else self._layer_trials(problem, libraries)

        measured = {}
        for library, trial in trials.items():
            figures = measured[library] = self._attempt(f"{library} on {name}", trial, self._precision)
            if times := [f"{title} {figures[key]:.3f}" for key, title in summary.TIMES.items() if key in figures]:
                self._say(f"  {library}: {', '.join(times)} ms")
        recorded = self._recorded.get(case.suite, {}).get(name, {})
        if recorded and not self._settings.voxels and case.geometry in SCANS:
            self._note(f"{name} ran on generated geometry, which its recorded times may not have.")
        return facts | {"measured": measured, "recorded": {peer: recorded[peer] for peer in PEERS if peer in recorded}}

    def _race(self, name: str, case: DenseCase) -> dict[str, Any]:
        device, precision = self._settings.device, self._precision_of(case)
        runners: dict[str, dict[str, Runner]] = {}

        def trial(library: str) -> Figures:
            works = problem.works(library)
            errors = problem.errors({figure: work() for figure, work in works.items()})
            runners[library] = {
                figure: Runner(work, device, replayed=device.type == "cuda" and figure != "eager_us")
                for figure, work in works.items()
            }
            return {"errors": errors, **(problem.facts() if library == "tapconv" else {})}

        with conditions(device, precision):
            problem = case.problem(device, precision.dtype, self._settings.training)
            measured = {
                library: self._attempt(f"{library} on {name}", functools.partial(trial, library), precision)
                for library in ("tapconv", *(problem.peers if self._settings.peers else ()))
            }
            for library, times in race(runners).items():
                measured[library] |= times
                self._say(f"  {library}: {', '.join(f'{summary.TIMES[key]} {us:.1f}' for key, us in times.items())} us")

        times = self._recorded.get(case.suite, {}).get(name, {})
        if case.suite == "tiled":
            recorded = {peer: {"eager_us": times[f"{peer}_us"]} for peer in problem.peers if times}
        else:
            recorded = {"pytorch": {figure: us for figure, us in times.items() if us is not None}}
        facts = {"suite": case.suite, "size": case.size, **case.model._asdict()}
        return facts | {"dtype": str(precision.dtype), "measured": measured, "recorded": recorded}

    def _profile(self, case: DenseCase, figures: Figures) -> None:
        """Adds the microseconds that each pass spends in each kernel."""
        if "failure" in figures:
            return
        device, precision = self._settings.device, self._precision_of(case)
        with conditions(device, precision):
            works = case.problem(device, precision.dtype, self._settings.training).works("tapconv")
            figures["kernels"] = {
                figure: {kernel: 1e3 * ms for kernel, ms in kernel_times(work, device).items()}
                for figure, work in works.items()
                if figure != "eager_us"
            }

    def _precision_of(self, case: DenseCase) -> Precision:
        return PRECISIONS[case.dtype] if self._settings.dtype == "fp16" else self._precision

    def _layer_trials(self, problem: Problem, libraries: Libraries) -> Trials:
        expected = problem.expected(self._settings.training)

        def trial(library: type[Library]) -> Figures:
            with library.settings():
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
        exact = sites._replace(coords=sites.coords.to(reference_device(sites.coords.device)))
        expected = infer(Model(network, PlainTorch(), exact, dtype, computed_as=torch.float64))

        def trial(library: type[Library]) -> Figures:
            with library.settings():
                return measure_network(Model(network, library(), sites, dtype), expected, self._settings.training)

        return {name: functools.partial(trial, library) for name, library in libraries.items()}

    def _attempt(self, label: str, trial: Callable[[], Figures], precision: Precision) -> Figures:
        try:
            figures = trial()
        except Exception as error:  # One failure should not cost the rest of a long run.
            self._note(f"{label} failed: {error!r}")
            figures = {"failure": repr(error), "correct": False}
        if "failure" in figures:  # Out here the traceback no longer holds the trial's tensors.
            self._release_memory()
            return figures
        errors, tolerance = figures["errors"], precision.tolerance
        wrong = [name for name in errors if not errors[name] <= tolerance]  # NaN too
        for name in wrong:
            self._note(f"{label}: the error of {name} is {errors[name]:.1e}, above {tolerance:.0e}")
        return figures | {"correct": not wrong}

    def _release_memory(self) -> None:
        """Or a library that ran out of memory would leave none for those that allocate outside PyTorch."""
        gc.collect()
        if self._settings.device.type != "cuda":
            return
        try:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        except RuntimeError:
            self._note("That left the GPU unusable in this process, so the run ends here.")
            self._save()
            raise

    def _save(self) -> None:
        self.results["speedups"] = {
            suite: {source: summary.comparison(cases, source) for source in summary.SOURCES}
            for suite, cases in summary.by_suite(self.results).items()
        }
        (self._settings.output / "results.json").write_text(json.dumps(self.results, indent=1))
        (self._settings.output / "results.md").write_text(summary.markdown(self.results))

    def _plot(self) -> None:
        if importlib.util.find_spec("matplotlib") is None:
            self._say("No plot was drawn, because matplotlib is not installed.")
            return
        importlib.import_module("benchmarks.reports.plot").plot(self.results, self._settings.output / "speedups.png")

    def _note(self, message: str) -> None:
        self.results["notes"].append(message)
        self._say(message)

    def _say(self, message: str) -> None:
        print(f"[{time.perf_counter() - self._start:5.1f} s] {message}", file=sys.stderr, flush=True)
