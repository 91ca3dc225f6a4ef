"""The functions of `spconv.pytorch.core` that programs borrow for their own layers."""

from collections.abc import Iterable, Sequence

from torch import Tensor


def scatter_nd(indices: Tensor, updates: Tensor, shape: Sequence[int]) -> Tensor:
    """Zeros of this shape, with `updates` at `indices` `[..., axes]`. Of repeated indices, any one is written."""
    axes = indices.shape[-1]
    places = indices.reshape(-1, axes).long()
    return updates.new_zeros(*shape).index_put_(places.unbind(1), updates.reshape(len(places), *shape[axes:]))


def expand_nd(ndim: int, val: int | Iterable[int]) -> list[int]:
    values = [int(value) for value in val] if isinstance(val, Iterable) else [int(val)] * ndim
    if len(values) != ndim:
        raise AssertionError(f"expected one integer or {ndim}, not {values}")
    return values
