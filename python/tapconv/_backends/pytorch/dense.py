"""Dense convolution and tiled products, by PyTorch's own."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from tapconv import _core
from tapconv._backends.dense import ConvPlan, Tiles
from tapconv._backends.interface import Gradients
from tapconv._backends.pytorch.checks import require_device, without_rows, without_values
from tapconv._backends.pytorch.overlaps import require_apart
from tapconv._backends.pytorch.sums import sum_dtype, widened, without_autocast
from tapconv._ops.dense_layer import Form, Geometry, Layer

_NO_OPTIONS = False, "", 0


def conv(layer: Layer, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    _checked_plan(layer, input, weight, bias, without_rows(input))
    if 0 in layer.output.shape:
        return input.new_empty_strided(*layer.output)
    stride, padding, _, dilation, groups = layer.geometry
    operands = _padded(widened(input), layer.geometry), widened(weight), None if bias is None else widened(bias)
    with without_autocast(input.device):
        sums = torch.convolution(*operands, stride, padding, dilation, False, (0,) * len(stride), groups)
    return _in_form(sums, layer.output, input.dtype)


def conv_grads(
    layer: Layer, input: Tensor | None, weight: Tensor | None, output_grad: Tensor, wanted: Sequence[bool]
) -> Gradients:
    if 0 in layer.output.shape:
        forms = layer.input, layer.weight, Form(layer.weight.shape[:1], (1,))
        zeros = [
            output_grad.new_empty_strided(*form).zero_() if flag else None
            for form, flag in zip(forms, wanted, strict=False)
        ]
        return zeros[0], zeros[1], zeros[2]
    stride, padding, _, dilation, groups = layer.geometry
    dtype, grad = output_grad.dtype, widened(output_grad)
    # Of an operand that no wanted gradient needs, PyTorch reads only the shape.
    input = grad.new_zeros(()).expand(layer.input.shape) if input is None else widened(input)
    weight = grad.new_zeros(()).expand(layer.weight.shape) if weight is None else widened(weight)
    geometry = stride, padding, dilation, False, (0,) * len(stride), groups
    input_grad, weight_grad, _ = torch.ops.aten.convolution_backward(
        grad, _padded(input, layer.geometry), weight, None, *geometry, (wanted[0], wanted[1], False)
    )
    return (
        _in_form(input_grad[tuple(map(slice, layer.input.shape))], layer.input, dtype) if wanted[0] else None,
        _in_form(weight_grad, layer.weight, dtype) if wanted[1] else None,
        grad.sum((0, *range(2, grad.ndim))).to(dtype) if wanted[2] else None,
    )


def conv_plan(layer: Layer, input: Tensor, weight: Tensor, bias: Tensor | None) -> ConvPlan:
    plan = _checked_plan(layer, input, weight, bias, without_values(input))
    return plan._replace(kernel=plan.kernel and "pytorch")


def tiled_matmul(a: Tiles, b: Tiles) -> list[list[Tensor]]:
    _check_tiles(a, b)
    first = a[0][0]
    columns = [[widened(tile) for tile in column] for column in zip(*b, strict=True)]

    def product(row: list[Tensor], column: list[Tensor]) -> Tensor:
        sums = first.new_zeros(row[0].shape[0], column[0].shape[1], dtype=sum_dtype(first.dtype))
        for left, right in zip(row, column, strict=True):
            sums.addmm_(left, right)
        return sums.to(first.dtype)

    return [[product(row, column) for column in columns] for row in ([*map(widened, row)] for row in a)]


def tiled_matmul_out(a: Tiles, b: Tiles, out: Tiles) -> None:
    _check_tiles(a, b, out)
    require_apart(_by_name(out=out), _by_name(a=a, b=b))
    for tile, result in zip(chain(*out), chain(*tiled_matmul(a, b)), strict=True):
        tile.copy_(result)


def _checked_plan(layer: Layer, input: Tensor, weight: Tensor, bias: Tensor | None, stand_in: Tensor) -> ConvPlan:
    require_device(weight, "weight", input, "input")
    if bias is not None:
        require_device(bias, "bias", input, "input")
        bias = without_values(bias)
    output = stand_in.new_empty(stand_in.shape[0], *layer.output.shape[1:])
    kind, kernel, flops, bytes = _core.plan_dense_conv(
        stand_in, without_values(weight), bias, output, layer.geometry, _NO_OPTIONS
    )
    return ConvPlan(kind.name, kernel, flops, bytes)


def _padded(input: Tensor, geometry: Geometry) -> Tensor:
    """With what the far end of each axis has more than the near one, since PyTorch pads both alike."""
    if geometry.far_padding == geometry.padding:
        return input
    extra = [(0, far - near) for near, far in zip(geometry.padding, geometry.far_padding, strict=True)]
    return torch.nn.functional.pad(input, list(chain(*reversed(extra))))


def _in_form(values: Tensor, form: Form, dtype: torch.dtype) -> Tensor:
    if values.dtype is dtype and values.stride() == form.strides and values._base is None:
        return values
    return values.new_empty_strided(*form, dtype=dtype).copy_(values)


def _check_tiles(*grids: Tiles) -> None:
    """`a`, `b` and perhaps `out`. Stand-ins must keep their shapes, so only a misfit goes to the library."""
    a, b = grids[:2]
    first = a[0][0]
    for name, tile in _by_name(**dict(zip(("a", "b", "out"), grids, strict=False))).items():
        require_device(tile, name, first, "a[0][0]")

    tiles = list(chain(*chain(*grids)))
    if all(chain(*grids)) and all(tile.ndim == 2 and tile.dtype is first.dtype for tile in tiles):
        heights, depths, widths = [row[0].shape[0] for row in a], *([t.shape[1] for t in grid[0]] for grid in (a, b))
        sides = (heights, depths), (depths, widths), (heights, widths)
        expected = [[[(height, width) for width in columns] for height in rows] for rows, columns in sides]
        shapes = [[[tile.shape for tile in row] for row in grid] for grid in grids]
        fits = shapes == expected[: len(grids)] and max(map(sum, (heights, depths, widths))) <= _core.MAX_ROWS
        if fits and first.is_floating_point() and first.element_size() > 1:
            return
    # Operands may be broadcast, so theirs take no memory however large they are.
    a, b = ([[without_values(t.new_empty(())).expand(t.shape) for t in row] for row in grid] for grid in (a, b))
    if len(grids) == 2:
        _core.tiled_matmul(a, b, _NO_OPTIONS)
    else:
        _core.tiled_matmul_out(a, b, [[without_values(tile) for tile in row] for row in grids[2]], _NO_OPTIONS)


def _by_name(**grids: Tiles) -> dict[str, Tensor]:
    return {
        f"{name}[{i}][{j}]": tile
        for name, grid in grids.items()
        for i, row in enumerate(grid)
        for j, tile in enumerate(row)
    }
