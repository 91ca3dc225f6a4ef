"""The Apple port's attention over packed sequences `[T, heads, C]`. Despite the module's name, on any device."""

import torch
from torch import Tensor

from tapconv import functional


def sparse_attention_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    max_q_seqlen: int,
    max_kv_seqlen: int,
    scale: float,
) -> Tensor:
    return functional.packed_attention(q, k, v, cu_seqlens_q, cu_seqlens_kv, scale)


def sparse_attention_bwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    d_out: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    max_q_seqlen: int,
    max_kv_seqlen: int,
    scale: float,
) -> tuple[Tensor, ...]:
    """The gradients of `q`, `k` and `v`."""
    with torch.enable_grad():
        q, k, v = (operand.detach().requires_grad_() for operand in (q, k, v))
        output = functional.packed_attention(q, k, v, cu_seqlens_q, cu_seqlens_kv, scale)
        return torch.autograd.grad(output, (q, k, v), d_out)
