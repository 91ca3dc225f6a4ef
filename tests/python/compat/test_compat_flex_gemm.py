"""The adapter for FlexGEMM."""

import pytest
import torch

from compat_support import (
    BATCH,
    assert_equal,
    assert_equal_with_gradients,
    dense_conv,
    integers,
    make_input,
    reached,
    read,
    to_dense,
)
from tapconv.compat import flex_gemm
from tapconv.compat.flex_gemm.ops import serialize, spconv

ALGORITHMS = [value for name, value in vars(spconv.Algorithm).items() if name.isupper()]


@pytest.fixture(autouse=True)
def _restore_settings(monkeypatch):
    for name in "ALGORITHM", "SERIALIZATION_MODE":
        monkeypatch.setattr(spconv, name, getattr(spconv, name))


def make_operands(device, kernel=(3, 3, 3)):
    features, coords, grid = make_input(device, dimensions=len(kernel))
    weight, bias = (integers(*shape).to(device).requires_grad_() for shape in [(4, *kernel, 3), (4,)])
    return features.requires_grad_(), coords, torch.Size([BATCH, 3, *grid]), weight, bias


def rows_at(coords, offsets):
    rows = {tuple(site): row for row, site in enumerate(coords.tolist())}
    wanted = coords.cpu()[:, None] + torch.nn.functional.pad(offsets, (1, 0))
    return torch.tensor([[rows.get(tuple(site), -1) for site in sites] for sites in wanted.tolist()])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_cache_made_for_inference_serves_every_algorithm_and_training(device, algorithm):
    features, coords, shape, weight, _ = make_operands(device, (5, 3, 3))
    with torch.no_grad():
        _, cache = spconv.sparse_submanifold_conv3d(features, coords, shape, weight, dilation=(1, 2, 1))
    spconv.set_algorithm(algorithm)
    output, same = spconv.sparse_submanifold_conv3d(features, coords, shape, weight, None, cache, (1, 2, 1))
    assert same is cache
    expected = dense_conv(to_dense(features, coords, shape[2:]), weight, padding="same", dilation=(1, 2, 1))
    assert_equal_with_gradients(output, read(expected, coords), [features, weight])


def test_autocast_is_ignored_unless_the_operands_differ(device):
    features, coords, shape, weight, bias = make_operands(device)
    with torch.autocast(device, torch.float16):
        wide, narrow = (
            spconv.sparse_submanifold_conv3d(f, coords, shape, weight, bias)[0] for f in (features, features.half())
        )
    assert (wide.dtype, narrow.dtype) == (torch.float32, torch.float16)
    assert_equal(narrow, wide)


def test_the_private_parts_that_forks_use(device):
    features, coords, shape, weight, bias = make_operands(device)
    function = spconv.submanifold_conv3d.SubMConv3dFunction
    cache = function._compute_neighbor_cache(coords, shape, (3, 3, 3), (1, 1, 2))
    offsets = torch.cartesian_prod(*[torch.arange(-1, 2)] * 3) * torch.tensor([1, 1, 2])
    assert cache["neighbor_map"].dtype is torch.uint32
    assert_equal(cache["neighbor_map"].cpu().long(), rows_at(coords, offsets) % 2**32)
    expected = dense_conv(to_dense(features, coords, shape[2:]), weight, bias, padding="same", dilation=(1, 1, 2))
    assert_equal(function._sparse_submanifold_conv_forward(features, cache, weight, bias), read(expected, coords))


@pytest.mark.parametrize("curve", [None, "z_order", "hilbert"])
def test_created_sites_follow_the_serialization_mode(device, curve):
    features, coords, shape, weight, bias = make_operands(device, (3, 2, 3))
    spconv.SERIALIZATION_MODE = getattr(spconv.SerializationMode, (curve or "bxyz").upper())
    geometry = {"stride": (2, 1, 2), "padding": (1, 0, 1)}
    sites, cache = reached(coords, shape[2:], (3, 2, 3), **geometry), None
    for _ in range(2):
        expected = dense_conv(to_dense(features, coords, shape[2:]), weight, bias, **geometry)
        output, out_coords, cache = spconv.sparse_conv3d(features, coords, shape, weight, bias, cache, **geometry)
        assert_equal(
            out_coords, sites[serialize.encode_seq(sites, expected.shape, curve).argsort()] if curve else sites
        )
        assert_equal_with_gradients(output, read(expected, out_coords), [features, weight, bias])


def test_given_output_sites(device):
    features, coords, shape, weight, bias = make_operands(device)
    wanted = coords.flip(0)[:40].contiguous()
    output, out_coords, _ = spconv.sparse_conv3d(features, coords, shape, weight, bias, out_coords=wanted, padding=1)
    assert out_coords is wanted
    assert_equal(output, read(dense_conv(to_dense(features, coords, shape[2:]), weight, bias, padding=1), wanted))


