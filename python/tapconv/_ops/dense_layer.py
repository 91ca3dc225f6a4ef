"""The geometry of a dense convolution and the layouts of its results, worked out once for each shape."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tapconv import _core
from tapconv._arguments import checked_groups, per_axis, positive_ints
from tapconv._tracing import is_tracing, memoized

Axes = int | Sequence[int]


class Geometry(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    far_padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


class TensorSpec(NamedTuple):
    """The shape and strides of an array without gaps, whose channels come first or last in memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Layer(NamedTuple):
    """What the passes of a dense convolution have in common. `input` and `weight` are those of their gradients."""

    geometry: Geometry
    input: TensorSpec
    weight: TensorSpec
    output: TensorSpec
    kernel: str = ""  # for the forward pass, in place of the planner's choice


def layer_for(input: Tensor, weight: Tensor, stride: Axes, padding: Axes | str, dilation: Axes, groups: int) -> Layer:
    """Checks the shapes and PyTorch's arguments for a batched input."""
    return _layer(input.shape, input.stride(), weight.shape, weight.stride(), stride, padding, dilation, groups)


@memoized
def _layer(
    input_shape: tuple[int, ...],
    input_strides: tuple[int, ...],
    weight_shape: tuple[int, ...],
    weight_strides: tuple[int, ...],
    stride: Axes,
    padding: Axes | str,
    dilation: Axes,
    groups: int,
) -> Layer:
    dimensions = len(input_shape) - 2
    if len(weight_shape) != len(input_shape):
        raise ValueError(
            f"weight must be [C_out, C_in / groups, *kernel] with a {dimensions}-dimensional kernel, "
            f"not {list(weight_shape)}"
        )
    stride, dilation = _per_axis(stride, dimensions, "stride"), _per_axis(dilation, dimensions, "dilation")
    paddings = _paddings(padding, weight_shape[2:], stride, dilation)
    geometry = Geometry(stride, *paddings, dilation, checked_groups(groups))
    output_shape = (_traced_output_shape if is_tracing() else _core.dense_output_shape)(
        input_shape, weight_shape, geometry
    )
    input_last = _looks_channels_last(input_shape, input_strides)
    weight_last = _looks_channels_last(weight_shape, weight_strides)
    return Layer(
        geometry,
        _spec(input_shape, input_last),
        _spec(weight_shape, weight_last),
        _spec(output_shape, input_last or weight_last),
    )


def _traced_output_shape(input: Sequence[int], weight: Sequence[int], geometry: Geometry) -> list[int]:
    """Sizes may be symbolic, which the library cannot read. It checks them when the graph runs."""
    axes = zip(input[2:], weight[2:], *geometry[:4], strict=True)
    grid = [
        (size + near + far - (kernel - 1) * step - 1) // stride + 1 for size, kernel, stride, near, far, step in axes
    ]
    return [input[0], weight[0], *grid]


def _per_axis(value: Axes, dimensions: int, name: str, allow_zero: bool = False) -> tuple[int, ...]:
    """PyTorch also takes a sequence of one integer for all axes."""
    return per_axis(
        value[0] if isinstance(value, (tuple, list)) and len(value) == 1 else value, dimensions, name, allow_zero
    )


def _paddings(
    padding: Axes | str, kernel: tuple[int, ...], stride: tuple[int, ...], dilation: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The padding before the first cell and after the last."""
    if padding == "same":
        if any(step != 1 for step in stride):
            raise ValueError(f'padding="same" needs a stride of 1, not {stride}')
        spans = (max(extent - 1, 0) * step for extent, step in zip(kernel, dilation, strict=True))
        totals = positive_ints(spans, "the kernel's span with this dilation", allow_zero=True)
        return tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
    if padding == "valid":
        padding = 0
    if isinstance(padding, str):
        raise ValueError(f'padding must be "valid", "same" or integers, not {padding!r}')
    both = _per_axis(padding, len(kernel), "padding", allow_zero=True)
    return both, both


def _axes_outward(rank: int, channels_last: bool) -> list[int]:
    """The axes from the innermost in memory to the outermost."""
    grid = range(rank - 1, 1, -1)
    return [1, *grid, 0] if channels_last else [*grid, 1, 0]


def _looks_channels_last(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Agrees with PyTorch's choice of a memory format, which allows gaps and settles ties for the default one."""
    if 0 in shape or strides[1] == 0:
        return False
    least = 0
    for axis in _axes_outward(len(shape), channels_last=True):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def _spec(shape: Sequence[int], channels_last: bool) -> TensorSpec:
    strides, stride = [0] * len(shape), 1
    for axis in _axes_outward(len(shape), channels_last):
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    return TensorSpec(tuple(shape), tuple(strides))
