"""Frees tensors across graph breaks.

After a break, Dynamo calls the rest of a function as another function. Each such call holds its arguments until the
last has returned, which can double a block's peak memory. Here they are made one after another instead.
"""

import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple
from unittest import mock

from torch._dynamo import bytecode_transformation
from torch._dynamo.bytecode_transformation import Instruction, create_instruction, transform_code_object

# How Dynamo joins the arguments of that call, and how it makes it.
_JOIN = ["BUILD_LIST", "SWAP", "LIST_EXTEND"]
_CALL = ["CALL_FUNCTION_EX", "RETURN_VALUE"]
_SHUFFLES = "PUSH_NULL", "SWAP"


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: list[Any]


def resume(function: Callable[..., Any], arguments: list[Any]) -> Any:
    result: Any = _Call(function, arguments)
    if sys._getframe(2).f_code is resume.__code__:
        return result
    while type(result) is _Call:
        function, arguments = result
        result = function(*arguments)
        arguments.clear()
    return result


def with_tail_calls(code: CodeType, new_code: CodeType) -> CodeType:
    """A bytecode hook, by which compiled code calls its rest through `resume`."""

    def transform(instructions: list[Instruction], _: Any) -> None:
        names = [instruction.opname for instruction in instructions]
        for end in reversed(range(len(_JOIN), len(names))):
            following = [name for name in names[end : end + 12] if name not in _SHUFFLES]
            if names[end - len(_JOIN) : end] == _JOIN and following[: len(_CALL)] == _CALL:
                instructions[end:end] = [
                    create_instruction("BUILD_LIST", arg=2),
                    create_instruction("LOAD_CONST", argval=resume),
                    create_instruction("SWAP", arg=2),
                ]

    # Dynamo's cache would hash the code, whose constants include the globals if it makes a function or a comprehension.
    uncached = bytecode_transformation._cached_cleaned_instructions.__wrapped__
    with mock.patch.object(bytecode_transformation, "_cached_cleaned_instructions", uncached):
        return transform_code_object(new_code, transform)[0]