def test_any_dimensions_signs_and_batch_columns(device):
    features, coords, shape, weight, bias = make_operands(device, (3, 5))
    expected = read(dense_conv(to_dense(features, coords, shape[2:]), weight, bias, padding="same", dilation=2), coords)
    for variant, given in (coords, shape), (coords - 4, None), (torch.cat([1 - coords[:, :1], coords], dim=1), None):
        output, _ = flex_gemm.sparse_submanifold_conv(features, variant, given, weight, bias, None, 2, "implicit_gemm")
        assert_equal(output, expected)


def test_any_offsets(device):
    features, coords, _, _, bias = make_operands(device)
    offsets = torch.tensor([[-2, 0, 1], [0, 0, 0], [0, 1, 0], [1, -1, 3], [90, 0, 0]])
    weight = integers(4, 5, 3).to(device).requires_grad_()
    output, _ = flex_gemm.sparse_submanifold_conv_any_offset(features, coords, offsets.int().to(device), weight, bias)
    gathered = torch.nn.functional.pad(features.cpu().double(), (0, 0, 0, 1))[rows_at(coords, offsets)]
    expected = torch.einsum("nvi,ovi->no", gathered, weight.cpu().double()) + bias.cpu().double()
    assert_equal_with_gradients(output, expected, [features, weight, bias])


def test_sampling(device):
    coords = torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0], [1, 1, 0, 0]], dtype=torch.int32, device=device)
    features = torch.tensor([[4.0], [8.0], [-2.0]], device=device, requires_grad=True)
    grid = torch.tensor([[0.75, 0.9, 0.5], [-0.25, 0.5, 0.5], [3.5, 3.5, 3.5]], device=device).expand(2, 3, 3)
    linear, nearest = (
        flex_gemm.grid_sample_3d(features, coords, (2, 1, 4, 4, 4), grid, m) for m in ("trilinear", "nearest")
    )
    torch.testing.assert_close(linear[..., 0].cpu(), torch.tensor([[5.0, 4, 0], [-2, 0, 0]]))
    assert nearest[..., 0].tolist() == [[4, 4, 0], [0, 0, 0]]
    torch.testing.assert_close(
        torch.autograd.grad(linear.sum(), features)[0].cpu(), torch.tensor([[1.75], [0.25], [1]])
    )


@pytest.mark.parametrize(("batch", "dtype"), [(4, torch.int32), (5, torch.int64)])
def test_codes_are_as_narrow_as_they_can_be(device, batch, dtype):
    coords = torch.tensor([[0, 1, 0, 0], [0, 0, 2, 1], [3, 1023, 1023, 1023]], dtype=torch.int32, device=device)
    shape = batch, 1, 1024, 1024, 1024
    assert serialize.encode_seq(coords, shape).tolist() == [4, 17, -1 if dtype is torch.int32 else 2**32 - 1]
    for mode in "z_order", "hilbert":
        codes = serialize.encode_seq(coords, shape, mode)
        assert codes.dtype is dtype
        assert_equal(serialize.decode_seq(codes, shape, mode), coords)


def test_attention(device):
    q, k, v, grad = (torch.randn(rows, 2, 8, dtype=torch.float64) for rows in (7, 9, 9, 7))
    leaves = [operand.requires_grad_() for operand in (q, k, v)]
    sequences = zip(q.split([3, 4]), k.split([7, 2]), v.split([7, 2]), strict=True)
    expected = torch.cat(
        [
            torch.einsum("qhk,khc->qhc", (0.3 * torch.einsum("qhc,khc->qhk", q, k)).softmax(2), v)
            for q, k, v in sequences
        ]
    )
    operands = [operand.detach().to(device, torch.float32) for operand in (*leaves, grad)]
    offsets = [torch.tensor(values, dtype=torch.int32, device=device) for values in ([0, 3, 7], [0, 7, 9])]
    with torch.no_grad():
        output = flex_gemm.kernels.cuda.sparse_attention_fwd(*operands[:3], *offsets, 4, 7, 0.3)
        grads = flex_gemm.kernels.cuda.sparse_attention_bwd(*operands, *offsets, 4, 7, 0.3)
    for actual, reference in zip(
        [output, *grads], [expected, *torch.autograd.grad(expected, leaves, grad)], strict=True
    ):
        torch.testing.assert_close(actual.cpu(), reference.float())


def test_bad_arguments_are_named():
    features, coords, shape, weight, _ = make_operands("cpu")
    _, cache = spconv.sparse_submanifold_conv3d(features, coords, shape, weight)
    with pytest.raises(ValueError, match="odd"):
        spconv.sparse_submanifold_conv3d(features, coords, shape, weight[:, :2])
    with pytest.raises(ValueError, match="cache was made for"):
        spconv.sparse_submanifold_conv3d(features, coords, shape, weight[:, :1], None, cache)
    with pytest.raises(ValueError, match="one row per site"):
        spconv.sparse_submanifold_conv3d(features[:5], coords[:5], shape, weight, None, cache)
    with pytest.raises(ValueError, match="algorithm must be one of"):
        spconv.sparse_submanifold_conv3d(features, coords, shape, weight, algorithm="winograd")
