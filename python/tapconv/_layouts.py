"""How different libraries lay out the weight of a sparse convolution, and how a state dict tells ours from theirs."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

# The order of a weight's axes: o is the output channel, k the kernel's axes and i the input channel.
LAYOUTS = {
    "tapconv": "oki",
    "flex_gemm": "oki",
    "spconv": "oki",
    "spconv2.1_native": "koi",
    "spconv1": "kio",
    "mx_driving": "kio",
}
# These read a pointwise layer's memory as [C_in, C_out], whatever its shape says.
_REINTERPRETING = ("spconv", "spconv2.1_native")
# A weight's name, and those under which pruning, the norms and parametrisations keep what they compute it from.
_WEIGHT = re.compile(r"(weight(_v)?|parametrizations\.weight\.original\d*)(_orig|_mask)?")


def weight_shape(layer: Any, layout: str) -> list[int]:
    extents = _extents(layer)
    return [extent for axis in LAYOUTS[layout] for extent in extents[axis]]


def convert_weight(weight: Tensor, layer: Any, source: str, target: str, key: str) -> Tensor:
    if list(weight.shape) != (expected := weight_shape(layer, source)):
        raise ValueError(f"{key} is {list(weight.shape)}, but {source} would store that layer as {expected}")
    extents, before, after = _extents(layer), _memory_order(layer, source), _memory_order(layer, target)
    weight = weight.reshape([math.prod(extents[axis]) for axis in before])
    return weight.permute([before.index(axis) for axis in after]).contiguous().view(weight_shape(layer, target))


def look_alikes(layer: Any) -> list[str]:
    """The layouts that give this layer's weight tapconv's shape, but another meaning."""
    if getattr(layer, "groups", 1) != 1:  # The other libraries have no groups.
        return []
    extents = _extents(layer)

    def order(layout: str) -> list[str]:
        return [axis for axis in _memory_order(layer, layout) if math.prod(extents[axis]) > 1]

    shape = weight_shape(layer, "tapconv")
    return [name for name in LAYOUTS if weight_shape(layer, name) == shape and order(name) != order("tapconv")]


def stored(weight: Tensor, layer: Any) -> Tensor:
    """A weight as tapconv's state dicts hold it: flat, `[C_out, taps * C_in]`, if it has look-alikes.

    The shape is the evidence of its origin because it stays with the values through any file format, renaming or
    merging of state dicts, and because no other library loads it, even without `strict`.
    """
    return weight.flatten(1) if look_alikes(layer) else weight


def weights_in(state_dict: Mapping[str, Any], prefix: str) -> dict[str, Tensor]:
    """The entries that hold the weight of the layer at `prefix`."""
    keys = (key for key in state_dict if key.startswith(prefix) and _WEIGHT.fullmatch(key, len(prefix)))
    return {key: state_dict[key] for key in keys if isinstance(state_dict[key], Tensor)}


def same_layout(layer: Any, source: str, target: str) -> bool:
    return len({(LAYOUTS[layout], _memory_order(layer, layout)) for layout in (source, target)}) == 1


def is_flat(weight: object, layer: Any) -> bool:
    outputs, *rest = weight_shape(layer, "tapconv")
    return isinstance(weight, Tensor) and weight.shape == (outputs, math.prod(rest))


def _extents(layer: Any) -> dict[str, Sequence[int]]:
    inputs = layer.in_channels // getattr(layer, "groups", 1)
    return {"o": [layer.out_channels], "k": _as_sequence(layer.kernel_size), "i": [inputs]}


def _memory_order(layer: Any, layout: str) -> str:
    return "kio" if layout in _REINTERPRETING and _is_pointwise(layer) else LAYOUTS[layout]


def _is_pointwise(layer: Any) -> bool:
    stride = 1 if getattr(layer, "subm", False) else getattr(layer, "stride", 1)
    return math.prod([*_as_sequence(layer.kernel_size), *_as_sequence(stride)]) == 1


def _as_sequence(value: int | Sequence[int]) -> Sequence[int]:
    return (value,) if isinstance(value, int) else value
