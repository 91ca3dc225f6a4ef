"""One adapter per library, so that all are timed by the same code."""

import abc
import importlib
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

import tapconv
from benchmarks.problems import ONES, Conv, Problem, Sites
from tapconv import _reference, functional
from tapconv._measure import Work

# From a library's sparse tensor to another. An inverse layer writes onto the sites of the second argument.
Step = Callable[[Any, Any], Any]


class Library(abc.ABC):
    """Its sparse tensors may be of any type that has `features`."""

    module: ClassVar[str]  # what must be importable

    @abc.abstractmethod
    def tensor(self, features: Tensor, sites: Sites) -> Any:
        """A sparse tensor that has no maps yet."""

    @abc.abstractmethod
    def layer(self, conv: Conv, weight: Tensor, bias: Tensor | None, level: int) -> Step:
        """Layers whose finer sites are the same have the same `level`, for libraries that need a key to share maps."""

    def coords(self, x: Any) -> Any:
        return x.coords

    def with_features(self, x: Any, features: Tensor) -> Any:
        return x.with_features(features)

    def with_map(self, conv: Conv, x: Any, y: Any) -> Any:
        """An input on which the layer that made `y` from `x` finds its map again, or None if there is none."""
        return x

    def map_builder(self, problem: Problem, training: bool) -> Work | None:
        """The work from coordinates to all that forward needs, and backward too if `training`, if it is separable."""
        return None


class Tapconv(Library):
    module = "tapconv"

    def tensor(self, features: Tensor, sites: Sites) -> tapconv.SparseTensor:
        return tapconv.SparseTensor(features, *sites)

    def layer(self, conv: Conv, weight: Tensor, bias: Tensor | None, level: int) -> Step:
        stride, padding, groups = conv.stride, conv.padding, conv.groups
        if stride is None:
            return lambda x, _: functional.submanifold_conv(x, weight, bias, groups=groups)
        if conv.inverse:
            return lambda x, onto: functional.sparse_conv_transpose(x, weight, bias, stride, padding, 1, groups, onto)
        return lambda x, _: functional.sparse_conv(x, weight, bias, stride, padding, groups=groups)

    def map_builder(self, problem: Problem, training: bool) -> Work:
        conv, geometry = problem.conv, problem.conv.geometry

        def build() -> object:
            sites = self.tensor(problem.features, problem.sites).sites
            if conv.stride is None:  # The one map serves every pass.
                return sites._submanifold_map(conv.kernel, ONES)
            return sites._conv_map(sites._reached(geometry), geometry, reversible=training, channelwise=False)

        return build


class _Bare(NamedTuple):
    """The sparse tensor of libraries that have none."""

    features: Tensor
    coords: Tensor
    grid: tuple[int, ...]
    batch_size: int
    maps: dict[object, Any]

    def with_features(self, features: Tensor) -> "_Bare":
        return _Bare(features, *self[1:])


class _BareLibrary(Library):
    def tensor(self, features: Tensor, sites: Sites) -> _Bare:
        return _Bare(features, *sites, {})


class FlexGemm(_BareLibrary):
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

        def submanifold(x: _Bare, _: object) -> _Bare:
            output, x.maps[geometry] = self._ops.sparse_submanifold_conv3d(
                x.features, x.coords, self._shape(x), weight, bias, x.maps.get(geometry)
            )
            return x.with_features(output)

        def strided(x: _Bare, _: object) -> _Bare:
            cache, coords = x.maps.get(geometry, (None, None))
            output, coords, cache = self._ops.sparse_conv3d(
                x.features, x.coords, self._shape(x), weight, bias, cache, coords, conv.stride, conv.padding
            )
            x.maps[geometry] = cache, coords
            return _Bare(output, coords, _reference.output_grid(x.grid, geometry), x.batch_size, {})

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
    def _shape(x: _Bare) -> torch.Size:
        return torch.Size([x.batch_size, x.features.shape[1], *x.grid])


