"""A grid's extents that a module holds as a NumPy array, as OpenPCDet's do.

Dynamo would make a tensor of the array before every call, and break the graph where its values are read. Here they are
constants under a guard instead. They can be listed, and any other use breaks the graph.
"""

from typing import Any

import numpy as np
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource
from torch._dynamo.variables import ConstantVariable, ListIteratorVariable, VariableTracker
from torch._dynamo.variables.base import ValueMutationNew
from torch._dynamo.variables.builder import VariableBuilder

_MOST_AXES = 4


class _Extents(VariableTracker):
    def __init__(self, values: list[int], **options: Any) -> None:
        super().__init__(**options)
        self.values = values

    def python_type(self) -> type:
        return np.ndarray

    def unpack_var_sequence(self, _: Any) -> list[VariableTracker]:
        return [*map(ConstantVariable.create, self.values)]

    def tp_iter_impl(self, tx: Any) -> VariableTracker:
        return ListIteratorVariable(self.unpack_var_sequence(tx), mutation_type=ValueMutationNew())

    def call_obj_hasattr(self, _: Any, name: str) -> Any:
        return ConstantVariable.create(hasattr(np.ndarray, name))

    def call_method(self, tx: Any, name: str, *arguments: Any) -> VariableTracker:
        return self.tp_iter_impl(tx) if name == "__iter__" else super().call_method(tx, name, *arguments)


def wrap(builder: VariableBuilder, value: Any, otherwise: Any = VariableBuilder._wrap) -> Any:
    source = builder.source
    is_short = type(value) is np.ndarray and value.ndim == 1 and len(value) <= _MOST_AXES
    # A graph could write to a view through its base.
    if not (
        is_short
        and value.dtype.kind in "iu"
        and value.base is None
        and source.guard_source.is_unspecialized_nn_module()
    ):
        return otherwise(builder, value)
    listed = CallFunctionNoArgsSource(AttrSource(source, "tolist"))
    install_guard(source.make_guard(GuardBuilder.TYPE_MATCH), listed.make_guard(GuardBuilder.EQUALS_MATCH))
    return _Extents(value.tolist(), source=source)
