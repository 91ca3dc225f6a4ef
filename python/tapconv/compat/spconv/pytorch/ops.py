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
    """As in spconv, the geometry may have more axes than `input_size`. NVIDIA's exporter relies on that."""
    return output_shape(input_size, *(axes[: len(input_size)] for axes in (kernel_size, stride, padding, dilation)))


def get_deconv_output_size(
    input_size: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    output_padding: Sequence[int],
) -> list[int]:
    """As in spconv, dilation takes no part."""
    geometry = (axes[: len(input_size)] for axes in (kernel_size, stride, padding, output_padding))
    axes = zip(input_size, *geometry, strict=True)
    return [(n - 1) * s - 2 * p + k + extra for n, k, s, p, extra in axes]
