"""Dynamo, set up for sparse networks. All patches of its internals are made here, and last while a model is traced."""

import collections
import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any
from unittest import mock

import torch
import torch._dynamo
from torch import Tensor
from torch._C._dynamo.eval_frame import _FrameAction as FrameAction
from torch._C._dynamo.eval_frame import _FrameExecStrategy as FrameExecStrategy
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo import convert_frame, trace_rules
from torch._dynamo.bytecode_transformation import create_call_function
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import TensorPropertySource
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.variables import UserFunctionVariable, user_defined
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable
from torch._dynamo.variables.misc import AutogradFunctionVariable
from torch._dynamo.variables.torch_function import TensorWithTFOverrideVariable
from torch.fx import Node
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.nn import functional as F
from torch.utils.weak import WeakIdKeyDictionary

from tapconv._graph import checkpoints, contexts, empty, numpy_values, retry
from tapconv._graph.guards import add_short_cut
from tapconv._graph.handlers import may_catch
from tapconv._graph.hook_watch import HookWatch
from tapconv._graph.nodes import ASSUMED, COUNTS_EMPTY, WRITES, are_alike, example, is_count, is_true, refuse
from tapconv._graph.passes import optimize
from tapconv._graph.reasons import collecting_refusals, in_words, of_refusals
from tapconv._graph.report import Compilation
from tapconv._graph.resume import resume, with_tail_calls
from tapconv._ops.indices import follow_indices, indices_from, version_of
from tapconv._tracing import assume_rows, this_thread

_PACKAGE = Path(__file__).parents[1]
_CONTAINERS = _PACKAGE / "nn" / "_containers.py", _PACKAGE / "compat" / "_sequential.py"
_NORMS = _PACKAGE / "nn" / "_norm.py", _PACKAGE / "compat" / "_norm.py"
_LAYER_NORM = F.layer_norm.__code__  # It may gain even by itself, where its caller runs eagerly.
_MOST_TRACINGS = 32  # Of one function, for one model. The blocks of a model share their `forward`.
_LONGEST_STREAK = 6  # Of calls that each trace a function again. Then something changes on every call.
_SETTINGS = {
    "assume_static_by_default": False,  # One graph serves all sizes from the first call on.
    "specialize_float": True,
    "do_not_emit_runtime_asserts": True,  # The operations check their own arguments when they run.
    "optimize_ddp": False,  # Autograd runs the backward pass, so DDP overlaps it as it does an eager model's.
    "recompile_limit": 1 << 30,  # Dynamo's limits would count the tracings of all models together.
    "accumulated_recompile_limit": 1 << 30,
    "skip_nnmodule_hook_guards": False,  # A hook that is added later must still fire.
    # These short cuts miss a parameter that is thawed or cast in place.
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    # These keep a guard on two objects in one piece. Else it has a half on each, and `add_short_cut` may drop one.
    "use_lamba_guard_for_object_aliasing": True,
    "enable_cpp_symbolic_shape_guards": False,
    "trace_numpy": False,
    "suppress_errors": False,
    "record_runtime_overhead": False,  # It would mark a range for the profiler on every call.
}

torch.compiler.allow_in_graph([assume_rows, follow_indices, indices_from, version_of])


