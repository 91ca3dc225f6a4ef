"""Sums, means and maxima of linked rows.

Each is linear in the features, a maximum once its winners are fixed. It and its adjoint are therefore each other's
derivatives.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tapconv import _core
from tapconv._backends.pytorch.pairs import PairMap
from tapconv._backends.pytorch.sums import add_rows, widened
from tapconv._ops.operation import operation
from tapconv._ops.schema import NO_MAP, Map
from tapconv._tracing import may_need_gradient

_REDUCTIONS = dict(_core.Reduction.__members__)
_BLOCK = 32  # A power of two, so that a mask gives the remainder.


class Links(NamedTuple):
    """Which input rows each output reads: by a table or by a map."""

    table: Tensor | None  # Contiguous int32: each output's input rows, or -1. If it `scatters`, each input's outputs.
    weights: Tensor | None = None
    scatters: bool = False
    map: Map = NO_MAP


def reduce(features: Tensor, links: Links, reduction: str, rows: int) -> Tensor:
    """Into `rows` rows, by `sum`, `mean` or `max`."""
    return reduce_rows(features, links, reduction, rows, reduction != "sum" and may_need_gradient(features))[0]


def gather(features: Tensor, table: Tensor, weights: Tensor | None = None) -> Tensor:
    """For each row of the table, the weighted sum of the rows that it names."""
    return reduce(features, Links(table, weights), "sum", table.shape[0])


@operation(native_name="reduce")
def reduce_rows(
    features: Tensor, links: Links, reduction: str, rows: int, tallies: bool
) -> tuple[Tensor, Tensor | None]:
    """If it `tallies`, it also gives what the gradient needs: a mean's counts, or a maximum's winning rows."""
    output = features.new_empty(rows, features.shape[1])
    if not tallies:
        return output, None
    return output, features.new_empty(output.shape if reduction == "max" else (rows,), dtype=torch.int32)


@reduce_rows.native
def _(features: Tensor, links: Links, reduction: str, rows: int, tallies: bool) -> tuple[Tensor, Tensor | None]:
    output, tally = reduce_rows.shapes(features, links, reduction, rows, tallies)
    _core.reduce(_native_links(links), _REDUCTIONS[reduction], features.contiguous(), output, tally)
    return output, tally


@reduce_rows.pytorch
def _(features: Tensor, links: Links, reduction: str, rows: int, tallies: bool) -> tuple[Tensor, Tensor | None]:
    pairs = _list_pairs(links, features.shape[0], rows)
    terms = widened(features.index_select(0, pairs.inputs))
    if reduction == "max":
        tally = _find_winners(pairs, terms, rows)
        output = _pick(features, tally)
    else:
        tally = _count(pairs.outputs, rows)
        sums = _sum(terms, pairs.weights, pairs.outputs, rows)
        output = (sums / tally.clamp(min=1)[:, None] if reduction == "mean" else sums).to(features.dtype)
    return output, tally.int() if tallies else None


@operation(native_name="reduce_grad")
def reduce_rows_grad(output_grad: Tensor, tally: Tensor | None, links: Links, reduction: str, rows: int) -> Tensor:
    return output_grad.new_empty(rows, output_grad.shape[1])


@reduce_rows_grad.native
def _(output_grad: Tensor, tally: Tensor | None, links: Links, reduction: str, rows: int) -> Tensor:
    input_grad = output_grad.new_empty(rows, output_grad.shape[1])
    tally = None if tally is None else tally.contiguous()
    _core.reduce_grad(_native_links(links), _REDUCTIONS[reduction], output_grad.contiguous(), input_grad, tally)
    return input_grad


@reduce_rows_grad.pytorch
def _(output_grad: Tensor, tally: Tensor, links: Links, reduction: str, rows: int) -> Tensor:
    pairs = _list_pairs(links, rows, output_grad.shape[0])
    terms = widened(output_grad.index_select(0, pairs.outputs))
    if reduction == "max":
        terms.masked_fill_(tally[pairs.outputs] != pairs.inputs[:, None], 0)
    elif reduction == "mean":
        terms /= tally[pairs.outputs, None]
    return _sum(terms, pairs.weights, pairs.inputs, rows).to(output_grad.dtype)


def _save(ctx: Any, arguments: Sequence[Any], results: Sequence[Any]) -> None:
    ctx.save_for_backward(results[1])
    ctx.set_materialize_grads(False)  # Or the tally would get a gradient of zeros.
    ctx.call = arguments[1], arguments[2], arguments[0].shape[0]


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> Sequence[Tensor]:
    return [] if grad is None else [reduce_rows_grad(grad, *ctx.saved_tensors, *ctx.call)]


def _save_grad(ctx: Any, arguments: Sequence[Any], _: Tensor) -> None:
    ctx.save_for_backward(arguments[1])
    ctx.call = arguments[2], arguments[3], arguments[0].shape[0]


def _differentiate_grad(ctx: Any, grad: Tensor) -> Sequence[Tensor]:
    return [_pick(grad, ctx.saved_tensors[0]) if ctx.call[1] == "max" else reduce(grad, *ctx.call)]


reduce_rows.derivative(_save, _differentiate)
reduce_rows_grad.derivative(_save_grad, _differentiate_grad)


def _native_links(links: Links) -> Any:
    if links.table is None:
        return links.map
    return links.table.contiguous(), None if links.weights is None else links.weights.contiguous(), links.scatters


def _pick(features: Tensor, winners: Tensor) -> Tensor:
    """An output without a winner has -1, and reads the row of zeros that is put in front."""
    return torch.nn.functional.pad(features, (0, 0, 1, 0)).gather(0, winners.long() + 1)


class _Pairs(NamedTuple):
    """All the links, with those of any one output in their order."""

    outputs: Tensor
    inputs: Tensor
    weights: Tensor | None


def _list_pairs(links: Links, input_rows: int, output_rows: int) -> _Pairs:
    table, weights, scatters, map = links
    if table is None:
        assert isinstance(map, PairMap)
        return _Pairs(torch.cat([rows for rows, _ in map.taps]), torch.cat([sources for _, sources in map.taps]), None)
    places = ((table >= 0) & (table < (output_rows if scatters else input_rows))).nonzero().unbind(1)
    owners, named = places[0], table[places].long()
    weights = None if weights is None else weights[places]
    return _Pairs(named, owners, weights) if scatters else _Pairs(owners, named, weights)


def _count(targets: Tensor, rows: int) -> Tensor:
    ones = torch.ones_like(targets, dtype=torch.int32)
    return ones.new_zeros(rows).index_add_(0, targets, ones)


def _sum(terms: Tensor, weights: Tensor | None, targets: Tensor, rows: int) -> Tensor:
    terms = terms if weights is None else terms * weights[:, None]
    # One row may have nearly all the terms, as in global pooling. Added one by one they would lose digits.
    while targets.shape[0] > _BLOCK and _count(targets, rows).max() > _BLOCK:
        targets, order = targets.sort(stable=True)
        places = torch.arange(targets.shape[0], device=targets.device)
        starts = ((places & (_BLOCK - 1)) == 0) | (targets != targets.roll(1))
        targets = targets[starts]
        terms = add_rows(terms.new_zeros(targets.shape[0], terms.shape[1]), starts.cumsum(0) - 1, terms[order])
    return add_rows(terms.new_zeros(rows, terms.shape[1]), targets, terms)


def _find_winners(pairs: _Pairs, terms: Tensor, rows: int) -> Tensor:
    """`[rows, channels]`: the input row of the first NaN, or else of the first greatest value, or else -1."""
    count, channels = terms.shape
    targets = pairs.outputs[:, None].expand_as(terms)
    is_nan = terms.isnan()
    numbers = terms.masked_fill(is_nan, -torch.inf)
    greatest = terms.new_full((rows, channels), -torch.inf).scatter_reduce_(0, targets, numbers, "amax")
    places = torch.arange(count, dtype=torch.int32, device=terms.device)[:, None].expand_as(terms)

    def first(chosen: Tensor) -> Tensor:
        return places.new_full((rows, channels), count).scatter_reduce_(
            0, targets, places.masked_fill(~chosen, count), "amin"
        )

    first_nan = first(is_nan)
    winners = torch.where(first_nan < count, first_nan, first(numbers == greatest[pairs.outputs]))
    return torch.cat([pairs.inputs, pairs.inputs.new_full((1,), -1)])[winners.long()]
