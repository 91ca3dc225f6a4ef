"""Sums, means and maxima of linked rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from tapconv import _core
from tapconv._backends.interface import Links, Reduction, RowTable
from tapconv._backends.pytorch.checks import without_rows
from tapconv._backends.pytorch.sums import add_rows, widened

_BLOCK = 32  # A power of two, so that a mask gives the remainder.


class _Pairs(NamedTuple):
    """All the links, with those of any one output in their order."""

    outputs: Tensor
    inputs: Tensor
    weights: Tensor | None


def reduce(links: Links, reduction: Reduction, features: Tensor, rows: int, trace: Tensor | None = None) -> Tensor:
    no_links = RowTable(torch.empty((0, 1), dtype=torch.int32, device="cpu"))
    _core.reduce(no_links, reduction, without_rows(features), without_rows(features), None)

    pairs = _list_pairs(links, features.shape[0], rows)
    terms = widened(features.index_select(0, pairs.inputs))
    if reduction is Reduction.max:
        winners = _find_winners(pairs, terms, rows)
        if trace is not None:
            trace.copy_(winners)
        return torch.cat([features.new_zeros(1, features.shape[1]), features]).gather(0, winners + 1)

    sums = _sum(terms, pairs.weights, pairs.outputs, rows)
    if reduction is Reduction.mean:
        counts = _count(pairs.outputs, rows)
        if trace is not None:
            trace.copy_(counts)
        sums /= counts.clamp(min=1)[:, None]
    return sums.to(features.dtype)


def reduce_grad(links: Links, reduction: Reduction, output_grad: Tensor, rows: int, trace: Tensor | None) -> Tensor:
    pairs = _list_pairs(links, rows, output_grad.shape[0])
    terms = widened(output_grad.index_select(0, pairs.outputs))
    if trace is not None and reduction is Reduction.max:
        terms.masked_fill_(trace[pairs.outputs] != pairs.inputs[:, None], 0)
    elif trace is not None:
        terms /= trace[pairs.outputs, None]
    return _sum(terms, pairs.weights, pairs.inputs, rows).to(output_grad.dtype)


def _list_pairs(links: Links, input_rows: int, output_rows: int) -> _Pairs:
    if not isinstance(links, RowTable):
        outputs, inputs = map(torch.cat, zip(*links.taps, strict=True))
        return _Pairs(outputs, inputs, None)
    table, weights, scatters = links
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
