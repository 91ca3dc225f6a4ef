"""Noticing that a module's hook has been removed, of which PyTorch tells nobody."""

from typing import Any

from torch.nn import Module

HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


class HookWatch:
    def __init__(self) -> None:
        self._hooks: dict[tuple[int, int], dict[int, Any]] = {}  # A module's dict of hooks, by its id and a key in it.

    def add(self, model: Module) -> None:
        """Watches all hooks that the model and its layers have now."""
        for layer in model.modules():
            for hooks in (getattr(layer, kind) for kind in HOOKS):
                self._hooks |= {(id(hooks), key): hooks for key in hooks}

    def has_lost_one(self) -> bool:
        return any(key not in hooks for (_, key), hooks in self._hooks.items())