class Tracer:
    """Compiles the modules' methods that a model's call enters, and leaves one to run eagerly if that gains nothing."""

    def __init__(self, forward: Callable[..., Any], model: torch.nn.Module) -> None:
        for kind in {type(module) for module in model.modules()}:
            if (code := getattr(kind.forward, "__code__", None)) and Path(code.co_filename) in _CONTAINERS:
                _reconsider(code)  # All containers share it, and `torch.compile` may have given up on another.
        self.compilations: list[Compilation] = []
        self._tracings: collections.Counter[CodeType] = collections.Counter()
        self._streaks: dict[CodeType, int] = {}  # How many calls in a row, up to the last, have traced a function.
        self._stale_guards: dict[CodeType, str] = {}  # Why each function last had to be traced again.
        self._eager_containers: Any = WeakIdKeyDictionary()
        self._newly_eager: list[torch.nn.Module] = []  # Those of them that this call has left.
        self._suspect_hooks = HookWatch()  # Those that were present where something was left to run eagerly.
        self._gainful: set[CodeType] = set()  # Functions in which something has been fused.
        self._on_trial: dict[CodeType, bool] = {}  # Others that this call has traced, and whether they may yet gain.
        self._traced: list[CodeType] = []  # In this call.
        self._has_given_up = False  # Whether a graph gave up in this call, which then traces nothing more.
        self._failures: list[tuple[Compilation, str]] = []  # Of graphs in this call.
        context: Any = torch._dynamo.optimize(self._compile_graph, guard_fail_fn=self._note_stale_guard)
        # By this name Dynamo finds the back end, under which it keeps a frame's graphs.
        self._torchdynamo_orig_backend, context.callback = context.callback, self
        self._plain = _copied(forward)
        self._code = getattr(self._plain, "__code__", None)
        with mock.patch.object(trace_rules, "check", functools.partial(_is_skipped, self._plain)):
            self._forward = self._watched = context(self._plain)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if self._suspect_hooks.has_lost_one():
            self._start_over()
        earlier = len(self.compilations)
        try:
            result = self._forward(*args, **kwargs)
        except BaseException:
            for code in self._traced:  # Bad input says nothing of what can be traced.
                _reconsider(code)
                self._tracings[code] -= 1
            for container in self._newly_eager:
                self._eager_containers.pop(container, None)
            self.compilations[earlier:] = [each for each in self.compilations[earlier:] if each.is_fused]
            raise
        else:
            for compilation, reason in self._failures:  # The model has not raised, so nothing else would tell.
                compilation.reasons[:] = dict.fromkeys([*compilation.reasons, reason])
            if self._traced or self._streaks:
                self._streaks = {code: self._streaks.get(code, 0) + 1 for code in self._traced}
            if self._on_trial:
                for code in self._on_trial.keys() - self._gainful:
                    _leave(code, FrameAction.DEFAULT)
                if not (self._gainful or self._has_given_up):  # All Python is slower while Dynamo watches it.
                    self._forward = self._plain
            return result
        finally:
            self._on_trial.clear()
            self._traced.clear()
            self._newly_eager.clear()
            self._failures.clear()
            self._has_given_up = False

    def _start_over(self) -> None:
        """No guard revokes a verdict that code is to run eagerly, so the removal of a hook has to."""
        for code, tracings in self._tracings.items():
            if tracings <= _MOST_TRACINGS:
                _reconsider(code)
        self._eager_containers.clear()
        self._suspect_hooks = HookWatch()
        self._forward = self._watched

    def __call__(self, frame: Any, *state: Any) -> ConvertFrameReturn:
        code = frame.f_code
        path, function = Path(code.co_filename), _function_of(code)
        is_ours = path.is_relative_to(_PACKAGE)
        if is_ours and (path not in _CONTAINERS or code.co_name != "forward"):
            # A single layer is quicker without guards. Only containers go on to call the model's own code.
            calls_model = path in _CONTAINERS or code is resume.__code__
            return _leave(code, FrameAction.DEFAULT if calls_model else FrameAction.SKIP)
        if code is function and code is not _LAYER_NORM and not _is_of_module(frame):
            return _leave(code, FrameAction.DEFAULT)
        module = frame.f_locals.get(name := function.co_varnames[0])
        if is_ours and module in self._eager_containers:
            return ConvertFrameReturn(apply_to_code=False)
        if self._has_given_up or (code not in self._gainful and not self._on_trial.get(code, True)):
            return ConvertFrameReturn(apply_to_code=False)
        with convert_frame.compile_lock:
            title = function.co_name if code is function else f"the rest of {function.co_name}"
            compilation = self._compilation = Compilation(f"{title} ({path.name}:{code.co_firstlineno})")
            self._is_model = code is self._code
            self._has_gained = function in self._gainful
            result = self._trace(frame, state)
        if result.guarded_code is not None and isinstance(module, torch.nn.Module):
            add_short_cut(result.guarded_code.guard_manager, name, module)
        elif is_ours and module is not None and _is_left(result):
            self._eager_containers[module] = True  # The verdict must not go on the code, which all containers share.
            self._newly_eager.append(module)
            result = ConvertFrameReturn(apply_to_code=False)
        if compilation.is_fused or compilation.reasons:
            self.compilations.append(compilation)
        if compilation.reasons and isinstance(module, torch.nn.Module):
            self._suspect_hooks.add(module)
        if compilation.is_fused:
            self._gainful.add(function)
        elif not is_ours:  # The next container may hold other layers.
            self._on_trial[function] = self._on_trial.get(function, False) or compilation.may_gain
        return result

    def _trace(self, frame: Any, state: tuple[Any, ...]) -> ConvertFrameReturn:
        code, reasons = frame.f_code, self._compilation.reasons
        self._tracings[code] += 1
        self._traced.append(code)
        if self._tracings[code] > _MOST_TRACINGS or self._streaks.get(code, 0) >= _LONGEST_STREAK:
            guard = self._stale_guards.get(code, "")
            reasons.append(f"Further variants run eagerly. The guard that failed last: {guard}")
            return ConvertFrameReturn(frame_exec_strategy=FrameExecStrategy(FrameAction.RUN_ONLY, FrameAction.DEFAULT))
        self._stale_guards.pop(code, None)
        result: ConvertFrameReturn
        with collecting_refusals() as refusals:
            try:
                with _tracing_model(self._code):
                    result = self._torchdynamo_orig_backend(frame, *state)
            except Exception as error:
                self._compilation.is_fused = False
                reasons.append(in_words(str(error)))
                # The input may be at fault. The eager call will say how, and the next one may be compiled.
                result = ConvertFrameReturn(apply_to_code=not isinstance(error, torch._dynamo.exc.TorchRuntimeError))
        reasons[:] = dict.fromkeys([*reasons, *of_refusals(refusals, result.guarded_code is not None)])
        self._compilation.stale_guard = self._stale_guards.get(code, "")
        return result

    def _note_stale_guard(self, failure: Any) -> None:
        """Dynamo calls it for each earlier graph, from the one that was used last. That one says what has changed."""
        guard = failure.reason.partition(": ")[2].partition("#")[0].partition("\n")[0]
        self._stale_guards.setdefault(failure.orig_code, guard.partition(". Guard failed on a parameter")[0].strip())

    def _compile_graph(self, module: Any, _: Any) -> Callable[..., Any]:
        compilation, end = self._compilation, module.compile_subgraph_reason
        if end.graph_break and end.reason != "step_unsupported":  # The refusal behind that one is reported too.
            compilation.reasons.append(in_words(end.reason, end.user_stack))
        unchanged = torch.fx.GraphModule(module, module.graph)  # Its code is generated at once.
        module.graph.owning_module = module
        has_marks = checkpoints.are_in(module.graph)
        optimize(module, compilation)
        compilation.is_fused = compilation.gains or self._has_gained or (self._is_model and not end.graph_break)
        if compilation.may_gain and not compilation.is_fused:
            compilation.reasons.append("Its tensors are too small to repay a graph")
        is_changed = compilation.is_fused or has_marks or empty.may_give_up(module.graph)
        function = contexts.function_of(module if is_changed else unchanged)
        return retry.attempt(function, module.graph, functools.partial(self._give_up, compilation))

    def _give_up(self, compilation: Compilation, error: Exception) -> None:
        self._has_given_up = True
        if not isinstance(error, empty.NoRowsError):
            self._failures.append((compilation, f"A call ran eagerly, since its graph raised {type(error).__name__}"))


