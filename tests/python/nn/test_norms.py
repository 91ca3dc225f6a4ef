"""The normalisation layers against PyTorch's."""

import pytest
import torch

import tapconv
from problems import DEVICES, PRECISIONS, make_sites
from tapconv import nn

NORMS = {
    "batch": (nn.BatchNorm, torch.nn.BatchNorm1d, (12,)),
    "layer": (nn.LayerNorm, torch.nn.LayerNorm, (12,)),
    "group": (nn.GroupNorm, torch.nn.GroupNorm, (3, 12)),
}
every_norm = pytest.mark.parametrize("kind", NORMS)


def make_layers(kind, device, dtype=torch.float64):
    """Ours, loaded from PyTorch's."""
    *classes, arguments = NORMS[kind]
    ours, theirs = (layer(*arguments, device=device, dtype=dtype) for layer in classes)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def make_input(rows, device, dtype=torch.float64, mean=1):
    """Samples 0 and 2 of four, with their rows interleaved."""
    coords, grid = make_sites(rows)
    coords[:, 0] *= 2
    features = (torch.randn(rows, 12, dtype=torch.float64) + mean + coords[:, :1]).to(device, dtype)
    return tapconv.SparseTensor(features.requires_grad_(), coords.to(device), grid, batch_size=4)


def apply_pytorchs(layer, features, samples):
    if not isinstance(layer, torch.nn.GroupNorm):
        return layer(features)
    output = torch.zeros_like(features)
    for sample in samples.unique():
        output[samples == sample] = layer(features[samples == sample].T[None])[0].T
    return output


def with_gradients(output, layer, x):
    weights = torch.arange(output.numel()).sin().view_as(output).to(output)
    return output, *torch.autograd.grad(output, [x.features, *layer.parameters()], weights)


@every_norm
def test_values_gradients_and_state_equal_pytorchs(kind, device):
    (ours, theirs), x = make_layers(kind, device), make_input(300, device)
    for training in True, False:
        actual = with_gradients(ours.train(training)(x).features, ours, x)
        expected = with_gradients(apply_pytorchs(theirs.train(training), x.features, x.coords[:, 0]), theirs, x)
        torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-11)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=4 * 2.0**-52, atol=0)


@every_norm
def test_no_rows_give_zero_gradients_and_leave_the_statistics(kind, device):
    (ours, theirs), x = make_layers(kind, device, torch.float32), make_input(0, device, torch.float32)
    output, _, *gradients = with_gradients(ours(x).features, ours, x)
    assert output.shape == (0, 12)
    assert [gradient.tolist() for gradient in gradients] == [[0] * 12] * 2
    torch.testing.assert_close(list(ours.buffers())[:2], list(theirs.buffers())[:2], rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
def test_group_norm_survives_a_large_mean_and_repeats_its_bits(precision, device):
    dtype = PRECISIONS[precision]
    layer, x = nn.GroupNorm(3, 12, device=device), make_input(20_000, device, dtype, mean=300)
    first = with_gradients(layer(x).features, layer, x)
    exact = torch.nn.GroupNorm(3, 12, affine=False)
    expected = apply_pytorchs(exact, x.features.double(), x.coords[:, 0])
    assert first[0].dtype == dtype
    # The result is rounded once, and the mean is right to a few roundings of float32.
    torch.testing.assert_close(first[0].double(), expected, rtol=torch.finfo(dtype).eps, atol=8 * 300 * 2.0**-24)
    for _ in range(5):
        torch.testing.assert_close(with_gradients(layer(x).features, layer, x), first, rtol=0, atol=0)


def test_group_norm_keeps_nan_in_its_sample_and_group(device):
    x = make_input(100, device)
    x.features.data[0, 0] = torch.nan
    spoiled = nn.GroupNorm(3, 12, affine=False)(x).features.isnan()
    assert torch.equal(spoiled, (x.coords[:, :1] == x.coords[0, 0]) & (torch.arange(12, device=device) < 4))


def test_group_norm_refuses_another_width():
    with pytest.raises(ValueError, match="must have 6 channels, not 12"):
        nn.GroupNorm(3, 6, affine=False)(make_input(10, "cpu"))


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU and a build with CUDA")
def test_a_cuda_graph_captures_group_norm_so_it_never_synchronises():
    layer, x = nn.GroupNorm(3, 12, device="cuda"), make_input(1000, "cuda", torch.float32)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected = layer(x).features
        with torch.cuda.graph(graph):
            output = layer(x).features
    graph.replay()
    assert torch.equal(output, expected)


@pytest.mark.parametrize(
    "layer", [nn.BatchNorm(4), nn.SyncBatchNorm(4), nn.LayerNorm(4), nn.GroupNorm(2, 4), nn.ToDense()]
)
def test_a_plain_tensor_is_refused(layer):
    with pytest.raises(TypeError, match=r"x must be a tapconv\.SparseTensor, not Tensor"):
        layer(torch.ones(3, 4))


def test_an_empty_batch_has_no_share_in_a_cumulative_average(device):
    norm = nn.BatchNorm(1, momentum=None, device=device)
    features, coords = torch.tensor([[1.0], [3.0]], device=device), torch.tensor([[0, 0], [0, 1]], device=device)
    for rows in 0, 2:
        norm(tapconv.SparseTensor(features[:rows], coords[:rows], (2,)))
    assert (norm.running_mean.item(), norm.num_batches_tracked.item()) == (2, 1)
