"""A short cut through Dynamo's guards.

Before each call, and so while the GPU idles, they check thousands of attributes of a model's layers one by one. It is
several times quicker to see that nothing in those layers has been replaced since the guards last passed.
"""

import enum
import gc
import weakref
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import DictGuardManager, TensorGuards
from torch.nn import Module

from tapconv import _core
from tapconv._graph.hook_watch import HOOKS

_FEWEST_GUARDS = 100
_MOST_MISSES = 8  # In a row. Then the layers change with every call, and snapshots would only cost time.
_CONSTANTS = type(None), int, float, str, enum.Enum, torch.dtype, torch.device
_READ = "_parameters", "_buffers", "_modules"
_UNREAD = vars(Module()).keys() - {*_READ, *HOOKS}  # The rest of PyTorch's bookkeeping.


class _Snapshot:
    """All that is within those children of a model which hold only layers, tensors and constants."""

    def __init__(self, model: Module) -> None:
        self._children = model._modules
        self._containers: list[Any] = [self._children]
        self._tensors: list[Tensor] = []
        self.layers: list[Module] = []
        self.names = {name for name, child in self._children.items() if self._add(child)}
        self._types = [*map(type, self.layers)]
        bases = {base for layer in set(self._types) for base in layer.__mro__[:-1]}
        self._containers += gc.get_referents(*map(vars, bases))
        self._contents = gc.get_referents(*self._containers)
        self._guards = TensorGuards(*self._tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def holds(self, model: Module) -> bool:
        return (
            model._modules is self._children
            and _core.have_referents(self._containers, self._contents)
            and [*map(type, self.layers)] == self._types
            and self._guards.check(*self._tensors)
        )

    def _add(self, value: Any, depth: int = 0) -> bool:
        """Returns whether all of the value could be added."""
        if type(value) in (Tensor, torch.nn.Parameter):
            self._tensors.append(value)
            members = [vars(value)]
        elif isinstance(value, Module):
            self.layers.append(value)
            self._containers.append(vars(value))
            members = [member for name, member in vars(value).items() if name not in _UNREAD]
        elif isinstance(value, (tuple, list, dict)):
            members = list(value.values() if isinstance(value, dict) else value)
            if not isinstance(value, tuple):
                self._containers.append(value)
        else:
            return isinstance(value, _CONSTANTS)
        return depth < 64 and all(self._add(member, depth + 1) for member in members)  # There may be a cycle.


def add_short_cut(guards: Any, name: str, model: Module) -> None:
    """`guards` are those of a frame in which `model` has that `name`."""
    if not _is_hashed_by_identity(model):
        return
    first, all_guards, misses = _Snapshot(model), guards.root, 0
    snapshots, names = weakref.WeakKeyDictionary({model: first}), first.names
    sources = {f"L[{name!r}]._modules[{child!r}]" for child in names}
    if _count_within(all_guards, sources) < max(_FEWEST_GUARDS, len(first.layers)):
        return

    def check(frame: dict[str, Any]) -> bool:
        nonlocal misses
        model = frame[name]
        if not _is_hashed_by_identity(model):
            return bool(all_guards.check(frame))
        if (known := snapshots.get(model)) and known.holds(model):
            misses = 0
            return True
        if not all_guards.check(frame):
            return False
        snapshots.pop(model, None)
        if (misses := misses + 1) <= _MOST_MISSES and (snapshot := _Snapshot(model)).names >= names:
            snapshots[model] = snapshot
        return True

    guards.root = all_guards.clone_manager(lambda guard: guard.get_source() not in sources)
    # This runs before the guards that remain. After them, `all_guards` would see each input again, as an alias.
    guards.root.add_lambda_guard(check, [f"the layers of {name} pass their guards"], None)
    guards.check_verbose = all_guards.check_verbose  # So that `explain` names the guard that failed.


def _is_hashed_by_identity(model: object) -> bool:
    return isinstance(model, Module) and type(model).__hash__ is object.__hash__


def _count_within(guard: Any, sources: set[str], is_within: bool = False) -> int:
    is_within = is_within or guard.get_source() in sources
    children = guard.get_child_managers()
    if isinstance(guard, DictGuardManager):
        children += [value for _, value in guard.get_key_value_managers().values() if value is not None]
    return is_within + sum(_count_within(child, sources, is_within) for child in children)
