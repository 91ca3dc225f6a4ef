"""The checkpoints of MinkowskiEngine and torchsparse, whose keys differ from tapconv's as well as their layouts."""

import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import Module

from tapconv import nn
from tapconv._layouts import weight_shape
from tapconv._tap_order import as_kernel, as_weight, kernel_shape
from tapconv.nn._conv import _SparseConv, _SubmanifoldConv

# MinkowskiEngine's layers that keep one of PyTorch's: the attribute, and the class of what it holds.
_WRAPPERS: dict[str, tuple[str, type[Module]]] = {
    "MinkowskiBatchNorm": ("bn", torch.nn.modules.batchnorm._BatchNorm),
    "MinkowskiLinear": ("linear", torch.nn.Linear),
    "MinkowskiPReLU": ("module", torch.nn.PReLU),
}


def geometry_of(layer: Any) -> Any:
    """A convolution of either library with the attributes that the other libraries' have, or else None."""
    if not all(hasattr(layer, name) for name in ("kernel", "in_channels", "out_channels")):
        return None
    if (generator := getattr(layer, "kernel_generator", None)) is None:
        return layer if hasattr(layer, "kernel_size") else None
    is_cross = "CROSS" in str(generator.region_type)
    return SimpleNamespace(
        in_channels=layer.in_channels,
        out_channels=layer.out_channels,
        kernel_size=[generator.kernel_volume] if is_cross else generator.kernel_size,
        stride=generator.kernel_stride,
    )


def read_kernel(state: dict[str, Any], prefix: str, layer: Any, layout: str) -> None:
    """Replaces the layer's `kernel` by a `weight` in tapconv's layout."""
    shape = _kernel_shape(prefix, layer, layout)
    if (kernel := state.pop(prefix + "kernel", None)) is None:
        raise KeyError(f"the model has a sparse convolution whose {prefix}kernel is not in the checkpoint")
    if list(kernel.shape) != shape:
        raise ValueError(f"{prefix}kernel is {list(kernel.shape)}, but {layout} would store that layer as {shape}")
    state[prefix + "weight"] = as_weight(kernel, layer.kernel_size, layout)
    if prefix + "bias" in state:
        state[prefix + "bias"] = state[prefix + "bias"].flatten()


def write_kernel(state: dict[str, Any], prefix: str, layer: Any, layout: str) -> None:
    """The inverse of `read_kernel`."""
    shape = _kernel_shape(prefix, layer, layout)
    if (weight := state.pop(prefix + "weight", None)) is None:
        raise ValueError(f"{prefix}weight is pruned or parametrised: remove that before converting it for {layout}")
    state[prefix + "kernel"] = (
        as_kernel(weight.reshape(weight_shape(layer, "tapconv")), layout).reshape(shape).contiguous()
    )
    if prefix + "bias" in state and layout == "minkowski":
        state[prefix + "bias"] = state[prefix + "bias"][None]


def _kernel_shape(prefix: str, layer: Any, layout: str) -> list[int]:
    if getattr(layer, "groups", 1) != 1:
        raise ValueError(f"{prefix}weight has {layer.groups} groups, but the layers of {layout} have none")
    if isinstance(layer, (_SubmanifoldConv, _SparseConv)):
        _check_geometry(prefix, layer, layout)
    stride = [1] if getattr(layer, "subm", False) else getattr(layer, "stride", [1])
    return kernel_shape(layer.kernel_size, stride, layer.in_channels, layer.out_channels, layout)


