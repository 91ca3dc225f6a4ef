"""Attention over packed sequences and over sparse tensors, against the formula in float64."""

import inspect
import itertools
import sys
import types
from inspect import Parameter

import pytest
import torch

import tapconv
from tapconv import functional as F
from tapconv._backends import attention

TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}
LENGTHS = {
    "equal": ([6, 6, 6], [6, 6, 6]),
    "unequal": ([5, 1, 7, 40, 6], [5, 1, 7, 40, 6]),
    "cross": ([3, 9, 2, 3], [7, 1, 30, 4]),
    "empty sequences": ([0, 4, 3, 0, 2], [2, 0, 5, 0, 1]),
    "long": ([520, 3, 520], [513, 600, 513]),
    "no keys": ([2, 3], [0, 0]),
    "no queries": ([0], [4]),
    "nothing": ([], []),
}


def offsets_of(lengths):
    return [0, *itertools.accumulate(lengths)]


def owners_of(lengths):
    return torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths, dtype=torch.int64))


def formula(q, k, v, q_owners, kv_owners, scale=None):
    """One matrix of scores for all sequences, in which only a row's own sequence counts."""
    scores = torch.einsum("qhc,khc->hqk", q, k) * (q.shape[2] ** -0.5 if scale is None else scale)
    weights = scores.exp() * (q_owners[:, None] == kv_owners).to(q.device)
    totals = weights.sum(2, keepdim=True)
    return torch.einsum("hqk,khc->qhc", weights / torch.where(totals > 0, totals, 1), v)


def random_operands(q_rows, kv_rows, device, dtype=torch.float32, value_width=8):
    shapes = (q_rows, 2, 8), (kv_rows, 2, 8), (kv_rows, 2, value_width)
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def assert_same_function(actual, expected, operands):
    """Compares the outputs and all gradients. `expected` is given the operands in float64, on the CPU."""
    doubles = [operand.detach().cpu().double().requires_grad_() for operand in operands]
    output, wanted = actual(*operands), expected(*doubles)
    assert (output.dtype, output.device) == (operands[0].dtype, operands[0].device)
    grad = torch.randn_like(output)
    results = output, *torch.autograd.grad(output, operands, grad)
    references = wanted, *torch.autograd.grad(wanted, doubles, grad.cpu().double())
    tolerance = TOLERANCES[output.dtype]
    for result, reference in zip(results, references, strict=True):
        torch.testing.assert_close(result.cpu().double(), reference, rtol=tolerance, atol=tolerance)


def check_packed(q_lengths, kv_lengths, device, dtype=torch.float32, scale=None, value_width=8):
    q_offsets = torch.tensor(offsets_of(q_lengths), dtype=torch.int32, device=device)
    assert_same_function(
        lambda q, k, v: F.packed_attention(q, k, v, q_offsets, offsets_of(kv_lengths), scale),
        lambda q, k, v: formula(q, k, v, owners_of(q_lengths), owners_of(kv_lengths), scale),
        random_operands(sum(q_lengths), sum(kv_lengths), device, dtype, value_width),
    )


@pytest.mark.parametrize("case", LENGTHS)
def test_packed_sequences(case, device):
    check_packed(*LENGTHS[case], device)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_dtypes_scale_and_value_width(dtype, device):
    check_packed(*LENGTHS["cross"], device, dtype, scale=0.2, value_width=16)


def test_nan_stays_in_its_sequence(device):
    q, k, v = (operand.detach() for operand in random_operands(18, 18, device))
    k[5:12] = v[5:12] = torch.nan
    output = F.packed_attention(q, k, v, [0, 5, 12, 18], [0, 5, 12, 18])
    assert output[5:12].isnan().all()
    assert torch.cat([output[:5], output[12:]]).isfinite().all()


def test_autocast(device):
    q, k, v = random_operands(7, 7, device)
    with torch.autocast(device, torch.bfloat16):
        assert F.packed_attention(q, k.half(), v, [0, 3, 7], [0, 3, 7]).dtype is torch.bfloat16


def on_samples(owners, features, batch_size=None):
    coords = torch.stack([owners, torch.arange(len(owners))], dim=1).to(features.device)
    return tapconv.SparseTensor(features.flatten(1), coords, [100], batch_size)


def test_sparse_rows_in_any_order(device):
    q_owners, kv_owners = torch.randint(4, (40,)), torch.randint(3, (25,))  # The last sample has no keys.

    def sparse(q, k, v):
        x, keys = on_samples(q_owners, q), on_samples(kv_owners, k)
        y = F.attention(x, keys, keys.with_features(v.flatten(1)), heads=2)
        assert y.sites is x.sites
        return y.features

    operands = random_operands(40, 25, device, value_width=4)
    assert_same_function(sparse, lambda *qkv: formula(*qkv, q_owners, kv_owners).flatten(1), operands)


