"""`fuse` on dense convolutions."""

import pytest
import torch

import tapconv
from tapconv import nn


def block(conv, norm, device):
    model = nn.Sequential(conv(3, 4, 2), norm(4), torch.nn.SiLU()).to(device, torch.float64).eval()
    for values in model[1].parameters():
        torch.nn.init.normal_(values)
    model[1].running_mean.normal_()
    return model


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_a_block_becomes_one_convolution(axes, device):
    model = block(getattr(nn, f"Conv{axes}d"), getattr(torch.nn, f"BatchNorm{axes}d"), device)
    x = torch.randn(2, 3, *[5] * axes, dtype=torch.float64, device=device)
    fused = tapconv.fuse(model)
    assert "then silu" in repr(fused[0]) and not list(fused.buffers())
    sums = getattr(torch.nn.functional, f"conv{axes}d")(x, model[0].weight, model[0].bias)
    torch.testing.assert_close(fused(x), model[1:](sums), rtol=1e-12, atol=1e-12)


def test_a_norm_is_never_folded_over_another_axis(device):
    """Without a batch axis, a norm takes the grid's first axis for the channels."""
    model = block(nn.Conv2d, torch.nn.BatchNorm1d, device)
    x = torch.randn(3, 5, 5, dtype=torch.float64, device=device)
    assert torch.equal(tapconv.fuse(model)(x), model(x))
    with pytest.raises(ValueError, match="needs a batch axis"):
        tapconv.fuse(block(nn.Conv1d, torch.nn.BatchNorm1d, device))(x[..., 0])


def test_torchinfo_summarises_a_fused_model(device):
    torchinfo = pytest.importorskip("torchinfo")
    fused = tapconv.fuse(block(nn.Conv1d, torch.nn.BatchNorm1d, device))
    summary = torchinfo.summary(fused, input_data=[torch.randn(2, 3, 5, dtype=torch.float64, device=device)], verbose=0)
    assert [layer.output_size for layer in summary.summary_list] == [[2, 4, 4]] * 4
