"""mx_driving's sparse tensor and layers, which descend from spconv 1.x."""

import math
from collections.abc import Hashable, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from tapconv._arguments import per_axis
from tapconv._graph.fuse import register_layers
from tapconv._tracing import traced_only_in_models
from tapconv._unfinished import Unfinished, refuse_part
from tapconv.compat._checkpoints import refuse_native_weight
from tapconv.compat._indexed import IndexedTensor, inverse_conv, strided_conv, submanifold_conv
from tapconv.compat._sequential import Sequential
from tapconv.compat._tables import output_shape
from tapconv.nn._hooks import FeatureHooks

__all__ = [
    "SparseConv3d",
    "SparseConvTensor",
    "SparseConvolution",
    "SparseInverseConv3d",
    "SparseModule",
    "SparseSequential",
    "SubMConv3d",
]


class SparseConvTensor(IndexedTensor):
    @property
    def features(self) -> Tensor:
        return self._features

    @features.setter
    def features(self, features: Tensor) -> None:
        self._features = features

    @property
    def sparity(self) -> float:
        return len(self.indices) / self.spatial_size / self.batch_size


class SparseModule(FeatureHooks):
    """The base of layers that `SparseSequential` gives the whole tensor."""


class SparseSequential(Sequential, SparseModule):
    _sparse_types = (SparseModule,)


class SparseConvolution(SparseModule):
    """`weight` is `[*kernel_size, in_channels, out_channels]`.

    As in mx_driving, `dilation` shrinks the output grid but never spreads the taps, and `transposed` has no effect.
    """

    bias: torch.nn.Parameter | None
    _marks: tuple[str, ...] = ()  # `fuse` sets them. See `Unfinished`.

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int] = 3,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: int | Sequence[int] = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: Hashable = None,
        fused_bn: bool = False,
        mode: str = "mmcv",
    ) -> None:
        super().__init__()
        self.ndim = ndim
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = list(per_axis(kernel_size, ndim, "kernel_size"))
        self.stride = list(per_axis(stride, ndim, "stride"))
        self.padding = list(per_axis(padding, ndim, "padding", allow_zero=True))
        self.dilation = list(per_axis(dilation, ndim, "dilation"))
        self.groups = groups
        self.subm = subm
        self.inverse = inverse
        self.indice_key = indice_key
        self.mode = mode
        if groups != 1:
            raise RuntimeError(f"groups must be 1 in mx_driving's layers, not {groups}: those of tapconv.nn take any")
        if any(s > 1 and d > 1 for s, d in zip(self.stride, self.dilation, strict=True)):
            raise RuntimeError(f"no axis may have both a stride and a dilation: {self.stride} and {self.dilation}")

        self.weight = torch.nn.Parameter(torch.empty(*self.kernel_size, in_channels, out_channels))
        self.register_parameter("bias", torch.nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.reset_parameters()
        self._register_load_state_dict_pre_hook(refuse_native_weight, with_module=True)

    def reset_parameters(self) -> None:
        fan_in = self.weight.numel() // self.out_channels
        # mmcv lets PyTorch find the fan-in, which takes the first axis for the output channels.
        weight_fan_in = self.weight[0].numel() if self.mode == "mmcv" else fan_in
        for parameter, fan in (self.weight, weight_fan_in), (self.bias, fan_in):
            if parameter is not None:
                torch.nn.init.uniform_(parameter, -1 / math.sqrt(fan), 1 / math.sqrt(fan))

    @traced_only_in_models
    def forward(self, input_: SparseConvTensor) -> SparseConvTensor:
        if not isinstance(input_, SparseConvTensor):
            if isinstance(input_, Unfinished):
                refuse_part()
            raise TypeError(f"input must be a SparseConvTensor, not {type(input_).__name__}")
        output = self._convolve(input_)
        return Unfinished(output, self._marks) if self._marks else output  # type: ignore[return-value]

    def _convolve(self, input_: SparseConvTensor) -> SparseConvTensor:
        features, weight = input_.features, self.weight.movedim(-1, 0)
        bias: Tensor | None = self.bias
        if weight.dtype is not features.dtype and not torch.is_autocast_enabled(features.device.type):
            weight, bias = weight.to(features.dtype), None if bias is None else bias.to(features.dtype)
        adjacent = [1] * self.ndim
        if self.inverse:
            return inverse_conv(input_, features, weight, bias, self.indice_key)
        if self.subm:
            if any(size % 2 == 0 for size in self.kernel_size):
                raise ValueError(f"a submanifold layer's kernel_size must be odd, not {self.kernel_size}")
            return submanifold_conv(input_, features, weight, bias, adjacent, self.indice_key)
        box = None
        if self.dilation != adjacent:
            grid = output_shape(input_.spatial_shape, self.kernel_size, self.stride, self.padding, self.dilation)
            box = [0] * self.ndim, grid
        geometry = self.stride, self.padding, adjacent
        return strided_conv(input_, features, weight, bias, geometry, self.indice_key, box=box)


class _Conv3d(SparseConvolution):
    _subm: ClassVar[bool] = False
    _inverse: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Hashable = None,
        mode: str = "mmcv",
    ) -> None:
        super().__init__(
            *(3, in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias),
            subm=self._subm,
            inverse=self._inverse,
            indice_key=indice_key,
            mode=mode,
        )


class SparseConv3d(_Conv3d):
    pass


class SubMConv3d(_Conv3d):
    _subm = True


class SparseInverseConv3d(_Conv3d):
    _inverse = True


register_layers(SparseSequential, SparseConvolution, "mx_driving")