def _copied(function: Any) -> Any:
    """Dynamo keeps its graphs and verdicts on code objects, where one model's would affect all of its class."""
    if not isinstance(function, FunctionType):
        return function
    code = function.__code__.replace()
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _function_of(code: CodeType) -> CodeType:
    """After a graph break, Dynamo makes another code object of the rest of a function."""
    origin = ContinueExecutionCache.generated_code_metadata.get(code)
    return code if origin is None else origin.code


def _is_of_module(frame: Any) -> bool:
    """Other functions are traced only as a part of those. Alone they have nothing to fuse, and may take minutes."""
    code = frame.f_code
    return code.co_argcount > 0 and isinstance(frame.f_locals.get(code.co_varnames[0]), torch.nn.Module)


def _is_left(result: ConvertFrameReturn) -> bool:
    return bool(result.apply_to_code and result.frame_exec_strategy.cur_action == FrameAction.SKIP)


def _leave(code: CodeType, callees: FrameAction) -> ConvertFrameReturn:
    """From now on the code runs eagerly, unless it is traced as a part of its caller."""
    strategy = FrameExecStrategy(FrameAction.SKIP, callees)
    convert_frame.input_codes.add(code)  # So that `torch.compiler.reset` undoes it.
    set_code_exec_strategy(code, strategy)
    return ConvertFrameReturn(frame_exec_strategy=strategy)


def _reconsider(code: CodeType) -> None:
    """Undoes any verdict that the code is to run eagerly."""
    set_code_exec_strategy(code, FrameExecStrategy(FrameAction.DEFAULT, FrameAction.DEFAULT))


