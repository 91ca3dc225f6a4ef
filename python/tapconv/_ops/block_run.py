"""A run of convolution blocks as one autograd node. A node costs the host as much time as a block's launches do."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd import Function

from tapconv import _core
from tapconv._ops.batch_norm import BatchNorm, forward_to_save
from tapconv._ops.conv import Layer, native_conv, native_conv_grads
from tapconv._ops.conv_block import conv_block, through_conv
from tapconv._ops.epilogue import NO_EPILOGUE, Epilogue
from tapconv._ops.norms import differentiable_grads, is_native, needs_formula, quick_apply
from tapconv._ops.operation import is_recorded

_PARAMETERS = 4  # A block's weight and bias, and its norm's.
_SAVED = 9  # Its input, weight and bias, and what `forward_to_save` gives.


# A block but for its parameters. The integer is the block whose input is the residual.
Step = tuple[Layer, BatchNorm, Epilogue, int | None]


def block_run(steps: Sequence[Step], input: Tensor, *parameters: Any) -> Tensor:
    """`conv_block` for each step in turn."""
    are_native = all(type(layer.map) is _core.Map for layer, *_ in steps) and is_native(
        "batch_norm", input, parameters[2]
    )
    if are_native and is_recorded((input, *parameters)):
        return _apply(steps, input, *parameters)
    return _one_by_one(steps, input, *parameters)


def _one_by_one(steps: Sequence[Step], input: Tensor, *parameters: Any) -> Tensor:
    values = [input]
    for index, (layer, norm, epilogue, shortcut) in enumerate(steps):
        weight, bias, norm_weight, norm_bias = parameters[index * _PARAMETERS : (index + 1) * _PARAMETERS]
        residual = None if shortcut is None else values[shortcut]
        values.append(conv_block(values[-1], weight, bias, norm_weight, norm_bias, residual, layer, norm, epilogue))
    return values[-1]


class _BlockRun(Function):
    @staticmethod
    def forward(ctx: Any, steps: Sequence[Step], input: Tensor, *parameters: Any) -> Tensor:
        values, saved = [input], []
        for index, (layer, norm, epilogue, shortcut) in enumerate(steps):
            weight, bias, norm_weight, norm_bias = parameters[index * _PARAMETERS : (index + 1) * _PARAMETERS]
            residual = None if shortcut is None else values[shortcut]
            sums = native_conv(values[-1], weight, bias, None, layer, NO_EPILOGUE)
            output, kept = forward_to_save(sums, norm_weight, norm_bias, residual, norm, epilogue)
            saved += [values[-1], weight, bias, *kept]
            values.append(output)
        ctx.steps = steps
        ctx.save_for_backward(*saved)
        return values[-1]

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        steps, needs, saved = ctx.steps, ctx.needs_input_grad[1:], list(ctx.saved_tensors)
        ctx.maybe_clear_saved_tensors()
        if needs_formula(grad):
            return None, *_differentiable_grads(steps, saved, grad, needs)
        first_needed = needs.index(True)
        grads: list[Tensor | None] = [None] * len(needs)
        of_residuals: dict[int, Any] = {}
        for index in reversed(range(max(first_needed - 1, 0) // _PARAMETERS, len(steps))):
            layer, norm, epilogue, shortcut = steps[index]
            start = 1 + index * _PARAMETERS
            own = first_needed < start, *needs[start : start + _PARAMETERS]
            feeds_back = shortcut is not None and first_needed <= shortcut * _PARAMETERS
            input, weight, bias, *kept = saved[-_SAVED:]
            del saved[-_SAVED:]
            wanted = any(own[:3]), *own[3:], feeds_back
            arguments: Any = *kept, grad, norm.training, epilogue, wanted
            grad, *norm_grads, of_residual = _core.batch_norm_grads(*arguments)
            del kept, arguments
            if feeds_back:
                earlier = of_residuals.get(shortcut)
                of_residuals[shortcut] = of_residual if earlier is None else earlier.add_(of_residual)
            grad, *conv_grads = through_conv(native_conv_grads, grad, input, weight, bias, layer, own, norm.training)
            grads[start : start + _PARAMETERS] = *conv_grads, *norm_grads
            if index in of_residuals:
                grad.add_(of_residuals.pop(index))
        return None, grad, *grads[1:]


def _differentiable_grads(steps: Sequence[Step], saved: list[Any], grad: Tensor, needs: Any) -> list[Any]:
    """What lies within the run has no history, so the run is repeated, without counting in the running statistics."""
    blocks = (saved[start : start + _SAVED] for start in range(0, len(saved), _SAVED))
    parameters = [block[index] for block in blocks for index in (1, 2, 4, 5)]
    steps = [
        (layer, BatchNorm(None, None, None, *norm[3:]) if norm.training else norm, epilogue, shortcut)
        for layer, norm, epilogue, shortcut in steps
    ]
    return differentiable_grads(lambda *operands: _one_by_one(steps, *operands), [saved[0], *parameters], grad, needs)


_apply = quick_apply(_BlockRun)
