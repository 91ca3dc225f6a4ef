"""What the adapters for flash-attn and xformers share: attention over `[batch, length, heads, channels]`."""

import torch
from torch import Tensor


def batched_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, scale: float | None
) -> Tensor:
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError(
            f"q, k and v must be [batch, length, heads, channels], not {[list(x.shape) for x in (q, k, v)]}"
        )
    q, k, v = (operand.transpose(1, 2) for operand in (q, k, v))
    output = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale)
    return output.transpose(1, 2).contiguous()
