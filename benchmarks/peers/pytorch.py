"""Sparse convolution without a library."""

import torch
from torch import Tensor

from benchmarks.internals import Work, reference
from benchmarks.peers.base import Bare, BareLibrary, Step
from benchmarks.suites.problems import Conv, Problem


class PlainTorch(BareLibrary):
    """What one writes without a library: gather, multiply and scatter, tap by tap."""

    module = "torch"

    def layer(self, conv: Conv, weight: Tensor, bias: Tensor | None, level: int) -> Step:
        def step(x: Bare, onto: Bare | None) -> Bare:
            y, map = self._map(conv, x, onto)
            output = (weight.new_zeros(conv.c_out) if bias is None else bias).repeat(map.output_rows, 1)
            for (rows, sources), matrix in zip(map.taps, weight.flatten(1, -2).unbind(1), strict=True):
                output.index_add_(0, rows, torch.mm(x.features.index_select(0, sources), matrix.T))
            return y.with_features(output)

        return step

    def map_builder(self, problem: Problem, training: bool) -> Work:
        return lambda: self._map(problem.conv, self.tensor(problem.features, problem.sites), None)

    @staticmethod
    def _map(conv: Conv, x: Bare, onto: Bare | None) -> tuple[Bare, reference.Map]:
        """A tensor on the output sites, and the map to them."""
        input = reference.Sites(x.coords, x.grid)
        if conv.inverse and onto is not None:
            return onto, conv.reference_map(input, reference.Sites(onto.coords, onto.grid))
        if conv.geometry not in x.maps:
            output = conv.reference_sites(input)
            x.maps[conv.geometry] = output, conv.reference_map(input, output)
        output, map = x.maps[conv.geometry]
        return x if conv.stride is None else Bare(x.features, output.coords, output.grid, x.batch_size, {}), map
