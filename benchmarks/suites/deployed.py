"""A tapconv `Model` as a user would deploy it: written in `tapconv.nn`, and given to `tapconv.fuse`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

import tapconv
from benchmarks.suites.model import Model, subdivided
from benchmarks.suites.networks import Activation, Layer, Linear, Network, Norm, Residual, Skip, Subdivide
from benchmarks.suites.problems import Conv, Sites
from tapconv import SparseTensor, functional, nn

_ACTIVATIONS = {"relu": torch.nn.ReLU, "silu": torch.nn.SiLU}


def deployed(model: Model) -> Callable[[], SparseTensor]:
    """With the parameters and statistics that `model` has now. Like it, each call starts from coordinates."""
    fused = tapconv.fuse(_Builder(model).sequence(model.network))
    return lambda: fused(model.input())


class _Builder:
    """Meets the layers in the order that `Model` did, and so takes each one's state from the front of the model's."""

    def __init__(self, model: Model) -> None:
        self._state = iter(model.state)
        self._subdivisions = iter(model.subdivisions)

    def sequence(self, network: Network) -> nn.Sequential:
        return nn.Sequential(*map(self._module, network))

    def _module(self, layer: Layer) -> Module:
        match layer:
            case Conv():
                return self._convolution(layer)
            case Linear(c_in, c_out):
                linear = torch.nn.Linear(c_in, c_out, bias=False, device="meta")
                linear.weight = next(self._state)
                return linear
            case Norm():
                norm: Module = next(self._state)
                return norm
            case Activation(name):
                return _ACTIVATIONS[name]()
            case Residual(body, shortcut):
                return nn.Residual(self.sequence(body), self.sequence(shortcut) if shortcut else None)
            case Skip(body):
                turn = next(index for index, step in enumerate(body) if isinstance(step, Conv) and step.inverse)
                return _Skip(self.sequence(body[:turn]), self.sequence(body[turn:]))
            case Subdivide():
                return _Subdivide(*next(self._subdivisions))

    def _convolution(self, conv: Conv) -> Module:
        shape = conv.c_in, conv.c_out, conv.kernel
        options: dict[str, Any] = {"groups": conv.groups, "device": "meta"}
        module: Any
        if conv.stride is None:
            module = nn.SubmanifoldConv3d(*shape, **options)
        else:
            kind = nn.SparseConvTranspose3d if conv.inverse else nn.SparseConv3d
            module = kind(*shape, conv.stride, conv.padding, **options)
        module.weight = next(self._state)
        module.bias = next(self._state) if conv.bias else None
        result: Module = module
        return result


class _Skip(nn.SparseModule):
    def __init__(self, down: nn.Sequential, up: nn.Sequential) -> None:
        super().__init__()
        self.down, self.up = down, up

    def forward(self, x: SparseTensor) -> SparseTensor:
        return functional.cat([self.up(self.down(x), sites=x), x])


class _Subdivide(nn.SparseModule):
    def __init__(self, sites: Sites, slots: Tensor) -> None:
        super().__init__()
        self._sites, self._slots = sites, slots

    def forward(self, x: SparseTensor) -> SparseTensor:
        return SparseTensor(subdivided(x.features, self._slots), *self._sites)
