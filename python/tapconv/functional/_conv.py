"""Sparse convolutions."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tapconv import _core
from tapconv._arguments import autocast_dtype, checked_groups, may_autocast, per_axis, require_tensor
from tapconv._backends.choice import choice_for
from tapconv._grid import Geometry
from tapconv._ops.conv import ALGORITHMS, Layer, conv, native_conv
from tapconv._ops.epilogue import NO_EPILOGUE, Epilogue, activate
from tapconv._ops.listed_conv import Listing, listed_conv
from tapconv._ops.maps import submanifold_map
from tapconv._ops.operation import is_recorded
from tapconv._ops.pointwise import pointwise_conv
from tapconv._ops.schema import Map
from tapconv._sites import Sites
from tapconv._tap_order import listing_of
from tapconv._tensor import SparseTensor, require_sparse
from tapconv._tracing import is_tracing, is_watched, may_need_gradient, memoized
from tapconv.functional._resample import add
from tapconv.functional._targets import Target, map_onto, same_padding

_HALVES = torch.float16, torch.bfloat16
_AUTOCAST_DTYPES = torch.float32, *_HALVES
_WIDEST_POINTWISE = 512


def submanifold_conv(
    x: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    algorithm: str = "auto",
) -> SparseTensor:
    """Convolves `x` with a centred kernel, at its own sites only.

    The result equals a dense convolution with "same" padding, read at those sites. Where sites repeat, a row's centre
    tap is the row itself, and every other tap finds the lowest row at its site. The output and all gradients have the
    same bits on every run, and nothing waits for the GPU.

    Args:
        x: Features `[N, C_in]` in float16, bfloat16, float32 or float64.
        weight: `[C_out, *kernel, C_in / groups]`, with an extent for each of the grid's axes. If any is even, there is
            no centre tap, and every tap finds the lowest row.
        bias: `[C_out]`.
        dilation: The distance between taps, for all axes or for each.
        groups: Into how many independent parts both widths are divided. `C_in == C_out == groups` is depthwise.
        algorithm: How a GPU walks the map: `auto`, `implicit`, `masked`, `implicit_split_k`, `masked_split_k` or
            `explicit`. All agree up to rounding.

    Returns:
        Features `[N, C_out]` on the same sites, in the same order.
    """
    return convolve(x, weight, bias, 1, 0, dilation, groups, None, algorithm, None)


def sparse_conv(
    x: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    sites: Target = None,
    algorithm: str = "auto",
) -> SparseTensor:
    """Convolves `x` as `torch.nn.functional.conv3d` would, at every site that an input reaches or at given sites.

    A tap reads `input = output * stride - padding + tap * dilation`, and finds the lowest row where a site repeats.
    The kernel may have any extents. The arguments not described here are those of `submanifold_conv`.

    Args:
        stride: The step of the kernel, for all axes or for each.
        padding: The empty cells added at both ends, for all axes or for each.
        sites: The output sites, or a tensor on them, in the grid that the dense layer would give unless either grid
            is open. Without them the layer creates its sites, which waits for the GPU once for each input `Sites` and
            geometry. `"floor"` creates only each input's `position // stride`, whatever the kernel, on an open grid.

    Returns:
        Features `[M, C_out]` on `sites`, or else on the created sites in lexicographic order.
    """
    return convolve(x, weight, bias, stride, padding, dilation, groups, sites, algorithm, False)


def sparse_conv_transpose(
    x: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    sites: Sites | SparseTensor | None = None,
    algorithm: str = "auto",
) -> SparseTensor:
    """The transpose of `sparse_conv`: a tap writes `output = input * stride - padding + tap * dilation`.

    The arguments are the same, and `weight` is still `[C_out, *kernel, C_in / groups]`. Without `sites` the layer
    creates every site that it reaches, in the grid of `torch.nn.functional.conv_transpose3d`.

    With the input of a `sparse_conv` of the same geometry as `sites`, this is that layer's inverse convolution, and in
    training it shares that layer's map. The grid of `sites` takes the place of PyTorch's `output_padding`.
    """
    return convolve(x, weight, bias, stride, padding, dilation, groups, sites, algorithm, True)


def convolve(
    x: SparseTensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: int | Sequence[int],
    padding: int | Sequence[int],
    dilation: int | Sequence[int],
    groups: int,
    sites: Target,
    algorithm: str,
    transposed: bool | None,
    residual: SparseTensor | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
) -> SparseTensor:
    """Any sparse convolution, then the sum with any `residual`, then the `epilogue`. A submanifold has no `transposed`.

    A small layer takes longer here than on the GPU, so the usual call goes through few functions. Creating sites leaves
    the GPU idle until the next launch, so whatever can come before that does.
    """
    try:
        features = x._features
        dtype = features.dtype
        usual = weight.dtype is dtype and (bias is None or bias.dtype is dtype) and isinstance(x, SparseTensor)
    except AttributeError:
        usual = False
    if not usual or may_autocast(features):
        features = _checked_features(x, weight, bias)
    source = x._sites
    dimensions, shape = len(source._grid.shape), weight.shape
    geometry, channelwise, is_centred, is_stem = _plan(
        dimensions, features.shape[1], shape, stride, padding, dilation, groups, algorithm, transposed
    )
    plain = not is_watched() and type(features) is Tensor  # Asked once here, and not by each operation.
    if is_centred:
        target, ordered = source, not (is_stem and features.is_cuda)
        request = source._coords, source._grid.shape, geometry.kernel, geometry.dilation, ordered, channelwise
        map = submanifold_map.run(request) if plain else submanifold_map(*request)
    else:
        target, map = _route(features, source, sites, geometry, transposed is None, channelwise, shape, plain)

    if residual is not None and not _fits(residual, target, features, weight):
        output = conv(features, weight, bias, None, Layer(map, groups, algorithm), NO_EPILOGUE)
        y = add(SparseTensor._on(target, output), residual)
        return SparseTensor._on(y._sites, activate(epilogue, y._features))
    addend = None if residual is None else residual._features
    if not plain or type(map) is not _core.Map:
        output = conv(features, weight, bias, addend, Layer(map, groups, algorithm), epilogue)
    elif is_recorded((features, weight, bias, addend)):
        output = conv.record(features, weight, bias, addend, Layer(map, groups, algorithm), epilogue)
    else:
        output = native_conv(features, weight, bias, addend, (map, groups, algorithm), epilogue)
    return SparseTensor._on(target, output)


def convolve_listed(
    x: SparseTensor, kernel: Tensor, bias: Tensor | None, geometry: Geometry, sites: Sites, layout: str
) -> Tensor:
    """The features on `sites`, from a `kernel` of `[taps, C_in, C_out]` in one of the `LISTED_LAYOUTS`.

    A layer that has an odd kernel and stays on its input's sites is a submanifold one, whatever its padding.
    """
    source, features, (size, stride, padding, dilation, transposed) = x._sites, x._features, geometry
    is_submanifold = sites is source and not transposed and max(stride) == 1 and math.prod(size) % 2 == 1
    if not _are_plain(features, kernel):
        weight, direction = (
            listing_of(kernel.shape, size, layout).weight(kernel),
            None if is_submanifold else transposed,
        )
        return convolve(x, weight, bias, stride, padding, dilation, 1, sites, "auto", direction)._features
    listing = _checked_listing(features.shape[1], kernel.shape, size, layout)
    features = _checked_features(x, kernel, bias)
    if is_submanifold:
        ordered = not (_is_stem(listing.weight_shape, 1) and features.is_cuda)
        map = submanifold_map.run((source._coords, source._grid.shape, size, dilation, ordered, False))
    else:
        _, map = _route(features, source, sites, geometry, False, False, listing.weight_shape, True)
    return listed_conv(features, kernel, bias, map, listing)


def multiply_pointwise(features: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    """A layer with one tap at stride 1, which needs no sites. Its `kernel` is `[C_in, C_out]`.

    A convolution serves where it is the better of the two. Under autocast it keeps the gradients of float32 parameters
    in float32. And a narrow layer on a GPU is bound by the host, where cuBLAS and autocast take over twice as long.
    """
    if features.shape[-1] != kernel.shape[0]:
        raise ValueError(f"the features have {features.shape[-1]} channels, but the layer takes {kernel.shape[0]}")
    is_direct = _are_plain(features, kernel) and choice_for(features.device)["conv"]
    dtype = _pointwise_dtype(features, kernel, bias, is_direct)
    if dtype is None:
        return features @ kernel if bias is None else torch.addmm(bias, features, kernel)
    features = features if features.dtype is dtype else features.to(dtype)
    bias = bias if bias is None or bias.ndim == 1 else bias.reshape(-1)
    if not is_direct:
        return pointwise_conv(features, kernel, bias)
    listing = listing_of(kernel.shape, (1,), "minkowski")
    return listed_conv(features, kernel, bias, _core.identity_map(features), listing)


def _pointwise_dtype(features: Tensor, kernel: Tensor, bias: Tensor | None, is_direct: bool) -> torch.dtype | None:
    """The 16-bit dtype in which a convolution is to run the layer, or None if a matrix product is."""
    parameters = (kernel,) if bias is None else (kernel, bias)
    cast = autocast_dtype(features)
    dtype = cast or features.dtype
    allowed = _AUTOCAST_DTYPES if cast else (dtype,)
    if dtype not in _HALVES or features.ndim != 2 or any(x.dtype not in allowed for x in (features, *parameters)):
        return None
    sums_wide = any(x.dtype is torch.float32 and may_need_gradient(x) for x in parameters)
    widest = _core.MAX_CHANNELS if sums_wide else _WIDEST_POINTWISE if is_direct and features.is_cuda else 0
    return dtype if all(0 < width <= widest for width in kernel.shape) else None


def _are_plain(features: Tensor, kernel: Tensor) -> bool:
    return not is_watched() and type(features) is Tensor and type(kernel) in (torch.nn.Parameter, Tensor)


@functools.lru_cache(maxsize=1024)
def _checked_listing(channels: int, shape: torch.Size, kernel_size: tuple[int, ...], layout: str) -> Listing:
    listing = listing_of(shape, kernel_size, layout)
    _core.check_conv_widths(channels, listing.weight_shape, 1)
    return listing


def _route(
    features: Tensor,
    source: Sites,
    sites: Target,
    geometry: Geometry,
    is_submanifold: bool,
    channelwise: bool,
    weight_shape: Sequence[int],
    plain: bool,
) -> tuple[Sites, Map]:
    """The output sites of any layer but a centred submanifold one, and the map onto them."""
    reversible = features.requires_grad and torch.is_grad_enabled() if plain else may_need_gradient(features)
    if is_submanifold:  # A submanifold map is its own adjoint, which an even kernel's is not.
        return map_onto(source, "floor", same_padding(geometry), reversible, channelwise)
    pair_products = 0 if torch.is_grad_enabled() else weight_shape[0] * weight_shape[-1]
    return map_onto(source, sites, geometry, reversible, channelwise, pair_products)


def _fits(residual: SparseTensor, sites: Sites, features: Tensor, weight: Tensor) -> bool:
    """Whether the epilogue can add it. Otherwise `add` joins the sites, promotes the dtype or names the fault."""
    if not isinstance(residual, SparseTensor) or not residual._sites._is(sites):
        return False
    return residual._features.dtype is features.dtype and residual._features.shape[1] == weight.shape[0]


@memoized
def _plan(
    dimensions: int,
    channels: int,
    weight_shape: torch.Size,
    stride: int | Sequence[int],
    padding: int | Sequence[int],
    dilation: int | Sequence[int],
    groups: int,
    algorithm: str,
    transposed: bool | None,
) -> tuple[Geometry, bool, bool, bool]:
    """After all checks that need no map: the geometry, and whether it is depthwise, centred submanifold and a stem."""
    if not isinstance(algorithm, str) or algorithm not in ALGORITHMS:
        raise ValueError(f"algorithm must be one of {', '.join(ALGORITHMS)}, not {algorithm!r}")
    if len(weight_shape) != dimensions + 2:
        raise ValueError(
            f"weight must be [C_out, *kernel, C_in / groups] with a {dimensions}-dimensional kernel, "
            f"not {list(weight_shape)}"
        )
    groups = checked_groups(groups)
    if not is_tracing():
        _core.check_conv_widths(channels, weight_shape, groups)
    geometry = Geometry(
        tuple(weight_shape[1:-1]),
        per_axis(stride, dimensions, "stride"),
        per_axis(padding, dimensions, "padding", allow_zero=True),
        per_axis(dilation, dimensions, "dilation"),
        bool(transposed),
    )
    is_depthwise = bool(groups > 1 and weight_shape[0] == groups and weight_shape[-1] == 1)
    is_centred = transposed is None and bool(math.prod(geometry.kernel) % 2)
    return geometry, is_depthwise, is_centred, _is_stem(weight_shape, groups)


def _is_stem(weight_shape: Sequence[int], groups: int) -> bool:
    """Whether this looks like a first layer with a large kernel: alone on its map, and too narrow to repay ordering."""
    outputs, *kernel, inputs = weight_shape
    return bool(groups == 1 and inputs <= 8 and outputs <= 32 and math.prod(kernel) > 27)


def _checked_features(x: SparseTensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The features in the dtype to compute in. The weight and bias must have it too, unless autocast may cast them."""
    require_sparse(x)
    require_tensor(weight, "weight")
    features = x._features
    dtype = features.dtype
    allowed: tuple[torch.dtype, ...] = (dtype,)
    if may_autocast(features) and (narrow := autocast_dtype(features)) and dtype in _AUTOCAST_DTYPES:
        allowed = _AUTOCAST_DTYPES
        features = features if dtype is narrow else features.to(narrow)
    if weight.dtype not in allowed:
        raise ValueError(f"weight is {weight.dtype}, but the features are {dtype}")
    if bias is not None:
        require_tensor(bias, "bias")
        if bias.dtype not in allowed:
            raise ValueError(f"bias is {bias.dtype}, but the features are {dtype}")
    return features
