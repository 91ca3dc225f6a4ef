"""One adapter per library, so that all are timed by the same code."""

import abc
import importlib
import itertools
from collections.abc import Callable
from typing import Any, ClassVar

import torch

import tapconv
from benchmarks.cases import Problem
from tapconv import functional
from tapconv._measure import Work
from tapconv.backends import native

Forward = Callable[[], torch.Tensor]


class Library(abc.ABC):
    """A library's way of running one problem."""

    module: ClassVar[str]  # what must be importable

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @abc.abstractmethod
    def from_coordinates(self) -> torch.Tensor:
        """Builds the map and convolves, as a network's first layer does."""

    @abc.abstractmethod
    def with_map(self) -> Forward:
        """Builds the map now, and returns the convolution that reuses it."""

    def map_builder(self) -> Work | None:
        """The work from coordinates to all that forward needs, where the library can do that alone."""
        return None


class Tapconv(Library):
    module = "tapconv"

    def from_coordinates(self) -> torch.Tensor:
        return self._convolve(self._input())

    def with_map(self) -> Forward:
        x = self._input()
        self._map(x)
        return lambda: self._convolve(x)

    def map_builder(self) -> Work:
        return lambda: self._map(self._input())

    def count_pairs(self) -> int:
        return native.count_pairs(self._map(self._input()))

    def _input(self) -> tapconv.SparseTensor:
        p = self.problem
        return tapconv.SparseTensor(p.features, p.coords, p.spatial_shape, p.batch_size)

    def _map(self, x: tapconv.SparseTensor) -> Any:
        kernel = self.problem.kernel
        return x.sites._submanifold_map(kernel, (1,) * len(kernel))

    def _convolve(self, x: tapconv.SparseTensor) -> torch.Tensor:
        return functional.submanifold_conv(x, self.problem.weight, self.problem.bias).features


class FlexGemm(Library):
    """With its default algorithm, masked split-K."""

    module = "flex_gemm"

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._ops = importlib.import_module("flex_gemm.ops.spconv")
        self._shape = torch.Size([problem.batch_size, problem.features.shape[1], *problem.spatial_shape])
        if problem.features.dtype == torch.float32:  # The switch is in its tuning keys, so 16-bit runs leave it alone.
            config: Any = importlib.import_module("flex_gemm.kernels.triton.spconv.config")
            config.allow_tf32 = torch.backends.cuda.matmul.allow_tf32

    def from_coordinates(self) -> torch.Tensor:
        return self._convolve(None)[0]

    def with_map(self) -> Forward:
        _, cache = self._convolve(None)
        return lambda: self._convolve(cache)[0]

    def map_builder(self) -> Work:
        # The last part of its map depends on the tuned tile height, so a first call has to reveal that.
        _, used = self._convolve(None)
        heights = [int(name.rpartition("_")[2]) for name in vars(used) if name.startswith("valid_kernel_seg_")]
        p = self.problem

        def build() -> None:
            cache = self._ops.SubMConv3dFunction._compute_neighbor_cache(
                p.coords, self._shape, p.kernel, (1, 1, 1), needs_grad=False
            )
            for height in heights:
                cache.compute_kernel_idx(height)

        return build

    def _convolve(self, cache: object) -> tuple[torch.Tensor, object]:
        p = self.problem
        output, cache = self._ops.sparse_submanifold_conv3d(p.features, p.coords, self._shape, p.weight, p.bias, cache)
        return output, cache


class Spconv(Library):
    module = "spconv.pytorch"

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._api = importlib.import_module(self.module)
        constants: Any = importlib.import_module("..constants", self.module)
        constants.SPCONV_ALLOW_TF32 = torch.backends.cuda.matmul.allow_tf32
        c_out, *kernel, c_in = problem.weight.shape
        self._layer = self._api.SubMConv3d(c_in, c_out, kernel, indice_key="map")
        self._layer.weight, self._layer.bias = problem.weight, problem.bias

    def from_coordinates(self) -> torch.Tensor:
        return self._convolve(self._input())

    def with_map(self) -> Forward:
        x = self._layer.train()(self._input()).replace_feature(self.problem.features)
        return lambda: self._convolve(x)

    def _input(self) -> Any:
        p = self.problem
        return self._api.SparseConvTensor(p.features, p.coords, list(p.spatial_shape), p.batch_size)

    def _convolve(self, x: Any) -> torch.Tensor:
        self._layer.training = torch.is_grad_enabled()  # It fuses the bias only outside training.
        output: torch.Tensor = self._layer(x).features
        return output


class SpconvTriton(Spconv):
    module = "spconv_triton.pytorch"


class PlainTorch(Library):
    """What one writes without a library: gather, multiply and scatter, tap by tap."""

    module = "torch"

    def from_coordinates(self) -> torch.Tensor:
        return self.with_map()()

    def with_map(self) -> Forward:
        p = self.problem
        pairs = self._pairs()

        def forward() -> torch.Tensor:
            output = p.bias.repeat(len(p.features), 1)
            for (sources, targets), weight in zip(pairs, p.weight.flatten(1, -2).unbind(1), strict=True):
                output.index_add_(0, targets, torch.mm(p.features.index_select(0, sources), weight.T))
            return output

        return forward

    def map_builder(self) -> Work:
        return self._pairs

    def _pairs(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each tap's input and output rows."""
        p = self.problem
        # Numbering the cells of a padded grid makes each tap a constant offset that never wraps onto a site.
        keys, offsets = p.coords[:, 0].long(), [0]
        for column, extent, size in zip(p.coords.T[1:], p.spatial_shape, p.kernel, strict=True):
            keys = keys * (extent + size) + column
            offsets = [o * (extent + size) + step - size // 2 for o, step in itertools.product(offsets, range(size))]
        ordered, rows = keys.sort()
        pairs = []
        for offset in offsets:
            places = torch.searchsorted(ordered, keys + offset).clamp_(max=len(keys) - 1)
            targets = (ordered[places] == keys + offset).nonzero().flatten()
            pairs.append((rows[places[targets]], targets))
        return pairs


PEERS: dict[str, type[Library]] = {
    "flexgemm": FlexGemm,
    "spconv": Spconv,
    "spconv_triton": SpconvTriton,
    "pytorch": PlainTorch,
}
DEFAULT_PEERS = {"cuda": ["flexgemm", "spconv", "spconv_triton"], "cpu": ["pytorch"]}
