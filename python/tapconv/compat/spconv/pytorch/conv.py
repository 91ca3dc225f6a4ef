"""spconv's convolutions."""

import math
from collections.abc import Hashable
from typing import Any, ClassVar

import torch
from torch import Tensor

from tapconv._arguments import device_type, per_axis
from tapconv._layouts import convert_weight
from tapconv._tracing import traced_only_in_models
from tapconv._unfinished import Unfinished, refuse_part
from tapconv.compat._checkpoints import refuse_native_weight
from tapconv.compat._indexed import inverse_conv, strided_conv, submanifold_conv
from tapconv.compat.cumm.tensorview import gemm
from tapconv.compat.spconv import constants
from tapconv.compat.spconv.core import ConvAlgo
from tapconv.compat.spconv.pytorch._pickled import adopted
from tapconv.compat.spconv.pytorch._windowed import PerAxis, Windowed, _default_voxel_count
from tapconv.compat.spconv.pytorch.core import SparseConvTensor
from tapconv.compat.spconv.pytorch.ops import get_deconv_output_size
from tapconv.functional._conv import multiply_pointwise

__all__ = [
    "SparseConv1d",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConv4d",
    "SparseConvTranspose1d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvTranspose4d",
    "SparseInverseConv1d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseInverseConv4d",
    "SubMConv1d",
    "SubMConv2d",
    "SubMConv3d",
    "SubMConv4d",
]

_SAVED_LAYOUTS = {"KRSC": "spconv", "RSKC": "spconv2.1_native", "RSCK": "spconv1"}


class SparseConvolution(Windowed):
    """`weight` is `[out_channels, *kernel_size, in_channels]`. Options that tune spconv's kernels have no effect.

    `act_type` is an activation that comes last, after any `add_input`. `act_alpha` is the slope of a leaky ReLU.
    """

    bias: torch.nn.Parameter | None
    # Layers that were pickled without an activation get these.
    act_type = gemm.Activation.None_
    act_alpha = act_beta = 0.0
    _is_sparse_conv = True
    _marks: tuple[str, ...] = ()  # `fuse` sets them. See `Unfinished`.

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: PerAxis = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: Hashable = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        act_type: gemm.Activation = gemm.Activation.None_,
        act_alpha: float = 0,
        act_beta: float = 0,
        *,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        counts = record_voxel_count and not (subm or inverse)
        super().__init__(ndim, kernel_size, stride, padding, dilation, indice_key, algo, counts, name)
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.groups = groups
        self.subm = subm
        self.output_padding = list(per_axis(output_padding, ndim, "output_padding", allow_zero=True))
        self.transposed = transposed
        self.inverse = inverse
        self.fp32_accum = fp32_accum
        self.act_type, self.act_alpha, self.act_beta = act_type, act_alpha, act_beta
        self.conv1x1 = math.prod(self.kernel_size) == 1 and (subm or math.prod(self.stride) == 1)
        if groups != 1:
            raise AssertionError(f"groups must be 1 in spconv's layers, not {groups}: those of tapconv.nn take any")
        if subm and any(extent % 2 == 0 for extent in self.kernel_size):
            raise ValueError(f"a submanifold layer's kernel_size must be odd, not {self.kernel_size}")
        if self.conv1x1 and not subm and any(self.padding):
            raise AssertionError(f"padding must be zero where kernel_size and stride are 1, not {self.padding}")

        weight = torch.empty(out_channels, *self.kernel_size, in_channels, device=device, dtype=dtype)
        self.weight = torch.nn.Parameter(weight)
        self.register_parameter("bias", torch.nn.Parameter(weight.new_empty(out_channels)) if bias else None)
        self.reset_parameters()
        self._register_load_state_dict_pre_hook(refuse_native_weight, with_module=True)
        self._register_load_state_dict_pre_hook(_convert_saved_layout, with_module=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(adopted(state))  # type: ignore[no-untyped-call]

    def _load_weight_different_layout(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        """The hook on loading that a layer names if spconv pickled it."""
        if self.get_max_num_voxels() is not None:
            _default_voxel_count(state_dict, prefix)
        refuse_native_weight(self, state_dict, prefix, *rest)
        _convert_saved_layout(self, state_dict, prefix)

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.in_channels * math.prod(self.kernel_size))
        for parameter in self.weight, self.bias:
            if parameter is not None:
                torch.nn.init.uniform_(parameter, -bound, bound)

    def is_inverseable(self) -> bool:
        return self.indice_key is not None and not self.subm

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}, bias={self.bias is not None}"

    @traced_only_in_models
    def forward(self, input: SparseConvTensor, add_input: SparseConvTensor | None = None) -> SparseConvTensor:
        if not isinstance(input, SparseConvTensor):
            if isinstance(input, Unfinished):
                refuse_part()
            raise TypeError(f"input must be a SparseConvTensor, not {type(input).__name__}")
        features, weight, bias = input._features, self.weight, self.bias
        if features.shape[1:] != (self.in_channels,):
            raise AssertionError(f"channel size mismatch: features are {list(features.shape)} for {self}")
        if features.dtype is not weight.dtype and not torch.is_autocast_enabled(device_type(features)):
            features = features.to(weight.dtype)

        if self.conv1x1:
            # spconv reads this weight's memory as [in, out] without transposing it, and checkpoints were trained so.
            matrix = weight.reshape(self.in_channels, self.out_channels)
            output = input.replace_feature(multiply_pointwise(features, matrix, bias))
        elif self.subm:
            output = submanifold_conv(input, features, weight, bias, self.dilation, self.indice_key)
        elif self.inverse:
            output = inverse_conv(input, features, weight, bias, self.indice_key)
        else:
            output = self._create_sites(input, features)
        if add_input is not None:
            if self._marks:  # The sum would have come before the batch norm that was folded.
                refuse_part()
            output = output + add_input
        if self._is_activated:
            output = output.replace_feature(self._activate(output._features))
        return Unfinished(output, self._marks) if self._marks else output  # type: ignore[return-value]

    @property
    def _is_activated(self) -> bool:
        return self.act_type is not gemm.Activation.None_

    def _activate(self, features: Tensor) -> Tensor:
        if self.act_type is gemm.Activation.ReLU:
            return features.relu()
        if self.act_type is gemm.Activation.Sigmoid:
            return features.sigmoid()
        if self.act_type is gemm.Activation.LeakyReLU:
            return torch.nn.functional.leaky_relu(features, self.act_alpha)
        raise ValueError(f"act_type must be a cumm.tensorview.gemm.Activation, not {self.act_type!r}")

    def _create_sites(self, input: SparseConvTensor, features: Tensor) -> SparseConvTensor:
        self._require_new_key(input)
        padding, box = self.padding, None
        if self.transposed and (any(self.output_padding) or max(self.dilation) > 1):
            grid = get_deconv_output_size(
                input.spatial_shape, self.kernel_size, self.stride, padding, self.dilation, self.output_padding
            )
            padding, box = [0] * self.ndim, (padding, grid)
        geometry = self.stride, padding, self.dilation
        return self._counted(
            strided_conv(input, features, self.weight, self.bias, geometry, self.indice_key, self.transposed, box)
        )


