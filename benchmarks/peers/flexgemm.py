"""FlexGEMM."""

import importlib
from typing import Any

import torch
from torch import Tensor

from benchmarks.internals import Work, reference
from benchmarks.peers.base import Bare, BareLibrary, Step
from benchmarks.suites.problems import ONES, Conv, Problem


class FlexGemm(BareLibrary):
    """With its default algorithm, masked split-K."""

    module = "flex_gemm"

    def __init__(self) -> None:
        self._ops = importlib.import_module("flex_gemm.ops.spconv")

    def layer(self, conv: Conv, weight: Tensor, bias: Tensor | None, level: int) -> Step:
        if conv.inverse or weight[0, ..., 0].numel() > 32:
            raise NotImplementedError("its masked algorithms take at most 32 taps, and it has no inverse convolution")
        if weight.dtype == torch.float32:  # The switch is in its tuning keys, so 16-bit runs leave it alone.
            config: Any = importlib.import_module("flex_gemm.kernels.triton.spconv.config")
            config.allow_tf32 = torch.backends.cuda.matmul.allow_tf32
        if bias is None:  # Its backward pass needs one.
            bias = weight.new_zeros(conv.c_out)
        geometry = conv.geometry

        def submanifold(x: Bare, _: object) -> Bare:
            output, x.maps[geometry] = self._ops.sparse_submanifold_conv3d(
                x.features, x.coords, self._shape(x), weight, bias, x.maps.get(geometry)
            )
            return x.with_features(output)

        def strided(x: Bare, _: object) -> Bare:
            cache, coords = x.maps.get(geometry, (None, None))
            output, coords, cache = self._ops.sparse_conv3d(
                x.features, x.coords, self._shape(x), weight, bias, cache, coords, conv.stride, conv.padding
            )
            x.maps[geometry] = cache, coords
            return Bare(output, coords, reference.output_grid(x.grid, geometry), x.batch_size, {})

        return submanifold if conv.stride is None else strided

    def map_builder(self, problem: Problem, training: bool) -> Work | None:
        conv = problem.conv
        if conv.stride is not None:
            return None
        # The last part of its map depends on each pass's tuned tile height, so a first call has to reveal those.
        x = self.tensor(problem.features, problem.sites)
        y = self.layer(conv, problem.weight, problem.bias, 0)(x, None)
        if training:
            problem.gradients(y.features)
        used = vars(x.maps.pop(conv.geometry))
        heights = [int(name.rpartition("_")[2]) for name in used if name.startswith("valid_kernel_seg_")]

        def build() -> None:
            cache = self._ops.SubMConv3dFunction._compute_neighbor_cache(
                x.coords, self._shape(x), conv.kernel, ONES, needs_grad=training
            )
            for height in heights:
                cache.compute_kernel_idx(height)

        return build

    @staticmethod
    def _shape(x: Bare) -> torch.Size:
        return torch.Size([x.batch_size, x.features.shape[1], *x.grid])
