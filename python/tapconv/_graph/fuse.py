"""Giving convolutions the work of the batch norms, residual additions and activations that follow them."""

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
from tapconv._ops.epilogue import NO_EPILOGUE, epilogue_of
from tapconv.nn._containers import Absorbed, Postponed
from tapconv.nn._dense import _Conv as DenseConv

_Model = TypeVar("_Model", bound=Module)
# Layers are known by their `forward`, so a subclass that computes something else is left alone.
_Forward = Callable[..., Any] | None

_CONTAINERS: set[_Forward] = {torch.nn.Sequential.forward, nn.Sequential.forward}
_NORMS = {norm.forward for norm in (torch.nn.BatchNorm1d, torch.nn.SyncBatchNorm, nn.BatchNorm, nn.SyncBatchNorm)}
_NORMS_BY_RANK = {1: torch.nn.BatchNorm1d, 2: torch.nn.BatchNorm2d, 3: torch.nn.BatchNorm3d}
_SPARSE_CONVS = nn.SubmanifoldConv3d.forward, nn.SparseConv3d.forward
_LAYOUTS: dict[_Forward, str] = dict.fromkeys(_SPARSE_CONVS, "tapconv")


def register_layers(container: type[Module], convolution: type[Module], layout: str) -> None:
    """Tells `fuse` of an adapter's sequential container, and of its convolution and the layout of that one's weight."""
    _CONTAINERS.add(container.forward)
    _LAYOUTS[convolution.forward] = layout


def fuse(model: _Model) -> _Model:
    """A copy of `model` for inference, in which convolutions do the work of the layers that follow them.

    A batch norm must be the convolution's neighbour in a sequential container: tapconv's, PyTorch's or an adapter's.
    tapconv's own convolutions also take over the addition of an `nn.Residual` whose body they end, and an activation
    that follows in an `nn.Sequential`. Its dense convolutions take over only within an `nn.Sequential`. What is taken
    over becomes an `Identity`. The copy is in eval mode, and gives the results of `model.eval()` up to rounding. A
    model that calls only some of the layers that were merged raises `RuntimeError`.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    model = _copied(model)
    for layer in _inside_out(model):
        forward = None if "forward" in vars(layer) else type(layer).forward
        if forward in _CONTAINERS:
            _fold_norms(layer)
        if forward is nn.Sequential.forward:
            _absorb_activations(layer)
        elif forward is nn.Residual.forward:
            _absorb_addition(layer)
    return model.eval()


def _inside_out(model: Module) -> list[Module]:
    """Every layer once, after all that it contains."""
    inner = (layer for child in model.children() for layer in _inside_out(child))
    return list({id(layer): layer for layer in (*inner, model)}.values())


def _fold_norms(container: Module) -> None:
    for (conv_name, conv), (norm_name, norm) in itertools.pairwise(list(container._modules.items())):
        known = _forward_of(conv) in _LAYOUTS or (isinstance(container, nn.Sequential) and _is_dense_conv(conv))
        if known and _forward_of(norm) in _NORMS and _can_fold(conv, norm):
            folded = _folded(conv, norm, _LAYOUTS.get(_forward_of(conv), "tapconv"))
            container.add_module(conv_name, folded)
            container.add_module(norm_name, _absorbed_by(folded))


def _absorb_activations(container: Module) -> None:
    for (name, layer), (activation_name, activation) in itertools.pairwise(_working_layers(container)):
        epilogue = _forward_of(activation) and epilogue_of(activation)
        path = [] if _is_dense_conv(layer) else _path_to_last_conv(layer, into_sums=True)
        if (
            epilogue
            and path is not None
            and (conv := _twin(layer.get_submodule(".".join(path))))._epilogue == NO_EPILOGUE
        ):
            conv._epilogue = epilogue
            container.add_module(name, _replaced(layer, path, conv))
            container.add_module(activation_name, _absorbed_by(conv))


def _is_dense_conv(layer: Any) -> bool:
    dense = nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward
    return _forward_of(layer) in dense and type(layer)._conv_forward is DenseConv._conv_forward


def _absorb_addition(block: Any) -> None:
    if "adding" not in block._modules and (path := _path_to_last_conv(block.body, into_sums=False)) is not None:
        conv = block.body.get_submodule(".".join(path))
        if conv._epilogue == NO_EPILOGUE:  # The activation would have to come after its addition.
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
    if forward in _SPARSE_CONVS:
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


def _forward_of(layer: Module | None) -> _Forward:
    """None if a hook or a parametrisation has a part in the layer's result."""
    if layer is None or "forward" in vars(layer) or layer._forward_hooks or layer._forward_pre_hooks:
        return None
    return None if torch.nn.utils.parametrize.is_parametrized(layer) else type(layer).forward


def _can_fold(conv: Any, norm: Any) -> bool:
    activated = getattr(conv, "_epilogue", NO_EPILOGUE) != NO_EPILOGUE  # In a model that was fused before.
    activated = activated or getattr(conv, "_is_activated", False)  # An adapter's layer may have its own activation.
    rank = len(conv.kernel_size) if isinstance(conv, DenseConv) else 1
    suits = isinstance(norm, (torch.nn.SyncBatchNorm, _NORMS_BY_RANK[rank])) and norm.num_features == conv.out_channels
    return suits and norm.running_var is not None and not activated


@torch.no_grad()
def _folded(conv: Any, norm: Any, layout: str) -> Module:
    """A new layer, because the model may use the old one elsewhere too."""
    dtype = conv.weight.dtype
    wide = torch.promote_types(dtype, torch.float32)  # Sixteen-bit weights are rounded only once.
    scale = torch.rsqrt(norm.running_var.to(wide) + norm.eps) * (1 if norm.weight is None else norm.weight)
    shift = (0 if conv.bias is None else conv.bias) - norm.running_mean.to(wide)
    bias = shift * scale + (0 if norm.bias is None else norm.bias)
    weight = conv.weight if layout == "tapconv" else convert_weight(conv.weight, conv, layout, "tapconv", "weight")
    weight = weight * scale.view(-1, *[1] * (weight.dim() - 1))
    weight = weight if layout == "tapconv" else convert_weight(weight, conv, "tapconv", layout, "weight")

    folded: Module = copy.deepcopy(conv)
    folded.weight, folded.bias = (Parameter(values.to(dtype), conv.weight.requires_grad) for values in (weight, bias))
    if isinstance(folded, DenseConv):
        folded._normalizes = True
    return folded