def _check_geometry(prefix: str, layer: Any, layout: str) -> None:
    """A native layer that reads other cells than the library's would load its weight and give other features."""
    name, axes = prefix[:-1] or "the model", list(zip(layer.kernel_size, layer.dilation, strict=True))
    if layout != "minkowski" and any(size > 1 and step > 1 for size, step in axes):
        raise ValueError(f"{name} has the dilation {layer.dilation}, but torchsparse ignores dilation: make it 1")
    if layout == "torchsparse2" and max(getattr(layer, "stride", [1])) > 1:
        return  # Such layers have any padding, and their sites depend on a setting.
    same = tuple((size - 1) * step // 2 for size, step in axes)
    theirs = tuple(size // 2 * step * (size % 2) for size, step in axes) if layout == "minkowski" else same
    advice = 'use a SparseConv with that padding and sites="floor"'
    if layout == "torchsparse2" and math.prod(layer.kernel_size) % 2 == 0:
        theirs, advice = (0,) * len(axes), f'{advice}, or for kmap_mode="hashmap" the layout torchsparse1'
    # Where torchsparse 1.4 does not floor its inputs, it creates each input plus an offset.
    steps = zip(layer.kernel_size, getattr(layer, "stride", (1,) * len(axes)), strict=True)
    floors = layout != "torchsparse1" or all(step in (1, size) for size, step in steps)
    if (ours := getattr(layer, "padding", same)) != theirs:
        advice = advice if floors else "give it that padding"
        raise ValueError(f"{name} has the padding {ours}, but that kernel has {theirs} in {layout}: {advice}")
    if isinstance(layer, _SparseConv) and not layer._transposed:
        _check_sites(name, layer, layout, floors)


def _check_sites(name: str, layer: _SparseConv, layout: str, floors: bool) -> None:
    """`floors` is whether the library's layer writes to its floored inputs."""
    differ = f"{name} creates other sites than that layer does in {layout}"
    if floors:
        tiles = layer.kernel_size == layer.stride and not any(layer.padding) and max(layer.dilation) == 1
        if layer.sites is None and not tiles:
            raise ValueError(f'{differ}: give it sites="floor"')
    elif math.prod(layer.kernel_size) % 2 == 0:
        raise ValueError(f"{differ}, as would any native layer with this kernel and stride: keep the adapter's Conv3d")
    elif layer.sites is not None:
        raise ValueError(f'{differ}, which has all that its kernel reaches: remove sites="floor"')


def unwrap_keys(state: dict[str, Any], model: Module) -> None:
    """From MinkowskiEngine's keys and shapes for norms, linear layers and PReLU, to PyTorch's."""
    for prefix, attribute, _ in _wrapped_layers(model):
        _rename(state, f"{prefix}{attribute}.", prefix)
    for key in _instance_norm_keys(state, model):
        state[key] = state[key].flatten()


def wrap_keys(state: dict[str, Any], model: Module) -> None:
    """The inverse of `unwrap_keys`. One of PyTorch's own layers could be either, and stays as it is."""
    for prefix, attribute, is_sparse in _wrapped_layers(model):
        if is_sparse:
            _rename(state, prefix, f"{prefix}{attribute}.")
    for key in _instance_norm_keys(state, model):
        state[key] = state[key].view(1, -1)


def _wrapped_layers(model: Module) -> Iterator[tuple[str, str, bool]]:
    """Each layer that MinkowskiEngine may wrap: its prefix, the attribute, and whether it takes a sparse tensor."""
    for prefix, layer in prefixed_layers(model):
        for wrapper, (attribute, kind) in _WRAPPERS.items():
            if _derives_from(layer, wrapper):
                yield prefix, attribute, True
            elif isinstance(layer, kind):
                yield prefix, attribute, isinstance(layer, nn.SparseModule)


def _instance_norm_keys(state: dict[str, Any], model: Module) -> Iterator[str]:
    for prefix, layer in prefixed_layers(model):
        is_native = isinstance(layer, nn.GroupNorm) and layer.num_groups == layer.num_channels
        if is_native or _derives_from(layer, "MinkowskiInstanceNorm"):
            yield from (prefix + name for name in ("weight", "bias") if prefix + name in state)


def prefixed_layers(model: Module) -> Iterator[tuple[str, Module]]:
    return ((f"{name}." if name else "", layer) for name, layer in model.named_modules(remove_duplicate=False))


def _derives_from(layer: Module, name: str) -> bool:
    """By name, so that the model may be built from the real library."""
    return any(base.__name__ == name for base in type(layer).__mro__)


def _rename(state: dict[str, Any], old: str, new: str) -> None:
    for key in [key for key in state if key.startswith(old)]:
        state[new + key.removeprefix(old)] = state.pop(key)
