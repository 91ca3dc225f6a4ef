"""The adapters' layers of one tap at stride 1."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import tapconv
from lattice import leaf
from tapconv._graph import runs
from tapconv._ops.pointwise import pointwise_conv
from tapconv.compat import MinkowskiEngine, torchsparse2
from tapconv.compat.spconv import pytorch as spconv
from twins import needs_compile


@pytest.fixture(params=["native", "pytorch"])
def backend(request):
    tapconv.set_conv_backend(request.param)
    yield
    tapconv.set_conv_backend(None)


@pytest.mark.parametrize("rows", [0, 1, 300])
@pytest.mark.parametrize("widths", [(5, 3), (96, 128), (512, 8)], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("library", ["minkowski", "torchsparse"])
def test_in_16_bits(autocast, widths, rows, library, device):
    coords = torch.nn.functional.pad(torch.arange(rows)[:, None], (3, 0)).int().to(device)
    if library == "minkowski":
        layer = MinkowskiEngine.MinkowskiConvolution(*widths, 1, bias=True, dimension=3)
        sparse = MinkowskiEngine.SparseTensor
    else:
        layer, sparse = torchsparse2.nn.Conv3d(*widths, 1, bias=True), torchsparse2.SparseTensor
    layer.to(device, torch.bfloat16).to(torch.float32 if autocast else torch.bfloat16)
    features, grad = (torch.randn(rows, width).to(device, torch.bfloat16) for width in widths)
    operands = features.requires_grad_(), layer.kernel, layer.bias
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        output = layer(sparse(features, coords)).F
    assert output.dtype is torch.bfloat16

    exact = [operand.detach().double().requires_grad_() for operand in operands]
    expected = exact[0] @ exact[1] + exact[2]
    actual = [result.double() for result in (output, *torch.autograd.grad(output, operands, grad))]
    torch.testing.assert_close(
        actual, [expected, *torch.autograd.grad(expected, exact, grad.double())], rtol=2**-8, atol=1e-4
    )


class Layer(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = spconv.SubMConv3d(width, width + 1, 1)

    def forward(self, features):
        indices = torch.zeros(features.shape[0], 4, dtype=torch.int32, device=features.device)
        return self.conv(spconv.SparseConvTensor(features, indices, [1, 1, 1], 1)).features


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("route", ["eager", "watched", pytest.param("compiled", marks=needs_compile)])
@pytest.mark.parametrize(("rows", "width"), [(0, 8), (70_001, 8), (301, 600)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_gradients_stay_in_float32_under_autocast(dtype, rows, width, route, device):
    """The sums over 70,001 rows are beyond float16's range."""
    layer = Layer(width).to(device)
    features, grad = torch.randint(1, 4, (rows, width)).double(), torch.randint(1, 4, (rows, width + 1)).double()
    with FlopCounterMode(display=False) if route == "watched" else contextlib.nullcontext() as counter:
        with torch.autocast(device, torch.float16):
            output = (tapconv.compile(layer) if route == "compiled" else layer)(features.to(device, dtype))
        output.backward(grad.to(output))
    assert torch.equal(layer.conv.weight.grad.cpu().double().view(width, -1), features.T @ grad)
    assert torch.equal(layer.conv.bias.grad.cpu().double(), grad.sum(0))
    assert counter is None or counter.get_total_flops() == 4 * rows * width * (width + 1)


@needs_compile
@pytest.mark.usefixtures("backend")
def test_it_joins_a_compiled_run_of_blocks_under_autocast(device):
    layers = [layer for size in (3, 1) for layer in (spconv.SubMConv3d(4, 4, size), torch.nn.BatchNorm1d(4))]
    model = spconv.SparseSequential(*layers).to(device)
    indices = torch.nn.functional.pad(torch.arange(300)[:, None], (3, 0)).int().to(device)
    features, grad = torch.randn(2, 300, 4, device=device)

    def results(network):
        with torch.autocast(device, torch.float16):
            output = network(spconv.SparseConvTensor(features, indices, [1, 1, 300], 1)).features
        return output, torch.autograd.grad(output, layers[2].weight, grad.half())[0]

    with mock.patch.object(runs, "BlockRun", wraps=runs.BlockRun) as run:
        output, weight_grad = results(tapconv.compile(model))
    assert len(run.call_args.args[1]) == 2
    torch.testing.assert_close((output, weight_grad), results(model), rtol=2**-8, atol=2**-8)
    assert not torch.equal(weight_grad, weight_grad.half().float())


@pytest.mark.usefixtures("backend")
def test_its_operation_has_the_derivatives_of_a_product(device):
    operands = leaf(7, 3, device=device), leaf(3, 5, device=device), leaf(5, device=device)
    torch.testing.assert_close(pointwise_conv(*operands), operands[0] @ operands[1] + operands[2])
    assert torch.autograd.gradcheck(pointwise_conv, operands)
    assert torch.autograd.gradgradcheck(pointwise_conv, operands)
