"""NumPy's values stay out of graphs, because Dynamo's imitation of them has other types and rounds differently.

The exception is a grid that a module holds as an array, as OpenPCDet's do. An adapter gets its extents as constants.
"""

import re
from typing import Any

import numpy as np
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource
from torch._dynamo.variables import UserFunctionVariable, VariableTracker
from torch._dynamo.variables.builder import SourcelessBuilder, VariableBuilder

from tapconv._arguments import as_ints
from tapconv._graph.nodes import refuse


class NumPyValue(VariableTracker):
    """It can be passed on, and any use of it ends the graph. Dynamo would guess how an unknown object compares."""

    def __init__(self, held: Any, **options: Any) -> None:
        super().__init__(**options)
        self.held = held

    def python_type(self) -> type:
        return type(self.held)

    def call_method(self, *_: Any, **__: Any) -> Any:
        refuse("Work on a NumPy value", "a graph would round it differently")


# Newer versions of Dynamo have a method for each of a type's slots, whose default acts as if the type lacked that slot.
for _slot in filter(re.compile(r"(nb|sq|mp|tp)_\w+_impl").fullmatch, dir(VariableTracker)):
    setattr(NumPyValue, _slot, NumPyValue.call_method)


def wrap(builder: VariableBuilder, value: Any, otherwise: Any = VariableBuilder._wrap) -> Any:
    if not isinstance(value, (np.ndarray, np.generic)):
        return otherwise(builder, value)
    builder.install_guards(GuardBuilder.TYPE_MATCH)
    return NumPyValue(value, source=builder.source)


def call(function: Any, tx: Any, args: Any, kwargs: Any, otherwise: Any = UserFunctionVariable.call_function) -> Any:
    if function.fn is not as_ints or not _is_modules_array(grid := args[0].realize()):
        return otherwise(function, tx, args, kwargs)
    install_guard(CallFunctionNoArgsSource(AttrSource(grid.source, "tolist")).make_guard(GuardBuilder.EQUALS_MATCH))
    return SourcelessBuilder.create(tx, as_ints(grid.held))


def _is_modules_array(variable: Any) -> bool:
    """An argument may change with every call, and would have the model traced each time."""
    is_array = isinstance(variable, NumPyValue) and variable.held.ndim == 1
    return bool(is_array and variable.source.guard_source.is_unspecialized_nn_module())