class _SpconvApi(Library):
    """With the default algorithm: masked implicit products, in training mode only where gradients are wanted."""

    options: ClassVar[dict[str, object]] = {}  # Of every layer.

    def __init__(self) -> None:
        self._api = importlib.import_module(self.module)
        constants: Any = importlib.import_module("..constants", self.module)
        constants.SPCONV_ALLOW_TF32 = torch.backends.cuda.matmul.allow_tf32

    def tensor(self, features: Tensor, sites: Sites) -> Any:
        return self._api.SparseConvTensor(features, sites.coords, list(sites.grid), sites.batch_size)

    def layer(self, conv: Conv, weight: Tensor, bias: Tensor | None, level: int) -> Step:
        shape = conv.c_in, conv.c_out, list(conv.kernel)
        # An inverse layer has the key of the layer that it undoes.
        options = {"indice_key": f"{level} {conv.kernel} {conv.stride}", "fp32_accum": True, **self.options}
        if conv.stride is None:
            module = self._api.SubMConv3d(*shape, **options)
        elif conv.inverse:
            module = self._api.SparseInverseConv3d(*shape, **options)
        else:
            module = self._api.SparseConv3d(*shape, list(conv.stride), list(conv.padding), **options)
        module.weight, module.bias = weight, bias

        def step(x: Any, _: object) -> Any:
            if module.training != torch.is_grad_enabled():  # It fuses the bias only outside training.
                module.training = not module.training
            return module(x)

        return step

    def coords(self, x: Any) -> Any:
        return x.indices

    def with_features(self, x: Any, features: Tensor) -> Any:
        return x.replace_feature(features)

    def with_map(self, conv: Conv, x: Any, y: Any) -> Any:
        return y.replace_feature(x.features) if conv.stride is None else None


class Spconv(_SpconvApi):
    """Above 32 taps it keeps to its `Native` algorithm, as with `large_kernel_fast_algo` it tunes on every call."""

    module = "spconv.pytorch"

    def __init__(self) -> None:
        super().__init__()
        ops: Any = importlib.import_module("spconv.pytorch.ops")
        if ops.CPU_ONLY_BUILD:
            return
        # The tuners of 2.3.8 ignore `fp32_accum`, so these are given no kernel that sums in fp16. They also know a
        # layer only by its widths, so without new ones a large case would run with the choices of an earlier one.
        algo = importlib.import_module("spconv.algo")
        convs, products = algo.ALL_CONV_ALGO_DESPS, algo.ALL_ALGO_DESPS
        ops.CONV_CPP = algo.ConvTunerSimple([kernel for kernel in convs if kernel.dacc == algo.tv.float32])
        ops.GEMM_CPP = algo.GemmTunerSimple([kernel for kernel in products if kernel.dacc == algo.tv.float32])

    def layer(self, conv: Conv, weight: Tensor, bias: Tensor | None, level: int) -> Step:
        if weight.dtype == torch.bfloat16:
            raise NotImplementedError("it has no bfloat16 kernels")
        return super().layer(conv, weight, bias, level)


class SpconvTriton(_SpconvApi):
    module = "spconv_triton.pytorch"
    # Above 32 taps it would otherwise list the pairs, only to turn them into the table that this builds at once.
    options: ClassVar[dict[str, object]] = {"large_kernel_fast_algo": True}


class PlainTorch(_BareLibrary):
    """What one writes without a library: gather, multiply and scatter, tap by tap."""

    module = "torch"

    def layer(self, conv: Conv, weight: Tensor, bias: Tensor | None, level: int) -> Step:
        def step(x: _Bare, onto: _Bare | None) -> _Bare:
            y, map = self._map(conv, x, onto)
            output = (weight.new_zeros(conv.c_out) if bias is None else bias).repeat(map.output_rows, 1)
            for (rows, sources), matrix in zip(map.taps, weight.flatten(1, -2).unbind(1), strict=True):
                output.index_add_(0, rows, torch.mm(x.features.index_select(0, sources), matrix.T))
            return y.with_features(output)

        return step

    def map_builder(self, problem: Problem, training: bool) -> Work:
        return lambda: self._map(problem.conv, self.tensor(problem.features, problem.sites), None)

    @staticmethod
    def _map(conv: Conv, x: _Bare, onto: _Bare | None) -> tuple[_Bare, _reference.Map]:
        """A tensor on the output sites, and the map to them."""
        input = _reference.Sites(x.coords, x.grid)
        if conv.inverse and onto is not None:
            return onto, conv.reference_map(input, _reference.Sites(onto.coords, onto.grid))
        if conv.geometry not in x.maps:
            output = conv.reference_sites(input)
            x.maps[conv.geometry] = output, conv.reference_map(input, output)
        output, map = x.maps[conv.geometry]
        return x if conv.stride is None else _Bare(x.features, output.coords, output.grid, x.batch_size, {}), map


PEERS: dict[str, type[Library]] = {
    "flexgemm": FlexGemm,
    "spconv": Spconv,
    "spconv_triton": SpconvTriton,
    "pytorch": PlainTorch,
}
DEFAULT_PEERS = {"cuda": ["flexgemm", "spconv", "spconv_triton"], "cpu": ["pytorch"]}
