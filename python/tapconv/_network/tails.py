"""What may follow a layer: a factor and an addend for each channel, a residual, and an activation.

The passes find these after sparse convolutions. Dense and linear layers, which a compiled model leaves to PyTorch,
take them over here.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tapconv._backends.pytorch.sums import sum_dtype
from tapconv._network.file import ACTIVATIONS, Constant, Maybe
from tapconv._network.values import Array, Builder, Unsupported, array, constant
from tapconv._ops.epilogue import NO_EPILOGUE, Epilogue

NO_TAIL: dict[str, Any] = {"residual": Maybe(), "activation": 0, "slope": 0.0}
_PRODUCTS = "conv", "linear", "dense_conv"


class Affine(NamedTuple):
    factor: Tensor
    addend: Tensor


def affine_of_norm(mean: Any, variance: Any, weight: Any, bias: Any, eps: float, training: bool = False) -> Affine:
    if training or mean is None:
        raise Unsupported("it normalises by each frame's own statistics, and has no running ones")
    factor = (constant(variance) + eps).rsqrt() * constant(1 if weight is None else weight)
    return Affine(factor, constant(0 if bias is None else bias) - constant(mean) * factor)


def cast(net: Builder, name: str, value: Any, dtype: torch.dtype) -> Array:
    x = array(value)
    if x.dtype is dtype:
        return x
    if not dtype.is_floating_point or dtype.itemsize < 2:
        raise Unsupported(f"features cannot be {dtype}")
    return x._replace(
        node=net.share((x.node, dtype), lambda: net.add("cast", name, input=x.node, to=dtype)), dtype=dtype
    )


def with_tail(
    net: Builder,
    name: str,
    x: Array,
    affine: Affine | None = None,
    residual: Any = None,
    epilogue: Epilogue = NO_EPILOGUE,
    merges: bool = True,
) -> Array:
    """`activation(x * factor + addend + residual)`. If it `merges`, `x` has no other reader, and its node may do it."""
    if affine is None and residual is None and epilogue == NO_EPILOGUE:
        return x
    kind, fields = x.node.kind, dict(x.node.fields)
    affine = affine and Affine(*(values.expand(x.shape[1]) for values in affine))
    merges = merges and kind in (*_PRODUCTS, "pointwise") and not fields["activation"] and not fields.get("sigmoid")
    merges = merges and (affine is None or "weight" not in fields or _folds_well(fields, x, affine))
    if merges and (fields["residual"].value is None or (affine is None and residual is None)):
        name = x.node.name
    else:
        kind, fields = "pointwise", {"input": x.node, "affine": Maybe(), **NO_TAIL, "sigmoid": False}

    if affine is not None:
        fields |= _folded(fields, x, affine)
    if residual is not None:
        if (array(residual).shape, residual.has_rows) != (x.shape, x.has_rows):
            raise Unsupported(f"the shapes {list(x.shape)} and {list(residual.shape)} differ")
        fields["residual"] = Maybe(cast(net, name, residual, x.dtype).node)
    fields |= {"activation": ACTIVATIONS.index(epilogue.activation), "slope": float(epilogue.slope)}
    return x._replace(node=net.add(kind, name, **fields))


def _folds_well(fields: dict[str, Any], x: Array, affine: Affine) -> bool:
    """Float16 has too little range for some products of a weight and a factor, which would lose their digits."""
    folded = _folded(fields, x, affine)
    weights, bias = folded["weight"].values.flatten(1), folded["bias"].value.values
    errors = (weights.to(x.dtype) - weights).norm(dim=1)
    return bool((errors <= torch.finfo(x.dtype).eps * weights.norm(dim=1)).all() and bias.to(x.dtype).isfinite().all())


def _folded(fields: dict[str, Any], x: Array, affine: Affine) -> dict[str, Any]:
    factor, addend = affine
    if "weight" in fields:
        weight, bias = fields["weight"].values, fields["bias"].value
        return {
            "weight": Constant(weight * factor.reshape(-1, *[1] * (weight.ndim - 1)), x.dtype),
            "bias": Maybe(Constant(addend if bias is None else bias.values * factor + addend, x.dtype)),
        }
    if (earlier := fields["affine"].value) is not None:
        factor, addend = earlier.values[:, 0] * factor, earlier.values[:, 1] * factor + addend
    return {"affine": Maybe(Constant(torch.stack([factor, addend], dim=1), sum_dtype(x.dtype)))}
