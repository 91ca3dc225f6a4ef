"""Converting the weights of sparse convolutions between the layouts of different libraries."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

# The order of a weight's axes: o is the output channel, k the kernel's axes and i the input channel.
_AXES = {
    "tapconv": "oki",
    "flex_gemm": "oki",
    "spconv": "oki",
    "spconv2.1_native": "koi",
    "spconv1": "kio",
    "mx_driving": "kio",
}
# These read a pointwise layer's memory as [C_in, C_out], whatever its shape says.
_REINTERPRETING = ("spconv", "spconv2.1_native")


def convert_checkpoint(
    state_dict: Mapping[str, Any], model: torch.nn.Module, source: str, target: str = "tapconv"
) -> dict[str, Any]:
    """A copy of `state_dict` whose sparse convolutions compute in `target` what they did in `source`.

    Args:
        state_dict: It is not changed. All other entries are shared with the result.
        model: The network, built from any library's layers. Only the names and the geometry of those are read, because
            a weight's shape does not tell whether its layer is sparse or strided.
        source: `tapconv`, `flex_gemm`, `spconv`, `spconv2.1_native`, `spconv1` or `mx_driving`.
        target: One of the same.
    """
    for layout in source, target:
        if layout not in _AXES:
            raise ValueError(f"the layout must be one of {', '.join(_AXES)}, not {layout!r}")
    # A copy of a dictionary keeps the attribute in which PyTorch records each module's version.
    result = copy.copy(state_dict) if isinstance(state_dict, dict) else dict(state_dict)
    for name, layer in model.named_modules(remove_duplicate=False):
        if _is_sparse_conv(layer):
            key = f"{name}.weight" if name else "weight"
            if key not in result:
                raise KeyError(f"the model has a sparse convolution whose {key} is not in the checkpoint")
            result[key] = convert_weight(result[key], layer, source, target, key)
    return result


def convert_weight(weight: Tensor, layer: Any, source: str, target: str, key: str) -> Tensor:
    kernel = _as_sequence(layer.kernel_size)
    outputs, inputs = layer.out_channels, layer.in_channels // getattr(layer, "groups", 1)
    extents = {"o": [outputs], "k": kernel, "i": [inputs]}

    def shape(layout: str) -> list[int]:
        return [extent for axis in _AXES[layout] for extent in extents[axis]]

    def memory_order(layout: str) -> str:
        return "kio" if layout in _REINTERPRETING and _is_pointwise(layer) else _AXES[layout]

    if list(weight.shape) != shape(source):
        raise ValueError(f"{key} is {list(weight.shape)}, but {source} would store that layer as {shape(source)}")
    before, after = memory_order(source), memory_order(target)
    weight = weight.reshape([math.prod(extents[axis]) for axis in before])
    return weight.permute([before.index(axis) for axis in after]).contiguous().view(shape(target))


def _is_sparse_conv(layer: torch.nn.Module) -> bool:
    described = all(hasattr(layer, name) for name in ("weight", "kernel_size", "in_channels", "out_channels"))
    return described and not isinstance(layer, torch.nn.modules.conv._ConvNd)


def _is_pointwise(layer: Any) -> bool:
    stride = 1 if getattr(layer, "subm", False) else getattr(layer, "stride", 1)
    return math.prod([*_as_sequence(layer.kernel_size), *_as_sequence(stride)]) == 1


def _as_sequence(value: int | Sequence[int]) -> Sequence[int]:
    return (value,) if isinstance(value, int) else value
