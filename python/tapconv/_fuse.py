"""Folding batch norms into the sparse convolutions before them."""

import copy
import inspect
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn import Module, Parameter

from tapconv import nn
from tapconv.compat._checkpoints import convert_weight

_Model = TypeVar("_Model", bound=Module)
# Layers are known by their `forward`, so a subclass that computes something else is left alone.
_Forward = Callable[..., Any]


def fuse(model: _Model) -> _Model:
    """A copy of `model` for inference, in which sparse convolutions do the work of the batch norms that follow them.

    The two must be neighbours in a sequential container: tapconv's, PyTorch's or an adapter's. The norm becomes an
    `Identity`. The copy is in eval mode, and gives the results of `model.eval()` up to rounding.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    containers, layouts, norms = _known_forwards()
    model = _copied(model)
    for container in list(model.modules()):
        if type(container).forward not in containers or "forward" in vars(container):
            continue
        for (conv_name, conv), (norm_name, norm) in itertools.pairwise(list(container._modules.items())):
            if _forward_of(conv) in layouts and _forward_of(norm) in norms and _can_fold(conv, norm):
                container.add_module(conv_name, _folded(conv, norm, layouts[_forward_of(conv)]))
                container.add_module(norm_name, torch.nn.Identity())
    return model.eval()


def _copied(model: _Model) -> _Model:
    results: dict[int, Any] = {}  # Pruning and weight norm keep results of autograd, which refuse to be copied.
    for name, layer in model.named_modules():
        if inspect.isfunction(vars(layer).get("forward")):
            raise ValueError(
                f"the forward of {name or 'the model'} was replaced by a function, which a copy would share with the "
                "original: fuse first, and compile or wrap the result"
            )
        kept = (value for value in vars(layer).values() if isinstance(value, torch.Tensor) and not value.is_leaf)
        results |= {id(value): value.detach().clone() for value in kept}
    return copy.deepcopy(model, results)


def _known_forwards() -> tuple[set[_Forward], dict[_Forward | None, str], set[_Forward]]:
    """Those of containers, of convolutions with their weights' layouts, and of batch norms."""
    # Not at import, when the adapters would read their settings too early.
    from tapconv.compat.mx_driving import spconv as mx_driving
    from tapconv.compat.spconv.pytorch import conv, modules

    containers = torch.nn.Sequential, nn.Sequential, modules.SparseSequential, mx_driving.SparseSequential
    norms = torch.nn.BatchNorm1d, torch.nn.SyncBatchNorm, nn.BatchNorm, nn.SyncBatchNorm
    layouts: dict[_Forward | None, str] = {
        nn.SubmanifoldConv3d.forward: "tapconv",
        nn.SparseConv3d.forward: "tapconv",
        conv.SparseConvolution.forward: "spconv",
        mx_driving.SparseConvolution.forward: "mx_driving",
    }
    return {kind.forward for kind in containers}, layouts, {kind.forward for kind in norms}


def _forward_of(layer: Module | None) -> _Forward | None:
    """None if a hook or a parametrisation has a part in the layer's result."""
    if layer is None or "forward" in vars(layer) or layer._forward_hooks or layer._forward_pre_hooks:
        return None
    return None if torch.nn.utils.parametrize.is_parametrized(layer) else type(layer).forward


def _can_fold(conv: Any, norm: Any) -> bool:
    return norm.running_var is not None and bool(norm.num_features == conv.out_channels)


@torch.no_grad()
def _folded(conv: Any, norm: Any, layout: str) -> Module:
    """A new layer, because the model may use the old one elsewhere too."""
    dtype = conv.weight.dtype
    wide = torch.promote_types(dtype, torch.float32)  # Sixteen-bit weights are rounded only once.
    scale = torch.rsqrt(norm.running_var.to(wide) + norm.eps) * (1 if norm.weight is None else norm.weight)
    shift = (0 if conv.bias is None else conv.bias) - norm.running_mean.to(wide)
    bias = shift * scale + (0 if norm.bias is None else norm.bias)
    weight = convert_weight(conv.weight, conv, layout, "tapconv", "weight")
    weight = convert_weight((weight.movedim(0, -1) * scale).movedim(-1, 0), conv, "tapconv", layout, "weight")

    folded: Module = copy.deepcopy(conv)
    folded.weight, folded.bias = (Parameter(values.to(dtype), conv.weight.requires_grad) for values in (weight, bias))
    return folded
