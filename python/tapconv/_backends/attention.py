"""Attention over packed sequences `[T, H, C]`, by PyTorch or by another library. Autograd sees all of it."""

import functools
import importlib
import inspect
import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tapconv import _settings

_MODULES = {"flash_attn": "flash_attn", "flash_attn_3": "flash_attn_interface", "xformers": "xformers.ops"}
# A longer sequence fills a GPU alone, and a mask for its padding would cost it PyTorch's fastest kernel.
_LONGEST_PADDED = 512


class _Span(NamedTuple):
    start: int
    length: int


def attend(
    q: Tensor, k: Tensor, v: Tensor, q_offsets: Sequence[int], kv_offsets: Sequence[int], scale: float | None
) -> Tensor:
    name = _settings.attn_backend.get()
    queries, keys = _spans(q_offsets), _spans(kv_offsets)
    # The other libraries do not all give zeros for an empty sequence.
    filled = bool(queries) and all(span.length for span in queries + keys)
    if name == "sdpa" or not (filled and _suits_libraries(q, v)) or (library := _load(name)) is None:
        return _attend_by_pytorch(q, k, v, queries, keys, scale)

    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    lengths = [[span.length for span in spans] for spans in (queries, keys)]
    output: Tensor | tuple[Tensor, ...]
    with torch.cuda.device_of(q):  # The libraries take the current GPU wherever they are not told another.
        if name == "xformers":
            mask = library.fmha.BlockDiagonalMask.from_seqlens(*lengths, device=q.device)
            output = library.memory_efficient_attention(q[None], k[None], v[None], mask, scale=scale)[0]
        else:
            offsets = (torch.tensor(values, dtype=torch.int32, device=q.device) for values in (q_offsets, kv_offsets))
            output = _on_whole_sequences(library.flash_attn_varlen_func)(
                q, k, v, *offsets, max_seqlen_q=max(lengths[0]), max_seqlen_k=max(lengths[1]), softmax_scale=scale
            )
    return output[0] if isinstance(output, tuple) else output  # Some releases of flash-attn 3 add the log-sum-exp.


@functools.cache
def _on_whole_sequences(varlen: Callable[..., Any]) -> Callable[..., Any]:
    """flash-attn 3 requires `seqused_q` and `seqused_k` in 2.7.3 and 2.7.4. flash-attn 2 has no such parameters."""
    parameters = inspect.signature(varlen).parameters
    return functools.partial(varlen, **{name: None for name in ("seqused_q", "seqused_k") if name in parameters})


def _spans(offsets: Sequence[int]) -> list[_Span]:
    return [_Span(start, end - start) for start, end in itertools.pairwise(offsets)]


def _suits_libraries(q: Tensor, v: Tensor) -> bool:
    width = q.shape[2]
    return q.is_cuda and q.element_size() == 2 and v.shape[2] == width and width % 8 == 0 and width <= 256


@functools.cache
def _load(name: str) -> Any:
    entry = "memory_efficient_attention" if name == "xformers" else "flash_attn_varlen_func"
    try:
        library = importlib.import_module(_MODULES[name])
        getattr(library, entry)
    except (ImportError, OSError, AttributeError) as error:
        warnings.warn(f"tapconv uses PyTorch's attention, because {name} cannot be loaded: {error}", stacklevel=2)
        return None
    # Where a library is absent, its adapter may stand in for it, and that would call this function again.
    return None if getattr(library, "__name__", "").startswith("tapconv.") else library


def _attend_by_pytorch(
    q: Tensor, k: Tensor, v: Tensor, queries: list[_Span], keys: list[_Span], scale: float | None
) -> Tensor:
    """One call for each batch of sequences of about one length: never more than twice their rows, however unequal."""
    batches = defaultdict(list)
    for pair in zip(queries, keys, strict=True):
        shortest, longest = sorted(span.length for span in pair)
        if shortest > 0:
            padded = longest <= _LONGEST_PADDED
            sizes = tuple(span.length.bit_length() if padded else span.length for span in pair)
            batches[padded, sizes].append(pair)
    if not batches:  # Zeros that depend on all three, so that each gets its gradient.
        return v.new_zeros(*q.shape[:2], v.shape[2]) + (q[:0].sum() + k[:0].sum() + v[:0].sum()).to(v.dtype)

    q_rows, q_real = zip(*(_padded([pair[0] for pair in batch]) for batch in batches.values()), strict=True)
    kv_rows, kv_real = zip(*(_padded([pair[1] for pair in batch]) for batch in batches.values()), strict=True)
    outputs = [v.new_zeros(1, *v.shape[1:])]  # For queries without keys.
    for query, key, value, real in zip(
        _batched(q, q_rows), _batched(k, kv_rows), _batched(v, kv_rows), kv_real, strict=True
    ):
        mask = None if real.all() else real[:, None, None].to(q.device)
        output = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)
        outputs.append(output.transpose(1, 2).flatten(0, 1))

    kept = _joined(q_real).nonzero().squeeze(1)
    places = kept.new_zeros(q.shape[0]).index_put_((_joined(q_rows)[kept],), kept + 1)
    return torch.cat(outputs).index_select(0, places.to(q.device))


def _padded(spans: list[_Span]) -> tuple[Tensor, Tensor]:
    """On the CPU, `[sequences, longest]`: the rows, and which are not padding.

    A sequence is padded with its own last row, so that no NaN passes from one sequence to another.
    """
    starts, lengths = torch.tensor(spans, device="cpu")[:, :, None].unbind(1)
    steps = torch.arange(int(lengths.max()), device="cpu")
    return starts + steps.minimum(lengths - 1), steps < lengths


def _batched(packed: Tensor, batches: Sequence[Tensor]) -> list[Tensor]:
    """`[sequences, H, longest, C]` for each batch of rows. One gather for all, whose gradient is then one scatter."""
    parts = packed.index_select(0, _joined(batches).to(packed.device)).split([rows.numel() for rows in batches])
    return [part.unflatten(0, rows.shape).transpose(1, 2) for part, rows in zip(parts, batches, strict=True)]


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
