"""Taking back what a graph has done: its writes to its inputs, and its draws of random numbers."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional as F

from tapconv._backends.choice import is_capturing
from tapconv._graph.nodes import example, is_true, memory_of, values_in, written_by

_MOST_VALUES = 1 << 16  # In a tensor that is copied before every call.
_RESHAPES = "set|shallow_copy_data|resize|as_strided|(un)?squeeze|t|transpose|swapaxes|swapdims|detach|requires_grad"
# Talking to other ranks, and changing more of a tensor than its values.
_LASTING = re.compile(rf"c10d|fake_quant|\b({_RESHAPES})_\b")
_CHECKS = re.compile("check|assert|constrain")  # They return nothing, and do nothing.
_NORMS = re.compile("batch_norm|instance_norm")  # They do not count their changes to the running statistics.


def inputs_written_by(node: Node, graph: Graph) -> list[Node]:
    """Those of the graph's inputs and constants whose memory the node may write to."""
    written = written_by(node)
    if node.target is not F.batch_norm and _NORMS.search(_name_of(node)):
        written |= memory_of(source for source in node.all_input_nodes if _is_statistic(example(source)))
    inputs = [*graph.find_nodes(op="placeholder"), *graph.find_nodes(op="get_attr")] if written else []
    return [source for source in inputs if memory_of([source]) & written]


def can_undo(node: Node, result: Any, written: list[Node]) -> bool:
    """Of a node that has just given the tracer this result, and has written to these inputs."""
    if _LASTING.search(name := _name_of(node)) or node.kwargs.get("generator") is not None:
        return False
    if result is None and not written_by(node):  # It is there for some other effect.
        return bool(_CHECKS.search(name))
    return all(map(_can_restore, written))


def _name_of(node: Node) -> str:
    """An operator's has its namespace."""
    is_operator = isinstance(node.target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))
    return str(node.target if is_operator else getattr(node.target, "__name__", node.target))


def _is_statistic(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 1 and not value.requires_grad


def _can_restore(node: Node) -> bool:
    value = example(node)
    return (
        node.op == "placeholder"
        and type(value) is torch._subclasses.FakeTensor
        and value.layout is torch.strided
        and values_in(node) <= _MOST_VALUES
        and not (value.requires_grad and torch.is_grad_enabled())  # Autograd has recorded the write.
        and not any(is_true(stride == 0) for stride in value.stride())
    )


def saver(graph: Graph, written: set[Node]) -> Callable[[Sequence[Any]], Callable[[], None]]:
    """A function of the graph's inputs. Its result brings back the `written` ones and the generators as they were."""
    kinds: dict[Any, list[int]] = {}
    for index, node in enumerate(graph.find_nodes(op="placeholder")):
        if node in written:
            kinds.setdefault((example(node).device, example(node).dtype), []).append(index)
    devices = {value.device for value in map(example, graph.nodes) if isinstance(value, Tensor)}
    accelerators = {device: torch.get_device_module(device) for device in devices if device.type not in ("cpu", "meta")}

    def save(inputs: Sequence[Any]) -> Callable[[], None]:
        groups = [[inputs[index] for index in kind] for kind in kinds.values()]
        copies = [*map(_joined, groups)]
        host_state = torch.get_rng_state()
        states = {device: api.get_rng_state(device) for device, api in accelerators.items() if not is_capturing(device)}

        def restore() -> None:
            with torch.inference_mode():
                for group, copy in zip(groups, copies, strict=True):
                    for tensor, values in zip(group, copy.split([*map(Tensor.numel, group)]), strict=True):
                        tensor.data.copy_(values.view_as(tensor))  # An earlier backward pass may need its version.
            torch.set_rng_state(host_state)
            for device, state in states.items():
                accelerators[device].set_rng_state(state, device)

        return restore

    return save


def _joined(tensors: list[Tensor]) -> Tensor:
    """One launch copies all."""
    with torch.no_grad(), torch._C._DisableAutocast():
        return torch.cat([tensor.flatten() for tensor in tensors])