def test_sparse_queries_with_a_dense_context(device):
    owners = torch.randint(3, (20,))

    def sparse(q, k, v):
        return F.attention(on_samples(owners, q, 3), k.view(3, 5, 16), v.view(3, 5, 16), heads=2, scale=0.5).features

    operands = random_operands(20, 15, device)
    assert_same_function(sparse, lambda *qkv: formula(*qkv, owners, owners_of([5] * 3), 0.5).flatten(1), operands)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.ones(4, 16)}, ValueError, r"q must be \[rows, heads, channels\]"),
        ({"k": torch.ones(4, 2, 4)}, ValueError, "k must have the heads and channels of q"),
        ({"v": torch.ones(3, 2, 8)}, ValueError, "v must have the rows and heads of k"),
        ({"v": torch.ones(4, 2, 8).long()}, TypeError, "v must be floating"),
        ({"v": torch.ones(4, 2, 8).half()}, ValueError, "one dtype"),
        ({"k": torch.ones(4, 2, 8, device="meta")}, ValueError, "k is on meta"),
        ({"q_offsets": [1, 4]}, ValueError, "q_offsets must rise from 0 to the number of rows, 4"),
        ({"q_offsets": []}, ValueError, "q_offsets must rise"),
        ({"kv_offsets": [0, 5]}, ValueError, "kv_offsets must rise"),
        ({"kv_offsets": [0, 3, 2, 4]}, ValueError, "without falling"),
        ({"kv_offsets": [0, 2, 4]}, ValueError, "q_offsets has 1 sequences, but kv_offsets has 2"),
        ({"kv_offsets": torch.tensor([0.0, 4.0])}, TypeError, "kv_offsets must hold integers"),
    ],
)
def test_bad_packed_arguments(change, error, message):
    arguments = dict.fromkeys("qkv", torch.ones(4, 2, 8)) | {"q_offsets": [0, 4], "kv_offsets": [0, 4]}
    with pytest.raises(error, match=message):
        F.packed_attention(**arguments | change)


def test_bad_sparse_arguments():
    x, other = (on_samples(torch.tensor([0, 1, 1]), torch.ones(3, 6)) for _ in range(2))
    with pytest.raises(ValueError, match="heads must be positive and divide"):
        F.attention(x, x, x, heads=4)
    with pytest.raises(ValueError, match="same Sites"):
        F.attention(x, x, other)
    with pytest.raises(TypeError, match="both be sparse or both dense"):
        F.attention(x, x, x.features)
    with pytest.raises(ValueError, match=r"must be \[2, length, channels\]"):
        F.attention(x, torch.ones(3, 4, 6), torch.ones(3, 4, 6))


@pytest.fixture
def choose(monkeypatch):
    """Chooses a library, which is then offered operands on any device."""
    monkeypatch.setattr(attention, "_suits_libraries", lambda q, v: True)
    attention._load.cache_clear()
    yield tapconv.set_attn_backend
    attention._load.cache_clear()
    tapconv.set_attn_backend(None)


# After the operands and their offsets, the first parameters of `flash_attn_varlen_func`. Optional ones end in "?".
RELEASES = {
    "flash_attn 2": "max_seqlen_q max_seqlen_k dropout_p? softmax_scale?",
    "flash_attn_3 2.6.1": "max_seqlen_q max_seqlen_k softmax_scale?",
    "flash_attn_3 2.7.3": "seqused_q seqused_k max_seqlen_q max_seqlen_k softmax_scale?",
    "flash_attn_3 2.8.0": "max_seqlen_q max_seqlen_k seqused_q? seqused_k? softmax_scale?",
    "xformers 0.0.27": "",
}


@pytest.mark.parametrize("release", RELEASES)
def test_other_libraries_are_called_by_their_conventions(release, choose, monkeypatch):
    name, calls = release.split()[0], []
    signature = inspect.Signature(
        Parameter(word.rstrip("?"), Parameter.POSITIONAL_OR_KEYWORD, default=None if "?" in word else Parameter.empty)
        for word in f"q k v cu_seqlens_q cu_seqlens_k {RELEASES[release]}".split()
    )

    def varlen(*arguments, **options):
        given = signature.bind(*arguments, **options).arguments
        q, k, v, *offsets = list(given.values())[:5]
        assert offsets[0].dtype is offsets[1].dtype is torch.int32
        assert given.get("seqused_q") is given.get("seqused_k") is given.get("dropout_p") is None
        calls.append((given["max_seqlen_q"], given["max_seqlen_k"]))
        output = formula(q, k, v, *(owners_of(values.diff().tolist()) for values in offsets), given["softmax_scale"])
        return output if name == "flash_attn" else (output, None)

    varlen.__signature__ = signature

    def from_seqlens(q_seqlen, kv_seqlen, *, device=None):
        assert device == torch.device("cpu"), "without a device, xformers puts the mask on the current GPU"
        return q_seqlen, kv_seqlen

    def memory_efficient(query, key, value, attn_bias, *, scale):
        calls.append(tuple(map(max, attn_bias)))
        return formula(query[0], key[0], value[0], *map(owners_of, attn_bias), scale)[None]

    masks = types.SimpleNamespace(BlockDiagonalMask=types.SimpleNamespace(from_seqlens=from_seqlens))
    library = types.SimpleNamespace(
        flash_attn_varlen_func=varlen, memory_efficient_attention=memory_efficient, fmha=masks
    )
    monkeypatch.setitem(sys.modules, attention._MODULES[name], library)
    choose(name)
    check_packed(*LENGTHS["cross"], "cpu", scale=0.3)
    check_packed(*LENGTHS["empty sequences"], "cpu")
    assert calls == [(9, 30)]


def test_a_missing_library_falls_back_with_one_warning(choose, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    choose("flash_attn")
    with pytest.warns(UserWarning, match="flash_attn cannot be loaded") as warnings:
        check_packed(*LENGTHS["unequal"], "cpu")
        check_packed(*LENGTHS["cross"], "cpu")
    assert len(warnings) == 1
