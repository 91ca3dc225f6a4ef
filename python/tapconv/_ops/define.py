"""Making a function an operator."""

import typing
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

# Older releases of PyTorch infer a schema only from the `typing` module's spellings.
_SPELLINGS: dict[object, object] = {
    Sequence[bool]: typing.Sequence[bool],
    Sequence[int]: typing.Sequence[int],
    Sequence[Tensor]: typing.Sequence[Tensor],
    list[Tensor]: typing.List[Tensor],  # noqa: UP006
    tuple[Tensor, Tensor]: typing.Tuple[Tensor, Tensor],  # noqa: UP006
}


class Operator(Protocol):
    """What is used of PyTorch's `CustomOpDef`."""

    def __call__(self, *arguments: Any) -> Any: ...
    def register_fake(self, shapes: Callable[..., Any], /) -> object: ...
    def register_autograd(self, backward: Callable[..., Any], /, *, setup_context: Callable[..., None]) -> None: ...


def operator(capturable: bool = False) -> Callable[[Callable[..., Any]], Operator]:
    """Unless `capturable`, it stays out of the CUDA graphs of `torch.compile`: it may wait, or use cached maps."""

    def define(function: Callable[..., Any]) -> Operator:
        function.__annotations__ = {name: _SPELLINGS.get(kind, kind) for name, kind in function.__annotations__.items()}
        tag = None if capturable else getattr(torch.Tag, "cudagraph_unsafe", None)
        options: dict[str, Any] = {} if tag is None else {"tags": (tag,)}
        return torch.library.custom_op(f"tapconv::{function.__name__}", function, mutates_args=(), **options)

    return define
