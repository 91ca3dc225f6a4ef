"""A list of layers, made runnable with one library's convolutions and PyTorch's other layers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.peers.base import Library, Step
from benchmarks.suites.networks import Activation, Layer, Linear, Network, Norm, Residual, Skip, Subdivide
from benchmarks.suites.problems import Conv, Normals, Sites


class Model:
    """Its parameters and input are drawn as `dtype`, the same for every library, and then held as `computed_as`."""

    def __init__(
        self,
        network: Network,
        library: Library,
        sites: Sites,
        dtype: torch.dtype,
        computed_as: torch.dtype | None = None,
    ) -> None:
        self.network, self.adapter = network, library
        self.state = torch.nn.ParameterList()  # Of parameters and of modules.
        self._normal = Normals(sites.coords.device, dtype)
        self._dtype = computed_as or dtype
        self._level = 0
        self._widths: list[int] = []

        self.subdivisions: list[tuple[Sites, Tensor]] = []  # Each one's children and their slots, coarsest first.
        for _ in range(sum(isinstance(layer, Subdivide) for layer in network)):
            parents, slots = _parents(sites)
            self.subdivisions.insert(0, (sites, slots))
            sites = parents
        self._sites = sites
        self._subdivisions = iter(self.subdivisions)
        self._forward = self._sequence(network)
        self._features = self._normal(len(sites.coords), self._widths[0]).to(self._dtype)

    @property
    def convolutions(self) -> int:
        return len(self._widths)

    def __call__(self) -> Any:
        """From coordinates, so that every map is built anew."""
        return self._forward(self.input(), None)

    def input(self) -> Any:
        return self.adapter.tensor(self._features, self._sites)

    def _sequence(self, network: Network) -> Step:
        steps = list(map(self._step, network))

        def run(x: Any, onto: Any) -> Any:
            for step in steps:
                x = step(x, onto)
            return x

        return run

    def _step(self, layer: Layer) -> Step:
        with_features = self.adapter.with_features
        match layer:
            case Conv():
                return self._convolution(layer)
            case Linear(c_in, c_out):
                self._widths.append(c_in)
                weight = self._parameter(self._normal.weight(c_out, c_in))
                return self._on_features(lambda features: torch.nn.functional.linear(features, weight))
            case Norm(kind, channels):
                norm = functools.partial(torch.nn.BatchNorm1d, momentum=1) if kind == "batch" else torch.nn.LayerNorm
                self.state.append(norm(channels, device=self._sites.coords.device, dtype=self._dtype))
                return self._on_features(self.state[-1])
            case Activation(name):
                return self._on_features(getattr(torch.nn.functional, name))
            case Residual():
                body, shortcut = self._sequence(layer.body), self._sequence(layer.shortcut)
                return lambda x, _: with_features(y := body(x, None), y.features + shortcut(x, None).features)
            case Skip():
                body = self._sequence(layer.body)
                return lambda x, _: with_features(y := body(x, x), torch.cat([y.features, x.features], dim=1))
            case Subdivide():
                children, slots = next(self._subdivisions)
                return lambda x, _: self.adapter.tensor(subdivided(x.features, slots), children)

    def _convolution(self, conv: Conv) -> Step:
        self._widths.append(conv.c_in)
        weight = self._parameter(self._normal.weight(conv.c_out, *conv.kernel, conv.c_in // conv.groups))
        bias = self._parameter(self._normal(conv.c_out)) if conv.bias else None
        self._level -= conv.inverse
        step = self.adapter.layer(conv, weight, bias, self._level)
        self._level += conv.stride is not None and not conv.inverse
        return step

    def _parameter(self, values: Tensor) -> torch.nn.Parameter:
        self.state.append(parameter := torch.nn.Parameter(values.to(self._dtype)))
        return parameter

    def _on_features(self, function: Callable[[Tensor], Tensor]) -> Step:
        return lambda x, _: self.adapter.with_features(x, function(x.features))


def subdivided(features: Tensor, slots: Tensor) -> Tensor:
    return torch.unflatten(features, 1, (8, -1)).flatten(0, 1).index_select(0, slots)


def _parents(sites: Sites) -> tuple[Sites, Tensor]:
    """The sites on a grid half as fine, and each site's place among the eight children of all of those."""
    samples, positions = sites.coords[:, :1], sites.coords[:, 1:]
    coords, rows = torch.cat([samples, positions // 2], dim=1).unique(dim=0, return_inverse=True)
    x, y, z = (positions % 2).unbind(1)
    grid = tuple((extent + 1) // 2 for extent in sites.grid)
    return Sites(coords.contiguous(), grid, sites.batch_size), 8 * rows + 4 * x + 2 * y + z
