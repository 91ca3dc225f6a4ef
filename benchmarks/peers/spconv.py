"""spconv, and its port to Triton."""

import importlib
from typing import Any, ClassVar

import torch
from torch import Tensor

from benchmarks.peers.base import Library, Step
from benchmarks.suites.problems import Conv, Sites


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
