"""What a convolution does to its sums, after it has added the bias and any residual."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Epilogue(NamedTuple):
    activation: str = "none"
    slope: float = 0.0


NO_EPILOGUE = Epilogue()


class _Activation(NamedTuple):
    layer: type[nn.Module]
    function: Callable[[Tensor, float], Tensor]
    # The input's gradient, from the result's gradient, the input and the slope.
    gradient: Callable[[Tensor, Tensor, float], Tensor]
    approximate: str | None = None


def _gelu(approximate: str) -> _Activation:
    return _Activation(
        nn.GELU,
        lambda x, _: F.gelu(x, approximate=approximate),
        lambda grad, x, _: torch.ops.aten.gelu_backward(grad, x, approximate=approximate),
        approximate,
    )


_ACTIVATIONS = {
    "relu": _Activation(nn.ReLU, lambda x, _: x.relu(), lambda grad, x, _: grad.masked_fill(x <= 0, 0)),
    "leaky_relu": _Activation(nn.LeakyReLU, F.leaky_relu, lambda grad, x, slope: grad.where(x > 0, grad * slope)),
    "silu": _Activation(
        nn.SiLU, lambda x, _: F.silu(x), lambda grad, x, _: grad * x.sigmoid() * (1 + x * (-x).sigmoid())
    ),
    "gelu": _gelu("none"),
    "gelu_tanh": _gelu("tanh"),
}


def epilogue_of(layer: Any) -> Epilogue | None:
    """The epilogue that does a layer's work, if there is one."""
    for name, activation in _ACTIVATIONS.items():
        is_its_layer = type(layer).forward is activation.layer.forward
        if is_its_layer and getattr(layer, "approximate", None) == activation.approximate:
            return Epilogue(name, float(getattr(layer, "negative_slope", 0)))
    return None


def activate(epilogue: Epilogue, sums: Tensor) -> Tensor:
    return sums if epilogue.activation == "none" else _ACTIVATIONS[epilogue.activation].function(sums, epilogue.slope)


def activation_grad(epilogue: Epilogue, grad: Tensor, sums: Tensor) -> Tensor:
    return _ACTIVATIONS[epilogue.activation].gradient(grad, sums, epilogue.slope)
