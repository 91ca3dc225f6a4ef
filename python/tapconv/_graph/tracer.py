"""Dynamo, set up for sparse networks. All use of its internals is here, and applies only while a model is traced."""

import collections
import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any
from unittest import mock

import torch
import torch._dynamo
from torch import Tensor
from torch._dynamo import convert_frame
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._dynamo.utils import counters
from torch.fx import GraphModule, Node
from torch.fx.experimental import _config as shape_config
from torch.nn import functional as F

from tapconv._graph.nodes import WRITES, example
from tapconv._graph.passes import optimize
from tapconv._graph.report import Compilation
from tapconv._ops.indices import follow_indices, indices_from, version_of
from tapconv._tracing import this_thread

_PACKAGE = Path(__file__).parents[1]
_CONTAINERS = _PACKAGE / "nn" / "_containers.py", _PACKAGE / "compat" / "_sequential.py"
_MOST_TRACINGS = 32  # Of one function, for one model. The blocks of a model share their `forward`.
_SETTINGS = {
    "assume_static_by_default": False,  # One graph serves all sizes from the first call on.
    "specialize_float": True,
    "do_not_emit_runtime_asserts": True,  # The operations check their own arguments when they run.
    "optimize_ddp": False,  # Autograd runs the backward pass, so DDP overlaps it as it does an eager model's.
    "recompile_limit": 1 << 30,  # Dynamo's limits would count the tracings of all models together.
    "accumulated_recompile_limit": 1 << 30,
    "suppress_errors": False,
}

torch.compiler.allow_in_graph([follow_indices, indices_from, version_of])


class Tracer:
    """Compiles each frame that a model's call enters, and leaves it to run eagerly if that fails."""

    def __init__(self) -> None:
        self.compilations: list[Compilation] = []
        self._tracings: collections.Counter[CodeType] = collections.Counter()
        self._context: Any = torch._dynamo.optimize(self._compile_graph)
        # By this name Dynamo finds the back end, under which it keeps a frame's graphs.
        self._torchdynamo_orig_backend, self._context.callback = self._context.callback, self

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self._context(function)  # type: ignore[no-any-return]

    def __call__(self, frame: Any, *state: Any) -> ConvertFrameReturn:
        code = frame.f_code
        path = Path(code.co_filename)
        if path.is_relative_to(_PACKAGE) and (path not in _CONTAINERS or code.co_name != "forward"):
            # A single layer is quicker without guards. Only containers go on to call the model's own code.
            return _run_eagerly(code, FrameAction.DEFAULT if path in _CONTAINERS else FrameAction.SKIP)
        with convert_frame.compile_lock:
            compilation = self._compilation = Compilation(f"{code.co_name} ({path.name}:{code.co_firstlineno})")
            result = self._trace(frame, state)
        if compilation.has_graph or compilation.reasons:
            self.compilations.append(compilation)
        return result

    def _trace(self, frame: Any, state: tuple[Any, ...]) -> ConvertFrameReturn:
        code, reasons = frame.f_code, self._compilation.reasons
        self._tracings[code] += 1
        if self._tracings[code] > _MOST_TRACINGS:
            reasons.append(f"it has been traced {_MOST_TRACINGS} times, and its further variants run eagerly")
            return ConvertFrameReturn(frame_exec_strategy=FrameExecStrategy(FrameAction.RUN_ONLY, FrameAction.DEFAULT))
        breaks = counters["graph_break"].copy()
        try:
            with _tracing_model():
                return self._torchdynamo_orig_backend(frame, *state)  # type: ignore[no-any-return]
        except Exception as error:
            self._compilation.has_graph = False
            reasons.append(_summary(str(error)))
            if isinstance(error, torch._dynamo.exc.TorchRuntimeError):
                # The input may be at fault. The eager call will say how, and the next one may be compiled.
                return ConvertFrameReturn(apply_to_code=False)
            return _run_eagerly(code, FrameAction.DEFAULT)
        finally:
            reasons += map(_summary, counters["graph_break"] - breaks)

    def _compile_graph(self, module: GraphModule, _: Any) -> Callable[..., Any]:
        optimize(module, self._compilation)
        self._compilation.has_graph = True
        return module.forward


def _run_eagerly(code: CodeType, callees: FrameAction) -> ConvertFrameReturn:
    convert_frame.input_codes.add(code)  # So that `torch.compiler.reset` undoes it.
    return ConvertFrameReturn(frame_exec_strategy=FrameExecStrategy(FrameAction.SKIP, callees))


def _summary(message: str) -> str:
    lines = [line.strip() for line in message.splitlines()]
    details = [line.removeprefix("Explanation: ") for line in lines if line.startswith("Explanation: ")]
    return ": ".join([*lines[:1], *details[:1]])[:300]


@contextlib.contextmanager
def _tracing_model() -> Iterator[None]:
    with (
        torch._dynamo.config.patch(_SETTINGS),
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]  # Equal sizes may differ next time.
        mock.patch.object(torch._dynamo.utils, "run_node", _run_node),
        mock.patch.object(this_thread, "compiles_model", True),
        _quietly(),
    ):
        yield


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Dynamo's advice on graph breaks does not apply here, and `explain` lists them. `TORCH_LOGS` still works."""
    logger = logging.getLogger("torch._dynamo")
    level = logger.level
    logger.setLevel(logging.ERROR if logger.getEffectiveLevel() == logging.WARNING else level)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="torch._dynamo")
            yield
    finally:
        logger.setLevel(level)


def _run_node(tracer: Any, node: Node, args: Any, kwargs: Any, module: Any, run: Any = torch._dynamo.utils.run_node) -> Any:
    """Runs a node on fake tensors, and notes which of them it writes to."""
    tensors = [source for source in node.all_input_nodes if isinstance(example(source), Tensor)]
    versions = [example(source)._version for source in tensors]
    if node.target is F.batch_norm and args and args[0].ndim > 1:
        # PyTorch asks whether there are fewer than two rows, which is unknown for the sites that a layer creates.
        two_rows = run(tracer, node, (args[0].new_empty(2, *args[0].shape[1:]), *args[1:]), kwargs, module)
        result = args[0].to(two_rows.dtype) + two_rows[:1]
    else:
        result = run(tracer, node, args, kwargs, module)
    node.meta[WRITES] = [source for source, old in zip(tensors, versions, strict=True) if example(source)._version != old]
    return result
