"""A run of convolution blocks as one native call each way, and one autograd node."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from tapconv import _core
from tapconv._backends.native import matmul_options
from tapconv._ops.batch_norm import BatchNorm, batch_norm
from tapconv._ops.conv import ALGORITHMS, Layer, conv
from tapconv._ops.eager import differentiable_grads, is_native, needs_formula, quick_apply
from tapconv._ops.epilogue import NO_EPILOGUE, Epilogue
from tapconv._ops.operation import is_recorded
from tapconv._ops.pointwise import pointwise_conv

_PARAMETERS = 4  # A block's weight and bias, and its norm's.
_BUFFERS = 3  # The first fields of `BatchNorm`.
_NATIVE_MAPS = {_core.Map, type(None)}


def conv_block(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    residual: Tensor | None,
    layer: Layer | None,
    norm: BatchNorm,
    epilogue: Epilogue,
) -> Tensor:
    """`activation(norm(conv(input)) + residual)`, unfused. Without a layer, `weight` is `[C_in, C_out]`."""
    sums = pointwise_conv(input, weight, bias) if layer is None else conv(input, weight, bias, None, layer, NO_EPILOGUE)
    return batch_norm(sums, norm_weight, norm_bias, residual, norm, epilogue)


class Step(NamedTuple):
    """A block but for its tensors and its map. A run's values are numbered: its inputs, and then each step's output."""

    input: int
    residual: int | None
    groups: int
    algorithm: str
    training: bool
    momentum: float | None
    eps: float
    epilogue: Epilogue


class BlockRun:
    """`conv_block` for each step in turn. Only the last may have as its residual an input that no layer reads."""

    def __init__(self, inputs: int, steps: Sequence[Step]) -> None:
        self.__name__ = "block_run"  # FX calls a node's target by it.
        self.inputs, self.steps = inputs, steps
        self.native = _core.Blocks(inputs, [(*step[:3], ALGORITHMS[step.algorithm], *step[4:]) for step in steps])

    def __call__(self, maps: list[Any], buffers: list[Any], *operands: Any) -> Tensor:
        """The operands are the inputs, and then each step's parameters. A step's map is None if it has no layer."""
        input = operands[0]
        if not (_NATIVE_MAPS.issuperset(map(type, maps)) and is_native("batch_norm", input, operands[self.inputs + 2])):
            return self.one_by_one(self.steps, maps, buffers, operands)
        if is_recorded(operands):
            return _apply((self, maps, buffers), *operands)
        return self.native.forward(maps, operands, buffers, matmul_options(input.dtype), False)[0]

    def one_by_one(self, steps: Sequence[Step], maps: list[Any], buffers: list[Any], operands: Sequence[Any]) -> Tensor:
        values = dict(enumerate(operands[: self.inputs]))
        for index, (step, map) in enumerate(zip(steps, maps, strict=True)):
            start = self.inputs + index * _PARAMETERS
            weight, bias, norm_weight, norm_bias = operands[start : start + _PARAMETERS]
            mean, variance, batches = buffers[index * _BUFFERS : (index + 1) * _BUFFERS]
            input, residual = values[step.input], None if step.residual is None else values[step.residual]
            layer = None if map is None else Layer(map, step.groups, step.algorithm)
            norm = BatchNorm(mean, variance, batches, step.training, step.momentum, step.eps)
            output = conv_block(input, weight, bias, norm_weight, norm_bias, residual, layer, norm, step.epilogue)
            read = {number for later in steps[index + 1 :] for number in (later.input, later.residual)}
            values = {number: values[number] for number in values.keys() & read} | {self.inputs + index: output}
        return output


class _BlockRun(Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[BlockRun, list[Any], list[Any]], *operands: Any) -> Tensor:
        run, maps, buffers = ctx.call = call
        output, saved = run.native.forward(maps, operands, buffers, matmul_options(operands[0].dtype), True)
        ctx.save_for_backward(*saved)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (run, maps, buffers), needs, saved = ctx.call, ctx.needs_input_grad[1:], list(ctx.saved_tensors)
        ctx.maybe_clear_saved_tensors()
        if needs_formula(grad):
            return None, *_differentiable_grads(run, maps, buffers, saved, grad, needs)
        return None, *run.native.backward(maps, saved, grad, needs, matmul_options(grad.dtype))


def _differentiable_grads(
    run: BlockRun, maps: list[Any], buffers: list[Any], saved: list[Any], grad: Tensor, needs: Any
) -> list[Any]:
    """What lies within the run has no history, so the run is repeated, without counting in the running statistics."""
    operands, (*steps, last) = saved[: len(needs)], run.steps
    if last.residual is not None and last.residual < run.inputs and operands[last.residual] is None:
        # It has not been saved. It matters only through a ReLU, whose output has been.
        operands[last.residual] = torch.zeros_like(grad, requires_grad=True)
        if last.epilogue.activation == "relu":
            grad, last = grad.masked_fill(saved[len(needs) + len(steps)] <= 0, 0), last._replace(epilogue=NO_EPILOGUE)
    steps.append(last)
    buffers = [None if steps[index // _BUFFERS].training else buffer for index, buffer in enumerate(buffers)]
    return differentiable_grads(lambda *aliases: run.one_by_one(steps, maps, buffers, aliases), operands, grad, needs)


_apply = quick_apply(_BlockRun)
