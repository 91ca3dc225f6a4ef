"""Finding the code that runs after an error. A graph has no handlers."""

import contextlib
import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch._dynamo.bytecode_transformation import Instruction

_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parents[1]  # Their handlers hide no error of an operation.
_CATCHES = {"CHECK_EXC_MATCH", "CHECK_EG_MATCH", "JUMP_IF_NOT_EXC_MATCH", "POP_EXCEPT"}
# A module with hooks is called through an inner function, whose handler is hidden from tracers.
_HOOK_CALLERS = [code for code in torch.nn.Module._call_impl.__code__.co_consts if isinstance(code, CodeType)]


def may_catch(frame: Any) -> bool:
    """Whether a frame that Dynamo is tracing, or one of its callers, could catch an error raised now."""
    if frame is None:
        return False
    if any(_manager_may_catch(frame, manager) for manager in frame.active_generic_context_managers):
        return True
    if any(_is_except(frame, handler) for handler in _handlers(frame)) and not is_of_library(frame.f_code.co_filename):
        return True
    return may_catch(frame.parent)


def may_clean_up(frame: Any) -> bool:
    """Whether an error raised now could run a `finally`, an `__exit__` or a hook that is always called."""
    if frame is None:
        return False
    if frame.active_generic_context_managers or frame.f_code in _HOOK_CALLERS:
        return True
    has_finally = any(not _is_with(frame, handler) for handler in _handlers(frame))
    if has_finally and not is_of_library(frame.f_code.co_filename):
        return True
    return may_clean_up(frame.parent)


def is_of_library(path: str) -> bool:
    return any(map(Path(path).is_relative_to, _LIBRARIES))


def _manager_may_catch(frame: Any, manager: Any) -> bool:
    """Whether its generator has an `except`, or its `__exit__` looks at the error or may return true."""
    effects = frame.output.side_effects
    is_generator = isinstance(manager.cm_obj, contextlib._GeneratorContextManager)
    if is_generator and effects.has_pending_mutation_of_attr(manager, "gen"):
        code = effects.load_attr(manager, "gen").get_code()
        return not is_of_library(code.co_filename) and _has_except(code)
    code = manager.cm_obj.__exit__.__code__
    return not is_of_library(code.co_filename) and not _ignores_error(code)


@functools.cache
def _has_except(code: CodeType) -> bool:
    """A `finally` drops an error too, but only after its `RERAISE`, and then raises it again."""
    names = " ".join(step.opname for step in dis.get_instructions(code))
    return not _CATCHES.isdisjoint(names.replace("RERAISE COPY POP_EXCEPT RERAISE", "RERAISE").split())


@functools.cache
def _ignores_error(code: CodeType) -> bool:
    """Of an `__exit__`."""
    error = set(code.co_varnames[1 : code.co_argcount + bool(code.co_flags & inspect.CO_VARARGS)])
    steps = list(dis.get_instructions(code))
    for before, step in zip([steps[0], *steps], steps, strict=False):
        names = step.argval if isinstance(step.argval, tuple) else [step.argval]  # An instruction may load two.
        if step.opcode in (*dis.haslocal, *dis.hasfree) and not error.isdisjoint(names):
            return False
        if step.opname == "RETURN_CONST" and step.argval:
            return False
        if step.opname == "RETURN_VALUE" and (before.opname != "LOAD_CONST" or before.argval or step.is_jump_target):
            return False
    return True


def _handlers(frame: Any) -> Iterator[Instruction]:
    """The first instruction of each handler around the current one."""
    yield from (block.target for block in frame.block_stack)  # Python 3.10 has no table of them.
    instruction = frame.current_instruction
    while instruction.exn_tab_entry is not None:
        instruction = instruction.exn_tab_entry.target
        if instruction.opname == "PUSH_EXC_INFO":
            yield instruction


def _is_with(frame: Any, handler: Instruction) -> bool:
    start = frame.indexof[handler]
    return any(instruction.opname == "WITH_EXCEPT_START" for instruction in frame.instructions[start : start + 2])


def _is_except(frame: Any, handler: Instruction) -> bool:
    """The handler of a `with` or a `finally` comes to `RERAISE` without testing or dropping the error."""
    names = (instruction.opname for instruction in frame.instructions[frame.indexof[handler] :])
    return not _CATCHES.isdisjoint(itertools.takewhile("RERAISE".__ne__, names))
