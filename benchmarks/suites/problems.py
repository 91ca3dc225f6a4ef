"""One layer and its operands, which every library is given."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.internals import Geometry, reference, reference_device, reference_results

ONES = (1, 1, 1)


class Sites(NamedTuple):
    coords: Tensor
    grid: tuple[int, ...]
    batch_size: int


class Conv(NamedTuple):
    c_in: int
    c_out: int
    kernel: tuple[int, ...] = (3, 3, 3)
    stride: tuple[int, ...] | None = None  # None for a submanifold layer.
    padding: tuple[int, ...] = ONES
    groups: int = 1
    inverse: bool = False  # Whether it returns to the input sites of a layer with this geometry.
    bias: bool = True

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.kernel, self.stride or ONES, self.padding, ONES, self.inverse)

    def reference_sites(self, input: reference.Sites) -> reference.Sites:
        return input if self.stride is None else reference.reached_sites(input, self.geometry)

    def reference_map(self, input: reference.Sites, output: reference.Sites) -> reference.Map:
        if self.stride is None:
            return reference.submanifold_map(input, self.kernel, ONES)
        return reference.conv_map(input, output, self.geometry)


class Normals:
    """The same stream of normal numbers for every library."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._generator = torch.Generator(reference_device(device)).manual_seed(0)
        self._device, self._dtype = device, dtype

    def __call__(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator, device=self._generator.device, dtype=self._dtype)
        return values.to(self._device)

    def weight(self, *shape: int) -> Tensor:
        """Scaled to keep the variance of its input."""
        return self(*shape) / math.sqrt(math.prod(shape[1:]))


class Problem:
    def __init__(self, conv: Conv, sites: Sites, dtype: torch.dtype) -> None:
        self.conv, self.sites, self.device = conv, sites, sites.coords.device
        self._input = reference.Sites(sites.coords.to(reference_device(self.device)), sites.grid)
        self.output = conv.reference_sites(self._input)
        normal = Normals(self.device, dtype)
        self.weight = torch.nn.Parameter(normal.weight(conv.c_out, *conv.kernel, conv.c_in // conv.groups))
        self.features = normal(len(sites.coords), conv.c_in).requires_grad_()
        self.bias = torch.nn.Parameter(normal(conv.c_out))
        self.output_grad = normal(len(self.output.coords), conv.c_out)

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return (self.features, self.weight, self.bias)

    @functools.cached_property
    def map(self) -> reference.Map:
        return self.conv.reference_map(self._input, self.output)

    @property
    def pairs(self) -> int:
        return sum(len(rows) for rows, _ in self.map.taps)

    def gradients(self, output: Tensor, keep_graph: bool = False) -> tuple[Tensor, ...]:
        return torch.autograd.grad(output, self.operands, self.output_grad, retain_graph=keep_graph)

    def expected(self, training: bool) -> tuple[Tensor, ...]:
        return reference_results(self.map, self.operands, self.output_grad if training else None)


def in_order(features: Tensor, coords: Tensor, expected: Tensor) -> Tensor:
    """The features in the order of the `expected` coordinates. A peer may create sites in any order."""
    coords = coords.to(expected.device)
    if torch.equal(coords, expected):
        return features
    (sites, places), (expected_sites, expected_places) = (
        c.unique(dim=0, return_inverse=True) for c in (coords, expected)
    )
    if len(coords) != len(expected) or not torch.equal(sites, expected_sites):
        raise ValueError(f"the output's {len(coords)} sites are not the {len(expected)} that were expected")
    return features[places.argsort()[expected_places].to(features.device)]
