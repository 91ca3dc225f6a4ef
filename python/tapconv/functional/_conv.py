"""Sparse convolutions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tapconv import _autograd
from tapconv._arguments import per_axis, require_tensor
from tapconv._tensor import SparseTensor
from tapconv.backends import native

_ALGORITHMS = dict(native.Algorithm.__members__)
_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def submanifold_conv(
    x: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    algorithm: str = "auto",
) -> SparseTensor:
    """Convolves `x` with a centred kernel, at its own sites only.

    The result equals a dense convolution with "same" padding, read at those sites. Where sites repeat, a row's centre
    tap is the row itself, and every other tap finds the lowest row at its site. The output and all gradients have the
    same bits on every run, and nothing waits for the GPU.

    Args:
        x: Features `[N, C_in]` in float16, bfloat16, float32 or float64.
        weight: `[C_out, *kernel, C_in]`, with an odd extent for each of the grid's axes.
        bias: `[C_out]`.
        dilation: The distance between taps, for all axes or for each.
        groups: Must be 1.
        algorithm: How a GPU walks the map: `auto`, `implicit`, `masked`, `implicit_split_k`, `masked_split_k` or
            `explicit`. All agree up to rounding.

    Returns:
        Features `[N, C_out]` on the same sites, in the same order.
    """
    if not isinstance(x, SparseTensor):
        raise TypeError(f"x must be a tapconv.SparseTensor, not {type(x).__name__}")
    require_tensor(weight, "weight")
    if bias is not None:
        require_tensor(bias, "bias")
    if groups != 1:
        raise NotImplementedError(f"grouped convolution is not implemented: groups must be 1, not {groups}")
    if algorithm not in _ALGORITHMS:
        raise ValueError(f"algorithm must be one of {', '.join(_ALGORITHMS)}, not {algorithm!r}")

    sites = x._sites
    dimensions = len(sites._spatial_shape)
    kernel = tuple(weight.shape)[1:-1]
    if len(kernel) != dimensions:
        raise ValueError(
            f"weight must be [C_out, *kernel, C_in] with a {dimensions}-dimensional kernel, not {list(weight.shape)}"
        )
    features = _cast_features(x._features, weight, bias)
    map = sites._submanifold_map(kernel, per_axis(dilation, dimensions, "dilation"))
    return SparseTensor._on(sites, _autograd.conv(map, _ALGORITHMS[algorithm], features, weight, bias))


def _cast_features(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The features in the dtype to compute in. The weight and bias must have it too, unless autocast may cast them."""
    dtype = features.dtype
    device_type = "cuda" if features.is_cuda else "cpu"
    allowed: tuple[torch.dtype, ...] = (dtype,)
    if torch.is_autocast_enabled(device_type) and dtype in _AUTOCAST_DTYPES:
        allowed = _AUTOCAST_DTYPES
        features = features.to(torch.get_autocast_dtype(device_type))
    if weight.dtype not in allowed:
        raise ValueError(f"weight is {weight.dtype}, but the features are {dtype}")
    if bias is not None and bias.dtype not in allowed:
        raise ValueError(f"bias is {bias.dtype}, but the features are {dtype}")
    return features