def _convert_saved_layout(layer: SparseConvolution, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    layout, key = constants.SAVED_WEIGHT_LAYOUT, prefix + "weight"
    if layout and key in state_dict:
        if layout not in _SAVED_LAYOUTS:
            raise ValueError(f"SPCONV_SAVED_WEIGHT_LAYOUT must be one of {', '.join(_SAVED_LAYOUTS)}, not {layout!r}")
        state_dict[key] = convert_weight(state_dict[key], layer, _SAVED_LAYOUTS[layout], "spconv", key)


class _SparseConv(SparseConvolution):
    _transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Hashable = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            *(self.ndim, in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias),
            transposed=self._transposed,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            record_voxel_count=record_voxel_count,
            name=name,
        )


class _SparseConvTranspose(_SparseConv):
    _transposed = True


class _SubMConv(SparseConvolution):
    """Always centred: `stride` and `padding` have no effect."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Hashable = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            *(self.ndim, in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias),
            subm=True,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            name=name,
        )


class _SparseInverseConv(SparseConvolution):
    """Returns to the input rows of the layer that left `indice_key`, whose geometry it takes."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        indice_key: Hashable,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            *(self.ndim, in_channels, out_channels, kernel_size),
            bias=bias,
            inverse=True,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            name=name,
        )


class SparseConv1d(_SparseConv):
    ndim = 1


class SparseConv2d(_SparseConv):
    ndim = 2


class SparseConv3d(_SparseConv):
    ndim = 3


class SparseConv4d(_SparseConv):
    ndim = 4


class SparseConvTranspose1d(_SparseConvTranspose):
    ndim = 1


class SparseConvTranspose2d(_SparseConvTranspose):
    ndim = 2


class SparseConvTranspose3d(_SparseConvTranspose):
    ndim = 3


class SparseConvTranspose4d(_SparseConvTranspose):
    ndim = 4


class SparseInverseConv1d(_SparseInverseConv):
    ndim = 1


class SparseInverseConv2d(_SparseInverseConv):
    ndim = 2


class SparseInverseConv3d(_SparseInverseConv):
    ndim = 3


class SparseInverseConv4d(_SparseInverseConv):
    ndim = 4


class SubMConv1d(_SubMConv):
    ndim = 1


class SubMConv2d(_SubMConv):
    ndim = 2


class SubMConv3d(_SubMConv):
    ndim = 3


class SubMConv4d(_SubMConv):
    ndim = 4
