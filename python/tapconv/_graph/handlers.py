"""Finding the code that lies under an `except`. A graph has no handlers, so it must not hold such code."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.bytecode_transformation import Instruction

_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parents[1]  # Their handlers hide no error of an operation.
_CATCHES = {"CHECK_EXC_MATCH", "CHECK_EG_MATCH", "JUMP_IF_NOT_EXC_MATCH", "POP_EXCEPT"}


def may_catch(frame: Any) -> bool:
    """Whether a frame that Dynamo is tracing, or one of its callers, could catch an error raised now."""
    if frame is None:
        return False
    if any(isinstance(manager.cm_obj, contextlib.suppress) for manager in frame.active_generic_context_managers):
        return True
    if any(_is_except(frame, handler) for handler in _handlers(frame)):
        path = Path(frame.f_code.co_filename)
        if not any(map(path.is_relative_to, _LIBRARIES)):
            return True
    return may_catch(frame.parent)


def _handlers(frame: Any) -> Iterator[Instruction]:
    """The first instruction of each handler around the current one."""
    yield from (block.target for block in frame.block_stack)  # Python 3.10 has no table of them.
    instruction = frame.current_instruction
    while instruction.exn_tab_entry is not None:
        instruction = instruction.exn_tab_entry.target
        if instruction.opname == "PUSH_EXC_INFO":
            yield instruction


def _is_except(frame: Any, handler: Instruction) -> bool:
    """The handler of a `with` or a `finally` comes to `RERAISE` without testing or dropping the error."""
    names = (instruction.opname for instruction in frame.instructions[frame.indexof[handler] :])
    return not _CATCHES.isdisjoint(itertools.takewhile("RERAISE".__ne__, names))
