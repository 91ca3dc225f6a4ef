"""What the routes for plain eager calls share, such as those of the fused norms.

A tracer, a dispatch mode or a function transform is instead shown the operations that they stand for, which are also
their fallback and give their higher derivatives.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad

from tapconv._backends.choice import choice_for
from tapconv._tracing import is_watched

_PLAIN = Tensor, torch.nn.Parameter


def is_native(name: str, input: Tensor, weight: Tensor | None) -> bool:
    if is_watched() or type(input) not in _PLAIN or (weight is not None and type(weight) not in _PLAIN):
        return False
    return forward_ad._current_level < 0 and choice_for(input.device)[name]


def quick_apply(function: type[Function]) -> Callable[..., Tensor]:
    """Without `Function.apply`, which spends 3 microseconds on `torch.func` before it comes to this."""
    return super(Function, function).apply  # type: ignore[misc, no-any-return]


def differentiable_grads(
    formula: Callable[..., Tensor], operands: Sequence[Any], grad: Tensor, needs: Any
) -> list[Any]:
    """The gradients of `formula(*operands)` for a backward pass that is itself recorded, or watched."""
    with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
        # An alias for each, since one operand may have been made from another, or be given twice.
        aliases = [x if x is None else x.view_as(x) for x in operands]
        output = formula(*aliases)
    wanted = {index: x for index, x in enumerate(aliases) if needs[index] and x is not None}
    grads = (
        torch.autograd.grad(output, [*wanted.values()], grad, create_graph=torch.is_grad_enabled()) if wanted else ()
    )
    return [*map(dict(zip(wanted, grads, strict=True)).get, range(len(operands)))]


def needs_formula(grad: Tensor) -> bool:
    return torch.is_grad_enabled() or is_watched() or torch._C._functorch.is_legacy_batchedtensor(grad)
