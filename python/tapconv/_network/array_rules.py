"""The rules for calls that work on each element of an array alone, or only move elements."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tapconv._network.file import Maybe
from tapconv._network.tails import NO_TAIL, Affine, cast, with_tail
from tapconv._network.values import Array, Builder, Call, Unsupported, array, constant, result_of, rule
from tapconv._ops.epilogue import Epilogue

_PRIMES = 2, 3, 5, 7, 11, 13


def activate(net: Builder, call: Call, input: Any, epilogue: Epilogue) -> Array:
    return with_tail(net, call.name, array(input), epilogue=epilogue, merges=call.is_only_reader)


@rule("clamp", "clamp_", "clamp_min", "clamp_min_", torch.clamp, torch.clamp_min)
def _(net: Builder, call: Call, input: Any, min: Any = None, max: Any = None) -> Array:
    if max is not None or not isinstance(min, (int, float)) or min != 0:
        raise Unsupported("the only clamp is a ReLU, from zero up")
    return activate(net, call, input, Epilogue("relu"))


@rule("sigmoid", "sigmoid_", torch.sigmoid, torch.sigmoid_, F.sigmoid)
def _(net: Builder, call: Call, input: Any) -> Array:
    node = net.add("pointwise", call.name, input=array(input).node, affine=Maybe(), **NO_TAIL, sigmoid=True)
    return result_of(call, node, input.has_rows)


@rule("to", "type", "type_as", "half", "bfloat16", "float", "double", "cpu", "cuda")
@rule("clone", "contiguous", "detach", torch.clone, torch.detach)
def _(net: Builder, call: Call, input: Any, *_: Any, **__: Any) -> Array:
    return cast(net, call.name, input, call.result.dtype)


@rule(F.dropout)
def _(net: Builder, call: Call, input: Any, p: float, training: bool, inplace: bool) -> Array:
    if training and p:
        raise Unsupported("it is random")
    return array(input)


def _for_each_channel(x: Array, operand: Any) -> Tensor:
    values = constant(operand)
    shape = [1] * (len(x.shape) - values.ndim) + list(values.shape)
    if len(shape) != len(x.shape) or values.numel() != shape[1] or shape[1] not in (1, x.shape[1]):
        raise Unsupported("a constant operand must be one number, or one for each channel")
    return values.flatten()


def _scaled(net: Builder, call: Call, first: Any, second: Any, affine_of: Any) -> Array:
    """Either operand is the array. `affine_of` takes the other, and gives the factor and the addend."""
    input, operand = (first, second) if isinstance(first, Array) else (second, first)
    x = cast(net, call.name, input, call.result.dtype)
    affine = Affine(*map(constant, affine_of(_for_each_channel(x, operand))))
    return with_tail(net, call.name, x, affine, merges=call.is_only_reader and input is first)


@rule("add", "add_", "__add__", "__radd__", "__iadd__", torch.add)
def _(net: Builder, call: Call, input: Any, other: Any) -> Array:
    if not (isinstance(input, Array) and isinstance(other, Array)):
        return _scaled(net, call, input, other, lambda addend: (1, addend))
    x = cast(net, call.name, input, call.result.dtype)
    return with_tail(net, call.name, x, residual=other, merges=call.is_only_reader and other is not input)


@rule("sub", "sub_", "__sub__", "__isub__", torch.sub)
def _(net: Builder, call: Call, input: Any, other: Any) -> Array:
    if not isinstance(other, Array):
        return _scaled(net, call, input, other, lambda values: (1, -values))
    if not isinstance(input, Array):
        return _scaled(net, call, input, other, lambda values: (-1, values))
    x = cast(net, call.name, other, call.result.dtype)
    return with_tail(net, call.name, x, Affine(constant(-1), constant(0)), input, merges=False)


@rule("__rsub__", torch.rsub)
def _(net: Builder, call: Call, input: Any, other: Any) -> Array:
    return _scaled(net, call, array(input), other, lambda values: (-1, values))


@rule("neg", "neg_", "__neg__", torch.neg)
def _(net: Builder, call: Call, input: Any) -> Array:
    return _scaled(net, call, array(input), -1, lambda factor: (factor, 0))


@rule("mul", "mul_", "__mul__", "__rmul__", "__imul__", torch.mul)
def _(net: Builder, call: Call, input: Any, other: Any) -> Array:
    return _scaled(net, call, input, other, lambda factor: (factor, 0))


@rule("div", "div_", "__truediv__", "__itruediv__", torch.div)
def _(net: Builder, call: Call, input: Any, other: Any) -> Array:
    return _scaled(net, call, array(input), other, lambda divisor: (1 / divisor, 0))


def _require_channels(x: Any, axis: int) -> None:
    if axis % len(array(x).shape) != 1:
        raise Unsupported("it must go along the channels")


@rule(torch.cat, torch.concat)
def _(net: Builder, call: Call, tensors: Sequence[Any], dim: int = 0) -> Array:
    _require_channels(tensors[0], dim)
    parts = [cast(net, call.name, part, call.result.dtype).node for part in tensors]
    return result_of(call, net.add("concatenate", call.name, count=len(parts), parts=parts), tensors[0].has_rows)


def _slice(net: Builder, call: Call, x: Array, first: int) -> Array:
    node = net.add("slice", call.name, input=x.node, first=first, count=call.result.shape[1])
    return result_of(call, node, x.has_rows)


@rule("__getitem__")
def _(net: Builder, call: Call, input: Any, index: Any) -> Array:
    x = array(input)
    if not (isinstance(index, tuple) and len(index) == 2 and isinstance(channels := index[1], slice)):
        raise Unsupported("only a range of channels can be taken")
    keeps_rows = index[0] == slice(None) if isinstance(index[0], slice) else index[0] is ... and len(x.shape) == 2
    are_numbers = all(end is None or isinstance(end, int) for end in (channels.start, channels.stop))
    if not keeps_rows or not are_numbers or channels.step not in (None, 1):
        raise Unsupported("only a range of channels can be taken")
    return _slice(net, call, x, channels.indices(x.shape[1])[0])


@rule("split", "chunk", torch.split, torch.chunk)
def _(net: Builder, call: Call, input: Any, sizes: Any, dim: int = 0) -> list[Array]:
    _require_channels(input, dim)
    firsts = itertools.accumulate((part.shape[1] for part in call.result), initial=0)
    parts = zip(call.result, firsts, strict=False)
    return [_slice(net, call._replace(result=part), input, first) for part, first in parts]


def _require_dense(call: Call, x: Array) -> None:
    if x.has_rows:
        raise Unsupported("features must keep the shape [sites, channels] until they are made dense")
    if not 2 <= call.result.ndim <= len(_PRIMES) or call.result.dtype is not x.dtype:
        raise Unsupported(f"an array must keep its dtype, and have 2 to {len(_PRIMES)} axes")


@rule("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
@rule(torch.reshape, torch.flatten, torch.unflatten, torch.squeeze, torch.unsqueeze)
def _(net: Builder, call: Call, input: Any, *_: Any, **__: Any) -> Array:
    x, shape = array(input), tuple(call.result.shape)
    if (shape, call.result.dtype) == (x.shape, x.dtype):
        return x
    _require_dense(call, x)
    return result_of(call, net.add("reshape", call.name, input=x.node, shape=shape), False)


@rule("permute", "transpose", "movedim", torch.permute, torch.transpose, torch.movedim)
def _(net: Builder, call: Call, input: Any, *args: Any, **kwargs: Any) -> Array:
    x = array(input)
    _require_dense(call, x)
    function = getattr(Tensor, call.target) if isinstance(call.target, str) else call.target
    moved = function(torch.empty(_PRIMES[: len(x.shape)], device="meta"), *args, **kwargs)
    axes = tuple(_PRIMES.index(extent) for extent in moved.shape)
    return result_of(call, net.add("permute", call.name, input=x.node, axes=axes), False)
