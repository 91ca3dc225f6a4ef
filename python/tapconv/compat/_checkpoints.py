"""Converting checkpoints between the layouts of different libraries."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from tapconv._layouts import (
    LAYOUTS,
    convert_weight,
    is_flat,
    look_alikes,
    same_layout,
    stored,
    weight_shape,
    weights_in,
)
from tapconv._tap_order import LISTED_LAYOUTS
from tapconv.compat import _listed_checkpoints as listed


def convert_checkpoint(
    state_dict: Mapping[str, Any], model: torch.nn.Module, source: str, target: str = "tapconv"
) -> dict[str, Any]:
    """A copy of `state_dict` whose sparse convolutions compute in `target` what they did in `source`.

    Args:
        state_dict: It is not changed. All other entries are shared with the result.
        model: The network, built from any library's layers. Only the names and the geometry of those are read, because
            a weight's shape does not tell whether its layer is sparse or strided.
        source: `tapconv`, `flex_gemm`, `spconv`, `spconv2.1_native`, `spconv1`, `mx_driving`, `minkowski`,
            `torchsparse1` or `torchsparse2`. The last three have keys of their own, which are renamed.
        target: One of the same.
    """
    for layout in source, target:
        if layout not in (layouts := [*LAYOUTS, *LISTED_LAYOUTS]):
            raise ValueError(f"the layout must be one of {', '.join(layouts)}, not {layout!r}")
    # A copy of a dictionary keeps the attribute in which PyTorch records each module's version.
    result = copy.copy(state_dict) if isinstance(state_dict, dict) else dict(state_dict)
    before, after = ("tapconv" if layout in LISTED_LAYOUTS else layout for layout in (source, target))
    for prefix, module in listed.prefixed_layers(model):
        if (layer := module if _is_sparse_conv(module) else listed.geometry_of(module)) is None:
            continue
        if source in LISTED_LAYOUTS:
            listed.read_kernel(result, prefix, layer, source)
        result.update(_converted(result, prefix, layer, before, after))
        if target in LISTED_LAYOUTS:
            listed.write_kernel(result, prefix, layer, target)
    if source != target and "minkowski" in (source, target):
        (listed.unwrap_keys if source == "minkowski" else listed.wrap_keys)(result, model)
    return result


def _converted(state_dict: Mapping[str, Any], prefix: str, layer: Any, source: str, target: str) -> dict[str, Any]:
    if not (weights := weights_in(state_dict, prefix)):
        raise KeyError(f"the model has a sparse convolution whose {prefix}weight is not in the checkpoint")
    shape = weight_shape(layer, source)
    if prefix + "weight" not in weights and prefix + "weight_mask" not in weights:  # A mask moves with its weight.
        if not same_layout(layer, source, target):
            raise ValueError(
                f"{prefix}weight is parametrised, so its layout cannot be changed: remove the parametrisation, such as "
                "weight_norm, before saving the checkpoint"
            )
        weights = {key: value for key, value in weights.items() if list(value.shape) == shape or is_flat(value, layer)}
    for key, weight in weights.items():
        if source == "tapconv" and is_flat(weight, layer):
            weight = weight.reshape(shape)
        weight = convert_weight(weight, layer, source, target, key)
        weights[key] = stored(weight, layer) if target == "tapconv" else weight
    return weights


def refuse_native_weight(layer: Any, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
    """A hook on loading an adapter's convolution. It names the way out, which PyTorch's size mismatch does not."""
    errors = rest[-1]
    for key, weight in weights_in(state_dict, prefix).items():
        if is_flat(weight, layer) or (hasattr(weight, "_tapconv_layout") and look_alikes(layer)):
            errors.append(f"{key} was saved by tapconv.nn: convert it with tapconv.compat.convert_checkpoint")


def _is_sparse_conv(layer: torch.nn.Module) -> bool:
    described = all(hasattr(layer, name) for name in ("weight", "kernel_size", "in_channels", "out_channels"))
    return described and not isinstance(layer, torch.nn.modules.conv._ConvNd)
