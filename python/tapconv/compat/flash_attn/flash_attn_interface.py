"""Attention without a causal mask, over batches and over packed sequences."""

from torch import Tensor

from tapconv import functional
from tapconv.compat._attention import batched_attention


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False
) -> Tensor:
    _refuse(causal=causal)
    return batched_attention(q, _for_each_head(k, q), _for_each_head(v, q), None, dropout_p, softmax_scale)


def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False
) -> Tensor:
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, dropout_p, softmax_scale, causal)


def flash_attn_qkvpacked_func(
    qkv: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False
) -> Tensor:
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, dropout_p, softmax_scale, causal)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    _refuse(causal=causal, dropout_p=dropout_p)
    k, v = _for_each_head(k, q), _for_each_head(v, q)
    return functional.packed_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    k, v = kv.unbind(1)
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return flash_attn_varlen_func(q, k, v, *lengths, dropout_p, softmax_scale, causal)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    q, k, v = qkv.unbind(1)
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return flash_attn_varlen_func(q, k, v, *lengths, dropout_p, softmax_scale, causal)


def _for_each_head(shared: Tensor, q: Tensor) -> Tensor:
    """Several consecutive heads of the queries may share one of the keys and values."""
    heads, own = q.shape[-2], shared.shape[-2]
    if own == heads:
        return shared
    if not own or heads % own:
        raise ValueError(f"the {own} heads of k and v must divide the {heads} of q")
    return shared.repeat_interleave(heads // own, dim=-2)


def _refuse(**options: float) -> None:
    for name, value in options.items():
        if value:
            raise NotImplementedError(f"tapconv's adapter for flash_attn does not offer {name}={value} in this call")
