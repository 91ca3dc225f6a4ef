"""Convolution layers."""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, ClassVar, Literal

import torch

from tapconv._arguments import per_axis
from tapconv._layouts import LAYOUTS, is_flat, look_alikes, stored, weight_shape, weights_in
from tapconv._ops.epilogue import NO_EPILOGUE, Epilogue
from tapconv._tensor import SparseTensor
from tapconv._unfinished import Unfinished
from tapconv.functional._conv import convolve
from tapconv.functional._targets import Target, require_floor
from tapconv.nn._containers import SparseModule

_DEFAULTS = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "algorithm": "auto", "sites": None}


class _Conv(SparseModule):
    _dimensions: ClassVar[int]
    # `fuse` sets these two. See `Unfinished` for the marks.
    _epilogue = NO_EPILOGUE
    _marks: tuple[str, ...] = ()
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        *,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        algorithm: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """`weight` is `[out_channels, *kernel_size, in_channels / groups]`. See `tapconv.functional` for the rest.

        The options are keyword-only, because the fourth argument of other libraries' layers is a stride.
        """
        super().__init__()
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = per_axis(kernel_size, self._dimensions, "kernel_size")
        self.dilation = per_axis(dilation, self._dimensions, "dilation")
        self.groups = groups
        self.algorithm = algorithm
        if min(in_channels, out_channels) < 1:
            raise ValueError(f"in_channels and out_channels must be positive, not {in_channels} and {out_channels}")
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(f"groups must be positive and divide {in_channels} and {out_channels}, but is {groups}")

        weight = torch.empty((out_channels, *self.kernel_size, in_channels // groups), device=device, dtype=dtype)
        self.weight = torch.nn.Parameter(weight)
        self.register_parameter("bias", torch.nn.Parameter(weight.new_empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws from the distribution of `torch.nn.Conv3d`: uniform within 1 / sqrt(fan-in)."""
        bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
        torch.nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            torch.nn.init.uniform_(self.bias, -bound, bound)

    def _operands(self) -> tuple[Any, Any]:
        """The weight and the bias. `Module.__getattr__` is slow, but only pruning and the like keep them elsewhere."""
        parameters = self._parameters
        if "weight" in parameters and "bias" in parameters:
            weight: Any = parameters["weight"]
            if weight.ndim != 2:
                return weight, parameters["bias"]
        # `torch.func.functional_call` puts a state dict's flat entries in the place of the parameters.
        steps = getattr(self._modules.get("parametrizations"), "weight", None)
        originals = {} if steps is None else steps._parameters
        shape = weight_shape(self, "tapconv")
        flat = [name for name, value in originals.items() if is_flat(value, self)]
        # A parametrisation may keep a matrix by design, which unlike a state dict's entry is a parameter.
        if steps is not None and (flat := [n for n in flat if not isinstance(originals[n], torch.nn.Parameter)]):
            weight = torch.func.functional_call(steps, {name: originals[name].reshape(shape) for name in flat}, ())
        else:
            weight = self.weight
        return weight if weight.shape[1:-1] == self.kernel_size else weight.unflatten(1, shape[1:]), self.bias

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        """Unlike `_save_to_state_dict`, this sees the entries of parametrisations, which are submodules."""
        state = super().state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        for key, weight in weights_in(state, prefix).items() if look_alikes(self) else ():
            if keep_vars:  # The caller wants the parameter itself, so an attribute stands in for the flat shape.
                vars(weight)["_tapconv_layout"] = True
            elif list(weight.shape) == weight_shape(self, "tapconv"):  # A shard of it may have any shape.
                if not weight.is_contiguous():  # The entry must be a view, since moving averages write through it.
                    with torch.inference_mode(weight.is_inference()):
                        attrgetter(key.removeprefix(prefix))(self).data = weight = weight.contiguous()
                state[key] = stored(weight, self)
        return state

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        own, errors = dict(self.named_parameters(prefix[:-1])), rest[-1]
        for key, weight in weights_in(state_dict, prefix).items():
            if is_flat(weight, self):
                if not is_flat(own.get(key), self):  # A parametrisation may keep a matrix.
                    state_dict[key] = weight.reshape(weight_shape(self, "tapconv"))
            elif not hasattr(weight, "_tapconv_layout"):
                sources = [layout for layout in LAYOUTS if weight_shape(self, layout) == list(weight.shape)]
                if sources and ("tapconv" not in sources or look_alikes(self)):
                    errors.append(
                        f"{key} is {list(weight.shape)}, which does not show that it is in tapconv's layout. Say where "
                        "it came from: load tapconv.compat.convert_checkpoint(state_dict, model, source), where source "
                        f"is one of {', '.join(map(repr, sources))}"
                    )
                    state_dict.update(self.state_dict(prefix=prefix, keep_vars=True))  # Submodules load next.
                    return
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.pop("_relu", False):  # As the first release pickled a fused layer.
            state["_epilogue"] = Epilogue("relu")
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        parts = [f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}"]
        for name, default in _DEFAULTS.items():
            if (value := getattr(self, name, default)) not in (default, (default,) * self._dimensions):
                parts.append(f"{name}={value!r}")
        if self.bias is None:
            parts.append("bias=False")
        if self._epilogue != NO_EPILOGUE:
            parts.append(f"then {self._epilogue.activation}")
        return ", ".join(parts)


class _SubmanifoldConv(_Conv):
    def forward(self, x: SparseTensor, *, _residual: SparseTensor | None = None) -> SparseTensor:
        weight, bias = self._operands()
        y = convolve(
            x, weight, bias, 1, 0, self.dilation, self.groups, None, self.algorithm, None, _residual, self._epilogue
        )
        return Unfinished(y, self._marks) if self._marks else y  # type: ignore[return-value]


class _SparseConv(_Conv):
    _transposed: ClassVar[bool] = False
    sites: Literal["floor"] | None = None  # A layer that was pickled may have none.

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        *,
        sites: Literal["floor"] | None = None,
        device: torch.device | str | None = None,  # `torch.nn.utils.skip_init` looks for it by name.
        **options: Any,
    ) -> None:
        """The `options` are the keyword-only arguments of a submanifold layer."""
        super().__init__(in_channels, out_channels, kernel_size, device=device, **options)
        self.stride = per_axis(stride, self._dimensions, "stride")
        self.padding = per_axis(padding, self._dimensions, "padding", allow_zero=True)
        if sites is not None:
            require_floor(sites, self._transposed)
        self.sites = sites

    def forward(self, x: SparseTensor, sites: Target = None, *, _residual: SparseTensor | None = None) -> SparseTensor:
        """The output lies on `sites` if they are given, then on the layer's own, and else on all that `x` reaches."""
        sites = self.sites if sites is None else sites
        options = self.stride, self.padding, self.dilation, self.groups, sites, self.algorithm, self._transposed
        weight, bias = self._operands()
        y = convolve(x, weight, bias, *options, _residual, self._epilogue)
        return Unfinished(y, self._marks) if self._marks else y  # type: ignore[return-value]


class _SparseConvTranspose(_SparseConv):
    _transposed = True


class SubmanifoldConv1d(_SubmanifoldConv):
    """Submanifold convolution on a grid with one axis."""

    _dimensions = 1


class SubmanifoldConv2d(_SubmanifoldConv):
    """Submanifold convolution on a grid with two axes."""

    _dimensions = 2


class SubmanifoldConv3d(_SubmanifoldConv):
    """Submanifold convolution on a grid with three axes."""

    _dimensions = 3


class SubmanifoldConv4d(_SubmanifoldConv):
    """Submanifold convolution on a grid with four axes."""

    _dimensions = 4


class SparseConv1d(_SparseConv):
    """Strided convolution on a grid with one axis."""

    _dimensions = 1


class SparseConv2d(_SparseConv):
    """Strided convolution on a grid with two axes."""

    _dimensions = 2


class SparseConv3d(_SparseConv):
    """Strided convolution on a grid with three axes."""

    _dimensions = 3


class SparseConv4d(_SparseConv):
    """Strided convolution on a grid with four axes."""

    _dimensions = 4


class SparseConvTranspose1d(_SparseConvTranspose):
    """Transposed or inverse convolution on a grid with one axis."""

    _dimensions = 1


class SparseConvTranspose2d(_SparseConvTranspose):
    """Transposed or inverse convolution on a grid with two axes."""

    _dimensions = 2


class SparseConvTranspose3d(_SparseConvTranspose):
    """Transposed or inverse convolution on a grid with three axes."""

    _dimensions = 3


class SparseConvTranspose4d(_SparseConvTranspose):
    """Transposed or inverse convolution on a grid with four axes."""

    _dimensions = 4
