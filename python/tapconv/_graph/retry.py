"""Running a function eagerly in place of its graph.

Dynamo makes a function's changes to Python objects after the graph, so an error would lose those that come before the
operation at fault, and those of a `finally`. A graph with such changes is undone if it raises, and gives up. The
function then runs eagerly, and meets the error itself. What could not be undone is kept out of these graphs.
"""

import dataclasses
import dis
from collections.abc import Callable
from typing import Any

from torch._dynamo.bytecode_transformation import cleaned_instructions, create_dup_top, create_instruction
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch.fx import Graph, Node

from tapconv._graph import checkpoints, empty, undo
from tapconv._graph.handlers import may_clean_up
from tapconv._graph.nodes import WRITES, calls, is_barrier, refuse

_JUMP_IF_FALSE = "POP_JUMP_IF_FALSE" if "POP_JUMP_IF_FALSE" in dis.opmap else "POP_JUMP_FORWARD_IF_FALSE"


@dataclasses.dataclass
class _Record:
    """Of a graph, as far as it has been traced."""

    has_changes: bool = False  # To Python objects from outside.
    is_needed: bool = False  # Whether an error in it would lose some.
    can_undo: bool = True
    written: set[Node] = dataclasses.field(default_factory=set)  # Of its inputs.


def _record() -> _Record:
    record: _Record = vars(InstructionTranslator.current_tx().output).setdefault("_tapconv_record", _Record())
    return record


def change_attribute(
    effects: Any, variable: Any, *args: Any, store: Any = SideEffects.store_attr, **kwargs: Any
) -> None:
    store(effects, variable, *args, **kwargs)
    if isinstance(variable.mutation_type, AttributeMutationExisting) and not checkpoints.merely_remembers(variable):
        _record().has_changes = True


def change_contents(effects: Any, variable: Any, change: Any = SideEffects.mutation) -> None:
    change(effects, variable)
    if isinstance(variable.mutation_type, (AttributeMutationExisting, ValueMutationExisting)):
        _record().has_changes = True


def refuse_draw(*_: Any, **__: Any) -> None:
    refuse("Python's random numbers", "a graph would draw them all before its first operation")


def admit(output: Any, node: Node, result: Any) -> None:
    """Notes an operation that has been traced, or ends the graph before it."""
    if _follows_other_switch(node):
        refuse("An operation within one of PyTorch's contexts", "a graph would not leave it after an error")
    record, written = _record(), undo.inputs_written_by(node, output.root_tracer.graph)
    is_needed = record.is_needed or record.has_changes or bool(output.side_effects.tensor_hooks)
    is_needed = is_needed or may_clean_up(output.current_tx)
    can_undo = record.can_undo and undo.can_undo(node, result, written)
    if is_needed and not can_undo:
        refuse("A change to an object beside work that cannot be undone", "an error in a graph would lose the change")
    record.is_needed, record.can_undo = is_needed, can_undo
    record.written.update(written)


def _follows_other_switch(node: Node) -> bool:
    """Such as that of a stream. Dynamo adds those to the graph without running them."""
    while (node := node.prev).op != "root" and WRITES not in node.meta:
        if is_barrier(node) and not calls(node, *empty.SWITCHES):
            return True
    return False


def attempt(function: Callable[..., Any], graph: Graph, give_up: Callable[[Exception], None]) -> Callable[..., Any]:
    """The function of the graph that has just been traced, except that it returns None if it gives up."""

    def undoing(*inputs: Any) -> Any:
        restore = None
        try:
            restore = save(inputs)  # It may be the first to run out of memory.
            return function(*inputs)
        except BaseException as error:
            if restore is not None:
                restore()
            if not isinstance(error, Exception):  # An interrupt then seems to have come before the graph.
                raise
            return give_up(error)

    def checking(*inputs: Any) -> Any:
        passed = empty.checks.passed
        try:
            return function(*inputs)
        except Exception as error:
            if empty.checks.passed != passed:
                raise
            return give_up(error)  # The search for sites has overtaken work that the model does before it fails.

    if _record().is_needed:
        save = undo.saver(graph, _record().written)
        return undoing
    return checking if empty.may_give_up(graph) else function


def call_graph(codegen: PyCodegen, name: str, call: Callable[..., None] = PyCodegen.make_call_generated_code) -> None:
    """Generates a graph's call. If that returns None, the function's own instructions run: it has left no trace."""
    call(codegen, name)
    frame = codegen.tx.output.root_tx
    if _record().is_needed or empty.may_give_up(codegen.tx.output.graph):
        done = create_instruction("NOP")
        codegen.extend_output(
            [
                create_dup_top(),
                codegen.create_load_const(None),
                create_instruction("IS_OP", arg=0),
                create_instruction(_JUMP_IF_FALSE, target=done),
                create_instruction("POP_TOP"),
                *cleaned_instructions(frame.f_code)[len(frame.prefix_insts) :],
                done,
            ]
        )
