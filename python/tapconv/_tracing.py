"""Telling a plain eager call from one that PyTorch's tools are watching."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch._C import _are_functorch_transforms_active, _get_dispatch_mode, _len_torch_dispatch_stack
from torch._compile import _disable_dynamo
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch

_P = ParamSpec("_P")
_T = TypeVar("_T")

_MODES = torch._C._TorchDispatchModeKey
is_jit_tracing = getattr(torch._C, "_is_tracing", lambda: False)  # PyTorch is retiring TorchScript.
# None unless Dynamo is on the lookout for frames to compile.
_frame_callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: True)


class _Thread(threading.local):
    compiles_model = False


this_thread = _Thread()


def is_compiling_model() -> bool:
    """Whether the tracer at work is that of `tapconv.compile`, whose graphs run eagerly and so may hold more."""
    return this_thread.compiles_model


is_compiling_model._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_watched() -> bool:
    """Whether a tracer, a dispatch mode or a function transform must see each operation."""
    return (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or is_jit_tracing()
        or (_python_dispatch._is_in_torch_dispatch_mode and _traces_before_dispatch())
    )


def is_tracing() -> bool:
    """Whether a graph is being recorded, so that sizes may be symbolic and nothing may depend on a tensor's values."""
    if is_dynamo_compiling():
        return True
    if _len_torch_dispatch_stack() and (_get_dispatch_mode(_MODES.FAKE) or _get_dispatch_mode(_MODES.PROXY)):
        return True
    return _python_dispatch._is_in_torch_dispatch_mode and _traces_before_dispatch()


def _traces_before_dispatch() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)


def may_need_gradient(tensor: torch.Tensor) -> bool:
    """A graph of `torch.export` or `make_fx` may be differentiated later, and `torch.func` hides `requires_grad`."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return not is_compiling_model() and torch.compiler.is_exporting() if is_dynamo_compiling() else is_watched()


def untraced(function: Callable[_P, _T], in_models: bool = True) -> Callable[_P, _T]:
    """`torch.compiler.disable`, except that it does not import Dynamo, which takes seconds."""
    disabled = _disable_dynamo(lambda *args, **kwargs: function(*args, **kwargs))  # It cannot mark a bound method.

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        if is_dynamo_compiling():
            return (disabled if in_models or not is_compiling_model() else function)(*args, **kwargs)
        # Dynamo may have skipped this frame, and would still compile the next.
        return (disabled if "torch._dynamo" in sys.modules and _frame_callback() else function)(*args, **kwargs)

    return call


def traced_only_in_models(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """For an adapter's layer, which `tapconv.compile` traces and `torch.compile` does not."""
    return untraced(function, in_models=False)


def may_have_rows(tensor: torch.Tensor) -> bool:
    """A tracer may not know how many sites a layer has created. It then goes on as if there were some."""
    if is_dynamo_compiling():
        return torch.fx.experimental.symbolic_shapes.guard_or_true(tensor.shape[0] != 0)
    return tensor.shape[0] != 0


def has_rows(tensor: torch.Tensor) -> bool:
    """As `may_have_rows`, but a graph of `tapconv.compile` then serves only calls in which there are some."""
    if is_dynamo_compiling():
        if is_compiling_model():
            assume_rows(tensor)
        return may_have_rows(tensor)
    return tensor.shape[0] != 0


def assume_rows(tensor: torch.Tensor) -> torch.Tensor:
    """The tracer of `tapconv.compile` makes a node of this call, and so learns of the assumption."""
    return tensor.new_empty(())  # Nothing reads it. A number that is constant would break the graph.


def memoized(function: Callable[..., _T]) -> Callable[..., _T]:
    """For a pure function of shapes and options, which a small layer cannot afford to work out on every call."""
    cached = functools.lru_cache(maxsize=1024, typed=True)(function)

    def call(*arguments: Any) -> _T:
        if is_dynamo_compiling() or _python_dispatch._is_in_torch_dispatch_mode:  # Symbolic sizes cannot be keys.
            return function(*arguments)
        try:
            return cached(*arguments)
        except TypeError:
            pass  # Nor can a list. Any other fault is found again.
        try:
            return cached(*[tuple(value) if isinstance(value, list) else value for value in arguments])
        except TypeError:
            return function(*arguments)

    return call
