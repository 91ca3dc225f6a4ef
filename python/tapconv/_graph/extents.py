"""A grid's extents that a module holds as a NumPy array, as OpenPCDet's do.

Dynamo would make a tensor of the array before every call, and break the graph where an adapter reads its values. If
nothing else has looked at the array, the adapter gets them as constants under a guard instead.
"""

from typing import Any

import numpy as np
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource, NumpyTensorSource
from torch._dynamo.variables import LazyVariableTracker, UserFunctionVariable
from torch._dynamo.variables.builder import SourcelessBuilder

from tapconv._arguments import as_ints


def call(function: Any, tx: Any, args: Any, kwargs: Any, otherwise: Any = UserFunctionVariable.call_function) -> Any:
    if function.fn is not as_ints or not _is_constant(tx, args[0]):
        return otherwise(function, tx, args, kwargs)
    source = args[0].source
    listed = CallFunctionNoArgsSource(AttrSource(source, "tolist"))
    install_guard(source.make_guard(GuardBuilder.TYPE_MATCH), listed.make_guard(GuardBuilder.EQUALS_MATCH))
    return SourcelessBuilder.create(tx, as_ints(args[0].peek_value()))


def _is_constant(tx: Any, variable: Any) -> bool:
    if type(variable) is not LazyVariableTracker or variable.is_realized():
        return False
    value = variable.peek_value()
    return (
        type(value) is np.ndarray
        and value.ndim == 1
        and variable.source.guard_source.is_unspecialized_nn_module()  # An argument may change with every call.
        # The graph may have written to it through another array.
        and not any(isinstance(source, NumpyTensorSource) for source in tx.output.input_source_to_var)
    )
