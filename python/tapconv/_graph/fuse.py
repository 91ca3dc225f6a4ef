"""Giving sparse convolutions the work of the batch norms, residual additions and ReLUs that follow them."""

import copy
import inspect
import itertools
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn import Module, Parameter

from tapconv import nn
from tapconv._layouts import convert_weight
from tapconv.nn._containers import Absorbed, Postponed

_Model = TypeVar("_Model", bound=Module)
# Layers are known by their `forward`, so a subclass that computes something else is left alone.
_Forward = Callable[..., Any]


def fuse(model: _Model) -> _Model:
    """A copy of `model` for inference, in which sparse convolutions do the work of the layers that follow them.

    A batch norm must be the convolution's neighbour in a sequential container: tapconv's, PyTorch's or an adapter's.
    tapconv's own convolutions also take over the addition of an `nn.Residual` whose body they end, and a ReLU that
    follows in an `nn.Sequential`. What is taken over becomes an `Identity`. The copy is in eval mode, and gives the
    results of `model.eval()` up to rounding. A model that calls only some of the layers that were merged raises
    `RuntimeError`.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    model = _copied(model)
    containers, layouts, norms = _known_forwards()
    for layer in _inside_out(model):
        forward = None if "forward" in vars(layer) else type(layer).forward
        if forward in containers:
            _fold_norms(layer, layouts, norms)
        if forward is nn.Sequential.forward:
            _absorb_relus(layer)
        elif forward is nn.Residual.forward:
            _absorb_addition(layer)
    return model.eval()


def _inside_out(model: Module) -> list[Module]:
    """Every layer once, after all that it contains."""
    inner = (layer for child in model.children() for layer in _inside_out(child))
    return list({id(layer): layer for layer in (*inner, model)}.values())


def _fold_norms(container: Module, layouts: dict[_Forward | None, str], norms: set[_Forward]) -> None:
    for (conv_name, conv), (norm_name, norm) in itertools.pairwise(list(container._modules.items())):
        if _forward_of(conv) in layouts and _forward_of(norm) in norms and _can_fold(conv, norm):
            folded = _folded(conv, norm, layouts[_forward_of(conv)])
            container.add_module(conv_name, folded)
            container.add_module(norm_name, _absorbed_by(folded))


def _absorb_relus(container: Module) -> None:
    for (name, layer), (relu_name, relu) in itertools.pairwise(_working_layers(container)):
        if (
            _forward_of(relu) is torch.nn.ReLU.forward
            and (path := _path_to_last_conv(layer, into_sums=True)) is not None
        ):
            conv = _twin(layer.get_submodule(".".join(path)))
            conv._relu = True
            container.add_module(name, _replaced(layer, path, conv))
            container.add_module(relu_name, _absorbed_by(conv))


def _absorb_addition(block: Any) -> None:
    if "adding" not in block._modules and (path := _path_to_last_conv(block.body, into_sums=False)) is not None:
        conv = block.body.get_submodule(".".join(path))
        if not conv._relu:  # The epilogue's ReLU comes after its addition.
            block._mark = uuid.uuid4().hex
            block.body = _replaced(block.body, path, Postponed((*conv._marks, block._mark)))
            block.adding = _twin(conv)
            block.adding._marks = ()


def _absorbed_by(conv: Any) -> Absorbed:
    """What replaces the next layer that `conv` takes over. The result of `conv` must now pass it."""
    place = Absorbed()
    place.mark = uuid.uuid4().hex
    conv._marks = (*conv._marks, place.mark)
    return place


def _working_layers(container: Module) -> list[tuple[str, Any]]:
    idle = torch.nn.Identity.forward, Absorbed.forward
    return [item for item in container._modules.items() if _forward_of(item[1]) not in idle]


def _path_to_last_conv(layer: Any, into_sums: bool) -> list[str] | None:
    """The names that lead to the convolution whose result `layer` returns, if there is one that nothing observes."""
    forward = _forward_of(layer)
    if forward in (nn.SubmanifoldConv3d.forward, nn.SparseConv3d.forward):
        return []
    if forward is nn.Residual.forward and into_sums and "adding" in layer._modules:
        name, last = "adding", layer.adding
    elif forward in (nn.Sequential.forward, torch.nn.Sequential.forward) and (layers := _working_layers(layer)):
        name, last = layers[-1]
    else:
        return None
    path = _path_to_last_conv(last, into_sums)
    return None if path is None else [name, *path]


def _replaced(layer: Any, path: list[str], new: Module) -> Module:
    """`layer` with `new` at the end of the path. It is left as it is, because the model may use it elsewhere too."""
    if not path:
        return new
    twin: Module = _twin(layer)
    twin.add_module(path[0], _replaced(layer._modules[path[0]], path[1:], new))
    return twin


def _twin(layer: Module) -> Any:
    """Another layer with the same parameters and children."""
    twin = copy.copy(layer)
    vars(twin).update({name: copy.copy(value) for name, value in vars(layer).items() if isinstance(value, dict | set)})
    return twin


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
    rectified = getattr(conv, "_relu", False)  # In a model that was fused before.
    return norm.running_var is not None and not rectified and bool(norm.num_features == conv.out_channels)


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
