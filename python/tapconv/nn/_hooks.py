"""Module hooks that know only plain tensors, on layers that take and return sparse ones."""

import functools
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch.nn import Module
from torch.utils import _pytree
from torch.utils.hooks import BackwardHook, RemovableHandle

from tapconv._holder import FeatureHolder, features_of
from tapconv._unfinished import Unfinished

_KEY = -1  # Of the forward hooks below, among a module's. PyTorch's keys are not negative.


class FeatureHooks(Module):
    """The base of tapconv's and the adapters' modules, whose full backward hooks get the gradients of features.

    PyTorch looks only for plain tensors among a call's arguments and results. When it asks for a module's backward
    hooks it is told of none, and two forward hooks attach them instead. A module without hooks pays nothing.
    """

    def _get_backward_hooks(self) -> tuple[list[Any], list[Any]]:
        full, others = Module._get_backward_hooks(self)
        if full:
            _attach(self)
        return [], others

    def _get_backward_pre_hooks(self) -> list[Any]:
        _attach(self)
        return []

    def register_forward_hook(self, hook: Callable[..., Any], **options: Any) -> RemovableHandle:
        if getattr(hook, "__module__", None) == "torchinfo.torchinfo":
            _teach_torchinfo()
        return super().register_forward_hook(hook, **options)


class _Arguments(tuple[Any, ...]):
    """A call's arguments, which carry its `BackwardHook` from the first forward hook to the second."""

    hook: BackwardHook


def _attach(module: Module) -> None:
    """The two come last, since backward hooks see what all forward hooks have made of the arguments and the result."""
    pairs: list[tuple[Any, Any]] = [(module._forward_pre_hooks, _before), (module._forward_hooks, _after)]
    for hooks, hook in pairs:
        hooks[_KEY] = hook
        OrderedDict.move_to_end(hooks, _KEY)


def _before(module: Module, args: tuple[Any, ...]) -> _Arguments | None:
    hooks, pre_hooks = Module._get_backward_hooks(module)[0], Module._get_backward_pre_hooks(module)
    if not hooks and not pre_hooks:  # They have been removed.
        module._forward_pre_hooks.pop(_KEY, None)
        module._forward_hooks.pop(_KEY, None)
        return None
    hook = BackwardHook(module, hooks, pre_hooks)
    arguments = _Arguments(_through(hook.setup_input_hook, args))
    arguments.hook = hook
    return arguments


def _after(module: Module, args: tuple[Any, ...], result: Any) -> Any:
    if not isinstance(args, _Arguments):
        return None
    if not isinstance(result, tuple):
        return _through(args.hook.setup_output_hook, (result,))[0]
    results = _through(args.hook.setup_output_hook, result)
    return getattr(type(result), "_make", type(result))(results)


def _through(setup: Callable[[tuple[Any, ...]], tuple[Any, ...]], values: tuple[Any, ...]) -> list[Any]:
    """`setup` on the values, with features in the place of sparse tensors."""
    replacements = setup(tuple(map(features_of, values)))
    return [
        old._rebuilt(new, old._sites) if isinstance(old, FeatureHolder) else new
        for old, new in zip(values, replacements, strict=True)
    ]


@functools.cache
def _teach_torchinfo() -> None:
    """torchinfo refuses every type that it does not know, and cannot be told of one. So it is shown the features."""
    torchinfo = sys.modules["torchinfo.torchinfo"]

    def shown(value: Any) -> Any:
        return features_of(value.value if isinstance(value, Unfinished) else value)

    def on_features(measure: Callable[..., Any]) -> Callable[..., Any]:
        def call(data: Any, *args: Any) -> Any:
            return measure(_pytree.tree_map(shown, data, is_leaf=lambda x: isinstance(x, FeatureHolder)), *args)

        return call

    torchinfo.LayerInfo.calculate_size = staticmethod(on_features(torchinfo.LayerInfo.calculate_size))
    vars(torchinfo)["get_total_memory_used"] = on_features(torchinfo.get_total_memory_used)
