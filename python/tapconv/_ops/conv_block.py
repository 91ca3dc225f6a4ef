"""A convolution, its batch norm, a residual and an activation as one autograd node, which saves the host's time."""

from typing import Any

from torch import Tensor, enable_grad, zeros_like
from torch.autograd import Function

from tapconv import _core
from tapconv._ops.batch_norm import BatchNorm, backward_from, batch_norm, forward_to_save
from tapconv._ops.conv import Layer, conv, conv_grads, native_conv, native_conv_grads
from tapconv._ops.conv_derivatives import GradSpecs
from tapconv._ops.epilogue import NO_EPILOGUE, Epilogue
from tapconv._ops.norms import is_native, needs_formula, quick_apply
from tapconv._ops.operation import is_recorded


def conv_block(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    residual: Tensor | None,
    layer: Layer,
    norm: BatchNorm,
    epilogue: Epilogue,
) -> Tensor:
    """`activation(norm(conv(input)) + residual)`, for training and inference."""
    if type(layer.map) is not _core.Map or not is_native("batch_norm", input, norm_weight):
        sums = conv(input, weight, bias, None, layer, NO_EPILOGUE)
        return batch_norm(sums, norm_weight, norm_bias, residual, norm, epilogue)
    if is_recorded((weight, input, bias, norm_weight, norm_bias, residual)):
        return _apply(input, weight, bias, norm_weight, norm_bias, residual, layer, norm, epilogue)
    sums = native_conv(input, weight, bias, None, layer, NO_EPILOGUE)
    return _core.batch_norm(sums, norm_weight, norm_bias, residual, norm, epilogue, False, True)[0]


class _ConvBlock(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Tensor:
        norm_weight, norm_bias, residual, ctx.layer, ctx.norm, ctx.epilogue = rest
        sums = native_conv(input, weight, bias, None, ctx.layer, NO_EPILOGUE)
        output, saved = forward_to_save(sums, norm_weight, norm_bias, residual, ctx.norm, ctx.epilogue)
        ctx.save_for_backward(input, weight, bias, *saved)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        input, weight, bias, *saved = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()
        needs, layer = ctx.needs_input_grad, ctx.layer
        if is_watched := needs_formula(grad):  # The saved sums have no history.
            with enable_grad():
                saved[0] = conv(input, weight, bias, None, layer, NO_EPILOGUE)
        grad, *norm_grads = backward_from(saved, ctx.norm, ctx.epilogue, grad, (any(needs[:3]), *needs[3:6]))
        del saved
        differentiate, centred = (conv_grads, False) if is_watched else (native_conv_grads, ctx.norm.training)
        grads = through_conv(differentiate, grad, input, weight, bias, layer, needs, centred)
        return *grads, *norm_grads, None, None, None


def through_conv(
    differentiate: Any, grad: Any, input: Tensor, weight: Tensor, bias: Any, layer: Layer, needs: Any, centred: bool
) -> Any:
    """The gradients that it `needs`, of the input, the weight and the bias. A `centred` gradient sums to zero."""
    if grad is None:
        return None, None, None
    specs = GradSpecs(weight.shape, weight.dtype, bias.dtype if needs[2] and not centred else None)
    grads = differentiate(grad, input if needs[1] else None, weight if needs[0] else None, layer, specs)
    return (*grads[:2], zeros_like(bias)) if needs[2] and centred else grads


_apply = quick_apply(_ConvBlock)