@contextlib.contextmanager
def _tracing_model(forward: CodeType | None) -> Iterator[None]:
    with (
        torch._dynamo.config.patch(_SETTINGS),
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]  # Equal sizes may differ next time.
        mock.patch.object(torch._dynamo.utils, "run_node", _run_node),
        mock.patch.object(AutogradFunctionVariable, "call_apply", _apply_function),
        mock.patch.object(CheckpointHigherOrderVariable, "call_function", checkpoints.trace),
        mock.patch.object(SideEffects, "check_allowed_side_effect", checkpoints.check_change),
        mock.patch.object(SideEffects, "store_attr", retry.change_attribute),
        mock.patch.object(SideEffects, "mutation", retry.change_contents),
        mock.patch.object(user_defined, "call_random_fn", retry.refuse_draw),
        mock.patch.object(UserFunctionVariable, "call_function", numpy_values.call),
        mock.patch.object(VariableBuilder, "_wrap", numpy_values.wrap),
        mock.patch.object(PyCodegen, "make_call_generated_code", retry.call_graph),
        mock.patch.object(TensorWithTFOverrideVariable, "__init__", _refuse_subclass),
        mock.patch.object(TensorPropertySource, "reconstruct", _load_size),
        mock.patch.object(trace_rules, "check", functools.partial(_is_skipped, forward)),
        mock.patch.object(this_thread, "compiles_model", True),
        convert_frame.register_bytecode_hook(with_tail_calls),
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


def _is_skipped(forward: Any, code: Any, *args: Any, check: Any = trace_rules.check, **kwargs: Any) -> bool:
    """Dynamo would not start a graph in one of PyTorch's own functions, which a `Sequential` model's `forward` is."""
    return code is not forward and code is not _LAYER_NORM and check(code, *args, **kwargs)


def _apply_function(function: Any, *arguments: Any, apply: Any = AutogradFunctionVariable.call_apply) -> Any:
    """A traced `autograd.Function` would lose its second derivative."""
    if torch.is_grad_enabled():
        refuse("Custom autograd function", function.fn_cls.__name__)
    return apply(function, *arguments)


def _refuse_subclass(*_: Any, **__: Any) -> None:
    refuse("A subclass of Tensor", "a graph could miss what its __torch_function__ does")


def _load_size(source: Any, codegen: Any) -> None:
    """Generates a plain `tensor.size(axis)`, or the like for a stride or an offset.

    Dynamo would switch itself off around each, lest it trace a `__torch_function__`. A `Tracer` leaves those anyway.
    """

    def load_method() -> None:
        codegen(source.base)
        codegen.load_attr(source.prop.method_name())

    codegen.add_push_null(load_method)
    axis = [] if source.idx is None else [codegen.create_load_const(source.idx)]
    codegen.extend_output([*axis, *create_call_function(len(axis), False)])


def _is_our_norm(caller: Any) -> bool:
    return caller is not None and Path(caller.f_code.co_filename) in _NORMS


def _run_node(
    tracer: Any, node: Node, args: Any, kwargs: Any, module: Any, run: Any = torch._dynamo.utils.run_node
) -> Any:
    """Runs a node on fake tensors, and notes which of them it writes to."""
    if may_catch(tracer.current_tx):
        refuse("An operation within a try or a with", "a graph could not hand its error to the handler")
    if node.target is assume_rows and not empty.expect_rows(node.graph, args[0].shape[0]):
        refuse("A layer may create no sites", "that is known only after other work")
    if node.target is F.batch_norm and args and is_count(node.prev) and not _is_our_norm(tracer.current_tx.parent):
        rows = args[0].shape[0]
        node.meta[COUNTS_EMPTY] = is_true(rows == 0) or not empty.expect_rows(node.graph, rows)
    tensors = [source for source in node.all_input_nodes if isinstance(example(source), Tensor)]
    versions = [example(source)._version for source in tensors]
    node.meta[ASSUMED] = (
        len(tensors) == 2 and not are_alike(*tensors) and has_free_unbacked_symbols([*map(example, tensors)])
    )
    if node.target is F.batch_norm and args and args[0].ndim > 1:
        # PyTorch asks whether there are fewer than two rows, which is unknown for the sites that a layer creates.
        two_rows = run(tracer, node, (args[0].new_empty(2, *args[0].shape[1:]), *args[1:]), kwargs, module)
        result = args[0].to(two_rows.dtype) + two_rows[:1]
    else:
        result = run(tracer, node, args, kwargs, module)
    node.meta[WRITES] = [
        source for source, old in zip(tensors, versions, strict=True) if example(source)._version != old
    ]
    retry.admit(tracer, node, result)
    return result
