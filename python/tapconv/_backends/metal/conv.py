"""Each pass of a convolution as a sequence of launches. Operands are contiguous, and have one dtype."""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tapconv import _settings
from tapconv._backends.metal.launch import Argument, Kernel, ceil_div, empty
from tapconv._backends.metal.maps import Repeats, Table, TableMap
from tapconv._backends.metal.plan import STAGE_COST, Plan, Shape, plan_features, plan_wgrad

ACTIVATIONS = "none", "relu", "leaky_relu", "silu", "gelu", "gelu_tanh"  # `Activation` in epilogue.h.
_MOST_STAGES = 512  # Of one job of a weight's gradient, which would otherwise take as long as there are rows.


class Options(NamedTuple):
    groups: int = 1
    algorithm: str = "auto"
    splits: int = 0  # Into how many parts each sum is forced, if not zero.


class Epilogue(NamedTuple):
    bias: Tensor | None = None
    residual: Tensor | None = None
    activation: str = "none"
    slope: float = 0.0

    @property
    def arguments(self) -> tuple[Argument, ...]:
        struct = [int(self.bias is not None), int(self.residual is not None), ACTIVATIONS.index(self.activation)]
        return self.bias, self.residual, struct, float(self.slope)


_NO_EPILOGUE = Epilogue()


def output(map: TableMap, input: Tensor, weight: Tensor, options: Options, epilogue: Epilogue) -> Tensor:
    return _features(map.table, input, weight, options, epilogue)


def input_grad(map: TableMap, output_grad: Tensor, weight: Tensor, options: Options) -> Tensor:
    """The forward kernel on the adjoint map, with each group's weights transposed."""
    table, mirrored, repeats = map.adjoint
    by_group = weight.view(options.groups, weight.shape[0] // options.groups, -1, weight.shape[-1])
    transposed = (by_group.flip(2) if mirrored else by_group).transpose(1, 3).contiguous().flatten(0, 1)
    if repeats is None:
        return _features(table, output_grad, transposed, options, _NO_EPILOGUE)
    # A site's sum may be beyond 16 bits, and the result must be rounded only once, so this product is in float32.
    sums = _sum_repeats(output_grad, repeats)
    rows = torch.cat([sums, output_grad.float()]) if map.is_submanifold else sums
    return _features(table, rows, transposed.float(), options, _NO_EPILOGUE).to(output_grad.dtype)


def weight_grad(map: TableMap, input: Tensor, output_grad: Tensor, options: Options) -> Tensor:
    """float32 `[C_out, taps, C_in / groups]`."""
    rows, taps = map.table.neighbors.shape
    shape = Shape(rows, taps, options.groups, input.shape[1] // options.groups, output_grad.shape[1] // options.groups)
    plan = plan_wgrad(shape, options.algorithm, options.splits)
    _print_plan("wgrad", input.dtype, shape, plan)
    parts = empty(input, [plan.splits, output_grad.shape[1], taps * shape.inputs], torch.float32)
    arguments = parts, output_grad, input, *map.table, [*shape, int(plan.masked), plan.splits]
    at_once = plan.splits * _MOST_STAGES
    for begin in range(0, max(plan.stages, 1), at_once):  # Without rows, one launch writes the zeros.
        end = min(begin + at_once, plan.stages)
        cost = ceil_div(end - begin, plan.splits) * STAGE_COST
        Kernel("wgrad", "wgrad", input.dtype).run_jobs(plan.tiles * plan.splits, cost, *arguments, [begin, end])
    sums = parts[0] if plan.splits == 1 else _sum_parts(parts, torch.float32, _NO_EPILOGUE)
    return sums.view(-1, taps, shape.inputs)


def bias_grad(output_grad: Tensor) -> Tensor:
    """float32. The sums of both steps are about as long as the root of the rows."""
    rows, channels = output_grad.shape
    count = math.isqrt(rows) + 1
    parts = empty(output_grad, [count, 1, channels], torch.float32)
    kernel = Kernel("sums", "sum_rows", output_grad.dtype)
    kernel.run_items(parts.numel(), count, parts, output_grad, [count, rows, channels])
    return _sum_parts(parts, torch.float32, _NO_EPILOGUE)[0]


def _features(table: Table, input: Tensor, weight: Tensor, options: Options, epilogue: Epilogue) -> Tensor:
    rows, taps = table.neighbors.shape
    shape = Shape(rows, taps, options.groups, weight.shape[-1], weight.shape[0] // options.groups)
    plan = plan_features(shape, options.algorithm, options.splits)
    _print_plan("features", input.dtype, shape, plan)

    def launch(results: Sequence[Tensor | None]) -> None:
        arguments = *results, input, weight, *table, [*shape, int(plan.masked), plan.splits], *epilogue.arguments
        cost = ceil_div(plan.stages, plan.splits) * STAGE_COST
        Kernel("features", "features", input.dtype).run_jobs(plan.tiles * plan.splits, cost, *arguments)

    if plan.splits == 1:
        launch([result := empty(input, [rows, weight.shape[0]], input.dtype), None])
        return result
    launch([None, parts := empty(input, [plan.splits, rows, weight.shape[0]], torch.float32)])
    return _sum_parts(parts, input.dtype, epilogue)


def _sum_parts(parts: Tensor, dtype: torch.dtype, epilogue: Epilogue) -> Tensor:
    sums = empty(parts, parts.shape[1:], dtype)
    arguments = sums, parts, list(parts.shape), *epilogue.arguments
    Kernel("sums", "sum_parts", dtype).run_items(sums.numel(), len(parts), *arguments)
    return sums


def _sum_repeats(grad: Tensor, repeats: Repeats) -> Tensor:
    sums = empty(grad, grad.shape, torch.float32)
    Kernel("sums", "sum_repeats", grad.dtype).run_items(sums.numel(), 3, sums, grad, *repeats, list(grad.shape))
    return sums


def _print_plan(product: str, dtype: torch.dtype, shape: Shape, plan: Plan) -> None:
    if _settings.debug.get() == "1":
        print(
            f"tapconv: sparse {product} {str(dtype).removeprefix('torch.')} rows={shape.rows} taps={shape.taps} "
            f"channels={shape.inputs} width={shape.outputs} groups={shape.groups}: "
            f"metal/64x64 splits={plan.splits}{' masked' * plan.masked}",
            file=sys.stderr,
        )
