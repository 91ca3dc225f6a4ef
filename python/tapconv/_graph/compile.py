"""`compile`: a model that runs as graphs, and is otherwise the model itself."""

import copy
import copyreg
import functools
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad
from torch.nn import Module

from tapconv._tracing import is_watched

_Model = TypeVar("_Model", bound=Module)
_GLOBAL_HOOKS = [
    getattr(torch.nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]
_MODES = {
    (True, True): "Training",
    (True, False): "Training mode without gradients",
    (False, True): "Eval mode with gradients",
    (False, False): "Inference",
}


def compile(model: _Model) -> _Model:
    """A faster twin of `model`, for training and inference. Its first call traces it, which takes some seconds.

    Convolutions take over the batch norms, residual additions and activations after them, wherever the model's code
    has those, and all sites and maps are built early. Results are the model's up to rounding. What cannot be traced
    runs eagerly, and `explain` says what and why.

    The twin is an instance of the model's class, and shares all its attributes: parameters, buffers, submodules, hooks
    and training mode. Both have the same state dict. `model` itself stays eager.
    """
    if not isinstance(model, Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"model must be a torch.nn.Module written in Python, not {type(model).__name__}")
    if torch.__version__ < "2.11":
        raise RuntimeError(f"tapconv.compile needs PyTorch 2.11 or later, not {torch.__version__}")
    if "forward" in vars(model):
        raise ValueError("the model's forward was replaced by a function: compile first, and wrap the result")
    if isinstance(model, _Compiled):
        return model
    twin: _Model = object.__new__(_compiled_class(type(model)))
    object.__setattr__(twin, "__dict__", vars(model))
    return twin


def explain(model: Module) -> str:
    """What the calls of a compiled model have fused so far, what they have left, and why."""
    if not isinstance(model, _Compiled):
        raise TypeError(f"model must be a result of tapconv.compile, not a plain {type(model).__name__}")
    lines: list[object] = []
    for mode, tracer in model._tapconv_tracers.items():
        lines += [f"# {mode}", *(tracer.compilations or ["Nothing to fuse was found."])]
    return "\n".join(map(str, lines)) or "Nothing has been compiled: call the model first."


class _Compiled:
    _tapconv_tracers: dict[str, Any]
    _tapconv_original: type[Module]

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        """It is stored as the plain model, which loads wherever that does."""
        return copyreg._reconstructor, (self._tapconv_original, object, None), self.__getstate__()  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Module:
        plain = object.__new__(self._tapconv_original)
        object.__setattr__(plain, "__dict__", vars(self))
        memo.setdefault(id(memo), []).append(plain)
        return compile(copy.deepcopy(plain, memo))


def _is_observed() -> bool:
    """PyTorch's tracers, transforms and global hooks see the model as it is."""
    return is_watched() or forward_ad._current_level >= 0 or any(_GLOBAL_HOOKS)


def _compiled_class(original: type[Module]) -> type[Any]:
    from tapconv._graph.tracer import Tracer  # Importing Dynamo takes seconds.

    tracers: dict[str, Tracer] = {}  # What cannot be traced in one mode says nothing of another.

    @functools.wraps(original.forward)
    def forward(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        if _is_observed():
            return original.forward(self, *args, **kwargs)
        mode = _MODES[self.training, torch.is_grad_enabled()]
        tracer = tracers.get(mode) or tracers.setdefault(mode, Tracer(original.forward, self))
        return tracer.run(self, *args, **kwargs)

    members = {"forward": forward, "_tapconv_tracers": tracers, "_tapconv_original": original}
    return type(original)(original.__name__, (_Compiled, original), members | {"__module__": original.__module__})  # type: ignore[misc, no-any-return]
