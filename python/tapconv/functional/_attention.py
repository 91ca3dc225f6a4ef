"""Attention within each sample of a batch whose samples differ in length."""

import itertools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from tapconv._arguments import autocast, positive_ints, require_tensor
from tapconv._backends.attention import attend
from tapconv._tensor import SparseTensor, require_sparse


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor | Sequence[int],
    kv_offsets: Tensor | Sequence[int],
    scale: float | None = None,
) -> Tensor:
    """`softmax(scale * q @ k.T) @ v` for each head of each sequence, where the sequences lie end to end.

    Args:
        q: `[T_q, H, C]`.
        k: `[T_kv, H, C]`.
        v: `[T_kv, H, C_v]`.
        q_offsets: Where each sequence begins in `q`, from 0, and then `T_q`. Reading them from a GPU waits for it.
        kv_offsets: The same for `k` and `v`.
        scale: By default, 1 / sqrt(C).

    Returns:
        `[T_q, H, C_v]`, which is zero for a sequence without keys.
    """
    for name, operand in {"q": q, "k": k, "v": v}.items():
        require_tensor(operand, name)
        if operand.ndim != 3 or 0 in operand.shape[1:]:
            raise ValueError(f"{name} must be [rows, heads, channels], not {list(operand.shape)}")
        if not operand.is_floating_point():
            raise TypeError(f"{name} must be floating, not {operand.dtype}")
        if operand.device != q.device:
            raise ValueError(f"{name} is on {operand.device}, but q is on {q.device}")
    if k.shape[1:] != q.shape[1:]:
        raise ValueError(f"k must have the heads and channels of q, {list(q.shape[1:])}, not {list(k.shape[1:])}")
    if v.shape[:2] != k.shape[:2]:
        raise ValueError(f"v must have the rows and heads of k, {list(k.shape[:2])}, not {list(v.shape[:2])}")
    q, k, v = autocast(q), autocast(k), autocast(v)
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must have one dtype, not {q.dtype}, {k.dtype} and {v.dtype}")

    queries, keys = _checked_offsets(q_offsets, q, "q_offsets"), _checked_offsets(kv_offsets, k, "kv_offsets")
    if len(queries) != len(keys):
        raise ValueError(f"q_offsets has {len(queries) - 1} sequences, but kv_offsets has {len(keys) - 1}")
    return attend(q, k, v, queries, keys, scale)


def attention(
    q: SparseTensor, k: SparseTensor | Tensor, v: SparseTensor | Tensor, heads: int = 1, scale: float | None = None
) -> SparseTensor:
    """Each row of `q` attends to all rows of its own sample in `k` and `v`. Rows may come in any order.

    Waits for the GPU to learn the samples' lengths.

    Args:
        q: Features `[N, heads * C]`.
        k: Features `[M, heads * C]` on any sites, or a dense `[batch_size, length, heads * C]`.
        v: Features `[M, heads * C_v]` on the sites of `k`, or dense as `k` is.
        heads: Into how many equal parts the channels are divided.
        scale: By default, 1 / sqrt(C).

    Returns:
        Features `[N, heads * C_v]` on the sites of `q`, which are zero in a sample without keys.
    """
    require_sparse(q, "q")
    if isinstance(k, SparseTensor) and isinstance(v, SparseTensor):
        if not k.sites._is(v.sites):
            raise ValueError("k and v must lie on the same Sites: make v with k.with_features")
        samples = max(q.batch_size, k.batch_size)
        kv_order, kv_offsets = _by_sample(k, samples)
        keys, values = (x.features.index_select(0, kv_order) for x in (k, v))
    elif isinstance(k, Tensor) and isinstance(v, Tensor):
        samples = q.batch_size
        if k.ndim != 3 or v.ndim != 3 or k.shape[0] != samples or k.shape[:2] != v.shape[:2]:
            raise ValueError(
                f"dense k and v must be [{samples}, length, channels], not {list(k.shape)} and {list(v.shape)}"
            )
        kv_offsets = torch.arange(samples + 1, device="cpu") * k.shape[1]
        keys, values = k.flatten(0, 1), v.flatten(0, 1)
    else:
        raise TypeError(f"k and v must both be sparse or both dense, not {type(k).__name__} and {type(v).__name__}")

    order, offsets = _by_sample(q, samples)
    operands = q.features.index_select(0, order), keys, values
    widths = [operand.shape[1] for operand in operands]
    if operator.index(heads) < 1 or any(width % heads for width in widths):
        raise ValueError(f"heads must be positive and divide the channels of q, k and v, {widths}, but is {heads}")
    queries, keys, values = (operand.unflatten(1, (heads, operand.shape[1] // heads)) for operand in operands)
    output = packed_attention(queries, keys, values, offsets, kv_offsets, scale).flatten(1)
    return q.with_features(output.index_select(0, order.argsort()))


def _checked_offsets(offsets: Tensor | Sequence[int], packed: Tensor, name: str) -> tuple[int, ...]:
    values = positive_ints(offsets.tolist() if isinstance(offsets, Tensor) else offsets, name, allow_zero=True)
    rows = packed.shape[0]
    if values[:1] != (0,) or values[-1] != rows or any(end < start for start, end in itertools.pairwise(values)):
        shown = values if len(values) <= 16 else f"{len(values)} values from {values[0]} to {values[-1]}"
        raise ValueError(f"{name} must rise from 0 to the number of rows, {rows}, without falling, not {shown}")
    return values


def _by_sample(x: SparseTensor, samples: int) -> tuple[Tensor, Tensor]:
    """The rows in the order of their samples, and where each sample begins among them."""
    indices, order = x.sites._sample_indices().sort(stable=True)
    if indices.is_meta:  # All rows in one sample is the most work that there can be.
        return order, torch.arange(samples + 1, device="cpu").clamp(max=1) * len(order)
    return order, torch.searchsorted(indices, torch.arange(samples + 1, dtype=indices.dtype, device=indices.device))
