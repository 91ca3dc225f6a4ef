"""xformers's attention, on any device. It is used only where xformers is absent."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tapconv import functional
from tapconv.compat._attention import batched_attention


class BlockDiagonalMask(NamedTuple):
    """Each sequence of queries attends to its own sequence of keys. All lie end to end in a batch of one."""

    q_offsets: tuple[int, ...]
    kv_offsets: tuple[int, ...]

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: object = None
    ) -> "BlockDiagonalMask":
        return cls(_offsets(q_seqlen), _offsets(q_seqlen if kv_seqlen is None else kv_seqlen))


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | BlockDiagonalMask | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: object = None,
) -> Tensor:
    """On `[batch, length, heads, channels]`, or without the heads. `op` chooses a kernel, and has no effect."""
    if query.ndim == 3:
        bias = attn_bias[:, None] if isinstance(attn_bias, Tensor) and attn_bias.ndim == 3 else attn_bias
        return memory_efficient_attention(query[:, :, None], key[:, :, None], value[:, :, None], bias, p, scale)[
            :, :, 0
        ]
    if not isinstance(attn_bias, BlockDiagonalMask):
        return batched_attention(query, key, value, attn_bias, p, scale)
    if p:
        raise NotImplementedError("tapconv's adapter for xformers does not offer dropout with a BlockDiagonalMask")
    if not len(query) == len(key) == len(value) == 1:
        raise ValueError(f"a BlockDiagonalMask takes a batch of one, not {len(query)}")
    return functional.packed_attention(query[0], key[0], value[0], *attn_bias, scale)[None]


def _offsets(lengths: Sequence[int]) -> tuple[int, ...]:
    return tuple(itertools.accumulate(map(int, lengths), initial=0))
