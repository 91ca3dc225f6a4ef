"""Leaving `no_grad`, `inference_mode` and `autocast` after an error. In a graph they are plain calls, not a `with`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.autograd.grad_mode import _enter_inference_mode, _exit_inference_mode
from torch.fx import GraphModule
from torch.fx._lazy_graph_module import _LazyGraphModule

from tapconv._graph.nodes import calls

SWITCHES = _enter_autocast, _exit_autocast, _enter_inference_mode, _exit_inference_mode, torch._C._set_grad_enabled


def function_of(module: GraphModule) -> Callable[..., Any]:
    """The graph as a function that leaves its contexts however it ends."""
    _LazyGraphModule.force_recompile(module)  # Or its `forward` would be a stub, which calls the module.
    graph = module.forward
    if not any(calls(node, *SWITCHES) for node in module.graph.nodes):
        return graph

    def run(*inputs: Any) -> Any:
        is_grad_enabled = torch.is_grad_enabled()
        try:
            return graph(*inputs)
        except BaseException as error:
            _leave_contexts(error)  # A variable here that held the traceback would keep the graph's tensors alive.
            torch.set_grad_enabled(is_grad_enabled)
            raise

    return run


def _leave_contexts(error: BaseException) -> None:
    """FX drops a variable after its last use, so the contexts that the graph's frame holds are those still open."""
    inner = error.__traceback__ and error.__traceback__.tb_next
    for value in reversed(list(inner.tb_frame.f_locals.values()) if inner else []):
        if isinstance(value, (torch.autocast, torch._C._InferenceMode)):
            value.__exit__(None, None, None)
