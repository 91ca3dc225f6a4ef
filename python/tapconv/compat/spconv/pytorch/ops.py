"""The sizes of layers' output grids."""

from collections.abc import Sequence

from tapconv.compat._tables import output_shape
from tapconv.compat.spconv.core import ConvAlgo

__all__ = ["ConvAlgo", "get_conv_output_size", "get_deconv_output_size"]


def get_conv_output_size(
    input_size: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> list[int]:
    """A kernel of -1 spans its whole axis. The geometry may have more axes than the input, as in NVIDIA's exporter."""
    extents = output_shape(input_size, *(axes[: len(input_size)] for axes in (kernel_size, stride, padding, dilation)))
    return [1 if kernel == -1 else extent for kernel, extent in zip(kernel_size, extents, strict=False)]


def get_deconv_output_size(
    input_size: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    output_padding: Sequence[int],
) -> list[int]:
    """As in spconv, dilation takes no part."""
    if -1 in kernel_size:
        raise ValueError(f"a transposed layer's kernel cannot span a whole axis, but kernel_size is {kernel_size}")
    geometry = (axes[: len(input_size)] for axes in (kernel_size, stride, padding, output_padding))
    axes = zip(input_size, *geometry, strict=True)
    return [(n - 1) * s - 2 * p + k + extra for n, k, s, p, extra in axes]
