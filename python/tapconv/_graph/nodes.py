"""Reading the nodes of Dynamo's graphs, which call PyTorch as the model did: in place too, and by many names."""

import math
import operator
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional as F

from tapconv._ops.epilogue import Epilogue

WRITES = "tapconv_writes"  # In a node's `meta`, if that is known: the tensors that it writes to.
# Whether the tracer merely assumes that a sum's terms have one shape. It can put no guard on a number of created sites.
ASSUMED = "tapconv_assumed"
# Whether a batch norm may get no rows and must count that batch, as PyTorch's does. tapconv's and a fused one do not.
COUNTS_EMPTY = "tapconv_counts_empty"

_RELUS = F.relu, torch.relu, torch.relu_, "relu", "relu_"
_SUMS = operator.add, operator.iadd, torch.add, "add", "add_"
_CASTS = "to", "type", "type_as", "float", "half", "bfloat16"


def example(node: Any) -> Any:
    """The fake tensor or symbol that the node gave the tracer. A constant is its own example."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_matrix(node: Any) -> bool:
    """Whether the native kernels can take it as features."""
    value = example(node)
    return (
        type(value) is torch._subclasses.FakeTensor
        and value.ndim == 2
        and value.layout is torch.strided
        and value.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
        and not is_true(value.shape[1] == 0)
    )


def is_row_major(node: Node) -> bool:
    """PyTorch lays a result out like its operands, and the model may rely on that. The native kernels write rows."""
    return is_true(example(node).stride(-1) == 1)


def is_differentiable(value: Any) -> bool:
    """Whether it is a tensor of a dtype that can have a gradient."""
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def values_in(node: Node) -> int:
    """How many its tensor had in the call that was traced, or 0 if that is unknown."""
    value = example(node)
    if not isinstance(value, Tensor) or value.layout is not torch.strided:
        return 0
    return math.prod(size if isinstance(size, int) else size.node.hint or 0 for size in value.shape)


def is_true(condition: Any) -> bool:
    """Whether a condition on sizes holds for every input that the graph serves."""
    return torch.fx.experimental.symbolic_shapes.statically_known_true(condition)


def are_alike(first: Any, second: Any) -> bool:
    a, b = example(first), example(second)
    if not (is_matrix(first) and is_matrix(second) and a.dtype is b.dtype and a.device == b.device):
        return False
    return all(is_true(m == n) for m, n in zip(a.shape, b.shape, strict=True))


def calls(node: Any, *targets: Any) -> bool:
    """A method is given by its name."""
    return isinstance(node, Node) and node.op in ("call_function", "call_method") and node.target in targets


def arguments(node: Node, *required: str, **optional: Any) -> list[Any]:
    """The call's arguments in the order of these names, however they were given."""
    given = optional | dict(zip([*required, *optional], node.args, strict=False)) | node.kwargs
    return [given[name] for name in (*required, *optional)]


def activation_of(node: Node) -> Epilogue | None:
    if calls(node, *_RELUS):
        return Epilogue("relu")
    if calls(node, F.silu):
        return Epilogue("silu")
    if calls(node, F.leaky_relu, F.leaky_relu_):
        slope = arguments(node, "input", negative_slope=0.01)[1]
        return None if isinstance(slope, Node) else Epilogue("leaky_relu", float(slope))
    if calls(node, F.gelu) and "out" not in node.kwargs:
        return Epilogue("gelu_tanh" if node.kwargs.get("approximate") == "tanh" else "gelu")
    return None


def is_sum(node: Node) -> bool:
    return calls(node, *_SUMS)


def addend_of(node: Node, value: Node) -> Node | None:
    """What the node adds to `value`, if that is all that it does, and both have one shape and dtype."""
    if not is_sum(node) or len(node.args) != 2 or node.kwargs or node.meta.get(ASSUMED):
        return None
    first, second = node.args
    other = second if first is value else None if node.target in (operator.iadd, "add_") else first
    fits = isinstance(other, Node) and other is not value and are_alike(other, value) and is_row_major(node)
    return other if fits else None  # type: ignore[return-value]


def is_count(node: Node) -> bool:
    """Whether it is an increment such as that of `num_batches_tracked`, which comes just before a batch norm."""
    return calls(node, "add_") and node.args[1:] == (1,) and not node.users


def is_cast(node: Any) -> bool:
    """Whether it changes the dtype of features at most."""
    if not calls(node, *_CASTS) or not is_matrix(node) or not is_matrix(node.args[0]):
        return False
    return bool(example(node).device == example(node.args[0]).device)


def memory_of(nodes: Any) -> set[int]:
    """The storages of these nodes' tensors. Views of one tensor have the same."""
    values = torch.utils._pytree.tree_leaves([example(node) for node in nodes])
    return {v.untyped_storage()._cdata for v in values if isinstance(v, Tensor) and torch._C._has_storage(v)}


def written_by(node: Node) -> set[int]:
    if node.op in ("placeholder", "get_attr", "output"):
        return set()
    if calls(node, F.batch_norm):  # It does not count its changes to the running statistics.
        _, mean, variance, _, _, training = arguments(
            node, "input", "running_mean", "running_var", weight=None, bias=None, training=False
        )
        return memory_of([mean, variance] if training else [])
    return memory_of(node.meta.get(WRITES, node.all_input_nodes))


def is_barrier(node: Node) -> bool:
    """Whether the node is there for its effect alone, as those are that switch autocast, gradients or streams."""
    if node.op in ("placeholder", "get_attr") or node.meta.get(WRITES):
        return False
    return example(node) is None


def between(first: Node, last: Node) -> Iterator[Node]:
    node = first.next
    while node is not last:
        yield node
        node = node.next


def replace(node: Node, target: Any, args: tuple[Any, ...]) -> None:
    """Makes the node another call that has the same result."""
    node.op, node.target, node.args, node.kwargs = "call_function", target, args, {}


def refuse(what: str, why: str) -> NoReturn:
    """Ends the graph before the code that is being traced."""
    torch._dynamo.exc.unimplemented(gb_type=what, context="", explanation=why, hints=[])


def module_of(node: Node) -> str:
    """The path of the innermost module that made the call, as `named_modules` has it."""
    stack = node.meta.get("nn_module_stack") or {}
    path = next(reversed(stack.values()))[0] if stack else ""
    words = re.findall(r"\w+", path)[2:]  # Dynamo spells it as Python would, from `L['self']` on.
    return ".".join(word for word in words if word != "_modules")
