"""The rules for layers: convolutions, products, norms and pooling, alone and as the passes have fused them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F

from tapconv._arguments import per_axis
from tapconv._backends.pytorch.sums import sum_dtype
from tapconv._network.file import ACTIVATIONS, REDUCTIONS, Constant, Maybe
from tapconv._network.record import group_norm
from tapconv._network.site_rules import Parents, regridded, sites_of
from tapconv._network.tails import NO_TAIL, Affine, affine_of_norm, cast, with_tail
from tapconv._network.values import Array, Builder, Call, Columns, Unsupported, array, constant, result_of, rule
from tapconv._ops import dense_layer, rows
from tapconv._ops.batch_norm import BatchNorm, batch_norm
from tapconv._ops.block_run import conv_block
from tapconv._ops.conv import Layer, conv
from tapconv._ops.dense import to_dense
from tapconv._ops.dense_conv import conv_dense
from tapconv._ops.epilogue import NO_EPILOGUE, Epilogue
from tapconv._ops.layer_norm import layer_norm
from tapconv._ops.reduce import Links, reduce_rows


class _Padded(NamedTuple):
    """A dense array with zeros around it, which only a convolution may read."""

    array: Array
    before: Sequence[int]
    after: Sequence[int]


def _operands(net: Builder, call: Call, input: Any, weight: Any, bias: Any) -> dict[str, Any]:
    """In the dtype of the result, as autocast has them."""
    dtype = call.result.dtype
    return {
        "input": cast(net, call.name, input, dtype).node,
        "weight": Constant(constant(weight), dtype),
        "bias": Maybe(None if bias is None else Constant(constant(bias), dtype)),
    }


def _conv(net: Builder, call: Call, input: Any, weight: Any, bias: Any, layer: Layer) -> Array:
    operands = _operands(net, call, input, weight, bias)
    return result_of(call, net.add("conv", call.name, map=layer.map, **operands, groups=layer.groups, **NO_TAIL), True)


@rule(conv)
def _(net: Builder, call: Call, input: Any, weight: Any, bias: Any, residual: Any, layer: Layer, epilogue: Any) -> Any:
    return with_tail(net, call.name, _conv(net, call, input, weight, bias, layer), None, residual, epilogue)


@rule(conv_block)
def _(net: Builder, call: Call, input: Any, weight: Any, bias: Any, *rest: Any) -> Array:
    norm_weight, norm_bias, residual, layer, norm, epilogue = rest
    sums = _conv(net, call, input, weight, bias, layer)
    return _batch_norm(net, call._replace(is_only_reader=True), sums, norm_weight, norm_bias, residual, norm, epilogue)


@rule(batch_norm)
def _batch_norm(
    net: Builder, call: Call, input: Any, weight: Any, bias: Any, residual: Any, norm: BatchNorm, epilogue: Epilogue
) -> Array:
    affine = affine_of_norm(norm.running_mean, norm.running_var, weight, bias, norm.eps, norm.training)
    x = cast(net, call.name, input, call.result.dtype)
    return with_tail(net, call.name, x, affine, residual, epilogue, call.is_only_reader)


@rule(F.batch_norm)
def _(net: Builder, call: Call, input: Any, mean: Any, variance: Any, *, weight: Any, bias: Any, **options: Any) -> Any:
    norm = BatchNorm(mean, variance, None, options["training"], None, options["eps"])
    return _batch_norm(net, call, input, weight, bias, None, norm, NO_EPILOGUE)


@rule(layer_norm)
def _(net: Builder, call: Call, input: Any, weight: Any, bias: Any, eps: float, epilogue: Any, dtype: Any) -> Array:
    x = array(input)
    affine = [Maybe(None if given is None else Constant(constant(given), sum_dtype(dtype))) for given in (weight, bias)]
    tail = NO_TAIL | {"activation": ACTIVATIONS.index(epilogue.activation), "slope": float(epilogue.slope)}
    node = net.add("layer_norm", call.name, input=x.node, affine=affine, eps=float(eps), to=dtype, **tail)
    return result_of(call, node, x.has_rows)


@rule(group_norm)
def _(net: Builder, call: Call, coords: Any, features: Any, groups: int, weight: Any, bias: Any, eps: float) -> Array:
    x = cast(net, call.name, features, sum_dtype(array(features).dtype))
    node = net.add("group_norm", call.name, sites=sites_of(coords).node, input=x.node, groups=groups, eps=float(eps))
    affine = Affine(constant(1 if weight is None else weight), constant(0 if bias is None else bias))
    y = with_tail(net, call.name, x._replace(node=node), None if weight is None and bias is None else affine)
    return cast(net, call.name, y, call.result.dtype)


@rule(F.linear)
def _linear(net: Builder, call: Call, input: Any, weight: Any, bias: Any = None) -> Array:
    if len(array(input).shape) != 2 or constant(weight).ndim != 2 or (bias is not None and constant(bias).ndim != 1):
        raise Unsupported("its input and its weight must be matrices, and any bias a vector")
    node = net.add("linear", call.name, **_operands(net, call, input, weight, bias), **NO_TAIL)
    return result_of(call, node, input.has_rows)


@rule(rows.linear)
def _(net: Builder, call: Call, input: Any, weight: Any, bias: Any, residual: Any, epilogue: Epilogue) -> Array:
    return with_tail(net, call.name, _linear(net, call, input, weight, bias), None, residual, epilogue)


@rule("matmul", "__matmul__", "mm", torch.matmul, torch.mm)
def _matmul(net: Builder, call: Call, input: Any, matrix: Any, bias: Any = None) -> Array:
    return _linear(net, call, input, constant(matrix).transpose(0, -1), bias)


@rule(torch.addmm)
def _(net: Builder, call: Call, bias: Any, input: Any, matrix: Any) -> Array:
    return _matmul(net, call, input, matrix, bias)


@rule(reduce_rows)
def _(net: Builder, call: Call, features: Any, links: Links, reduction: str, count: int, tallies: bool) -> list[Any]:
    x, table, code = array(features), links.table, REDUCTIONS.index(reduction)
    call = call._replace(result=call.result[0])
    if table is None:
        return [result_of(call, net.add("pool", call.name, map=links.map, input=x.node, reduction=code), True), None]
    if isinstance(table, Parents) and links.weights is None:
        parents, children, scale = table
        node = net.add("upsample", call.name, parents=parents.node, input=x.node, children=children.node, scale=scale)
        return [result_of(call, node, True), None]
    if isinstance(table, Columns) and links.scatters and table.sources.tolist() == [[0]]:
        node = net.add("global_pool", call.name, sites=table.sites.node, input=x.node, reduction=code)
        return [result_of(call, node, False), None]
    raise Unsupported("it is neither pooling nor upsampling")


@rule(to_dense)
def _(net: Builder, call: Call, coords: Any, features: Any, shape: Any) -> Array:
    sites = regridded(net, call, sites_of(coords), call.result.shape[2:])
    node = net.add("to_dense", call.name, sites=sites.node, input=array(features).node)
    return result_of(call, node, False)


@rule(F.pad, torch._C._nn.pad)
def _(net: Builder, call: Call, input: Any, pad: Sequence[int], mode: str = "constant", value: Any = None) -> _Padded:
    axes = len(array(input).shape) - 2
    if mode != "constant" or value or len(pad) > 2 * axes or min(pad) < 0:
        raise Unsupported("only zeros can be added, around the grid of a dense array")
    pad = [*pad, *[0] * (2 * axes - len(pad))]
    return _Padded(input, pad[-2::-2], pad[::-2])


def _dense_conv(net: Builder, call: Call, input: Any, weight: Any, bias: Any, geometry: dense_layer.Geometry) -> Array:
    stride, before, after, dilation, groups = geometry
    if isinstance(input, _Padded):
        before = tuple(map(sum, zip(before, input.before, strict=True)))
        after = tuple(map(sum, zip(after, input.after, strict=True)))
        input = input.array
    _require_batched(input, weight)
    operands = _operands(net, call, input, weight, bias)
    node = net.add("dense_conv", call.name, **operands, geometry=[stride, before, after, dilation, groups], **NO_TAIL)
    return result_of(call, node, False)


def _require_batched(input: Any, weight: Any) -> None:
    if array(input).has_rows or len(input.shape) != constant(weight).ndim:
        raise Unsupported("its input must be a dense array of [samples, channels, *grid]")


@rule(conv_dense)
def _(net: Builder, call: Call, input: Any, weight: Any, bias: Any, residual: Any, layer: Any, epilogue: Any) -> Array:
    sums = _dense_conv(net, call, input, weight, bias, layer.geometry)
    return with_tail(net, call.name, sums, None, residual, epilogue)


@rule(F.conv1d, F.conv2d, F.conv3d)
def _(
    net: Builder,
    call: Call,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Array:
    kernel = constant(weight).shape[2:]
    stride, dilation = _per_axis(stride, len(kernel)), _per_axis(dilation, len(kernel))
    if padding == "same":
        reach = [(size - 1) * step for size, step in zip(kernel, dilation, strict=True)]
        before, after = tuple(cells // 2 for cells in reach), tuple(cells - cells // 2 for cells in reach)
    else:
        before = after = _per_axis(0 if padding == "valid" else padding, len(kernel))
    return _dense_conv(net, call, input, weight, bias, dense_layer.Geometry(stride, before, after, dilation, groups))


@rule(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
def _(
    net: Builder,
    call: Call,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Array:
    _require_batched(input, weight)
    stride, padding, extra, dilation = (
        _per_axis(v, weight.ndim - 2) for v in (stride, padding, output_padding, dilation)
    )
    if any(cells >= step for cells, step in zip(extra, stride, strict=True)):
        raise Unsupported("its output_padding must be less than its stride")
    operands = _operands(net, call, input, weight, None)
    del operands["bias"]
    geometry = [stride, padding, padding, dilation, groups]
    node = net.add("dense_conv_transpose", call.name, **operands, geometry=geometry, shape=tuple(call.result.shape))
    affine = None if bias is None else Affine(constant(1), constant(bias))
    return with_tail(net, call.name, result_of(call, node, False), affine)


def _per_axis(value: Any, axes: int) -> tuple[int, ...]:
    """PyTorch also takes a list of one number for all axes."""
    return per_axis(value[0] if isinstance(value, Sequence) and len(value) == 1 else value, axes, "", allow_zero=True)
