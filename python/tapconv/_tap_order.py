"""The kernels of MinkowskiEngine and torchsparse, which list their taps along one axis: `[taps, C_in, C_out]`."""

import math
from collections.abc import Sequence

from torch import Tensor

from tapconv._ops.listed_conv import Listing
from tapconv._tracing import memoized

LISTED_LAYOUTS = "minkowski", "torchsparse1", "torchsparse2"


def kernel_shape(
    kernel_size: Sequence[int], stride: Sequence[int], inputs: int, outputs: int, layout: str
) -> list[int]:
    """A single tap has no axis at stride 1, and in torchsparse 1.4 at any stride."""
    taps = math.prod(kernel_size)
    is_matrix = taps == 1 and (max(stride) == 1 or layout == "torchsparse1")
    return [inputs, outputs] if is_matrix else [taps, inputs, outputs]


def as_weight(kernel: Tensor, kernel_size: Sequence[int], layout: str) -> Tensor:
    """A view as `[C_out, *kernel_size, C_in]`."""
    return listing_of(kernel.shape, kernel_size, layout).weight(kernel)


@memoized
def listing_of(shape: Sequence[int], kernel_size: Sequence[int], layout: str) -> Listing:
    """That of a kernel with this `shape`."""
    axes, (inputs, outputs) = _axes(kernel_size, layout), shape[-2:]
    box, to_weight = (*[kernel_size[axis] for axis in axes], inputs, outputs), (-1, *axes, -2)
    if math.prod(shape) != math.prod(box):
        raise ValueError(f"a kernel of {tuple(kernel_size)} must have {math.prod(kernel_size)} taps, not {list(shape)}")
    shape, to_box = (outputs, *kernel_size, inputs), (*[1 + axis for axis in axes], -1, 0)
    return Listing(box, to_weight, to_box, shape, _permuted_strides(box, to_weight))


def _permuted_strides(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return tuple(strides[axis] for axis in axes)


def as_kernel(weight: Tensor, layout: str) -> Tensor:
    """The inverse of `as_weight`, always with an axis for the taps."""
    return weight.permute(*[1 + axis for axis in _axes(weight.shape[1:-1], layout)], -1, 0).flatten(0, -3)


def _axes(kernel_size: Sequence[int], layout: str) -> range:
    """From the slowest to the fastest. The first runs fastest, except in torchsparse's kernels with even counts."""
    axes = range(len(kernel_size))
    return axes[::-1] if layout == "minkowski" or math.prod(kernel_size) % 2 else axes
