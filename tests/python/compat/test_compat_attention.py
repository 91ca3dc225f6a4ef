"""The stand-ins for flash-attn's and xformers's attention."""

import pytest
import torch

from lattice import assert_close_with_gradients, leaf
from tapconv.compat import flash_attn
from tapconv.compat.xformers.ops import fmha


def attended(q, k, v, q_lengths, kv_lengths, scale):
    parts = zip(q.split(q_lengths), k.split(kv_lengths), v.split(kv_lengths), strict=True)
    return torch.cat(
        [torch.einsum("hqk,khc->qhc", (torch.einsum("qhc,khc->hqk", q, k) * scale).softmax(2), v) for q, k, v in parts]
    )


def test_sequences_of_different_lengths(device):
    q, kv = leaf(9, 2, 4, device=device), leaf(7, 2, 2, 4, device=device)
    k, v = kv.unbind(1)
    expected = attended(q, k, v, [3, 6], [5, 2], 0.3)
    starts = [torch.tensor(offsets, dtype=torch.int32, device=device) for offsets in ([0, 3, 9], [0, 5, 7])]
    actual = flash_attn.flash_attn_varlen_kvpacked_func(q, kv, *starts, 6, 5, softmax_scale=0.3)
    assert_close_with_gradients(actual, expected, [q, kv])
    mask = fmha.BlockDiagonalMask.from_seqlens([3, 6], [5, 2])
    actual = fmha.memory_efficient_attention(q[None], k[None], v[None], mask, scale=0.3)[0]
    assert_close_with_gradients(actual, expected, [q, kv])
    with pytest.raises(NotImplementedError, match="causal=True"):
        flash_attn.flash_attn_varlen_func(q, k, v, *starts, 6, 5, causal=True)


def test_batches(device):
    qkv = leaf(2, 5, 3, 2, 4, device=device)
    expected = attended(*qkv.flatten(0, 1).unbind(1), [5, 5], [5, 5], 0.5).unflatten(0, (2, 5))
    assert_close_with_gradients(flash_attn.flash_attn_qkvpacked_func(qkv), expected, [qkv])
    assert_close_with_gradients(fmha.memory_efficient_attention(*qkv.unbind(2)), expected, [qkv])
