"""Layers whose kernels list their taps. Their plain eager calls take a way of their own."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lattice
from lattice import leaf
from tapconv.compat import MinkowskiEngine, torchsparse2


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(operator)
        return operator(*args, **kwargs or {})


@pytest.fixture(params=["minkowski", "torchsparse"])
def library(request):
    return request.param


@pytest.fixture(params=[((3, 1, 3), 1), ((2, 3, 2), 2)], ids=["submanifold", "strided"])
def case(request, library, device):
    """The layer as a function of its features, kernel and bias, and those three."""
    coords = lattice.signed_sites(30, low=0, high=4).unique(dim=0).to(device)
    if library == "minkowski":
        layer = MinkowskiEngine.MinkowskiConvolution(2, 3, *request.param, bias=True, dimension=3)
        sparse = MinkowskiEngine.SparseTensor
    else:
        layer, sparse = torchsparse2.nn.Conv3d(2, 3, *request.param, bias=True), torchsparse2.SparseTensor

    def call(features, kernel, bias):
        return torch.func.functional_call(layer, {"kernel": kernel, "bias": bias}, (sparse(features, coords),)).F

    features = leaf(len(coords), 2, device=device)
    return call, [features, *(parameter.detach().to(features).requires_grad_() for parameter in layer.parameters())]


def test_first_and_second_derivatives(case):
    assert torch.autograd.gradcheck(*case, fast_mode=True)
    assert torch.autograd.gradgradcheck(*case, fast_mode=True)


@pytest.mark.parametrize("frozen", [0, 1, 2])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_it_has_the_bits_of_a_watched_call(case, dtype, frozen):
    call, operands = case
    operands = [x.detach().float().requires_grad_(index != frozen) for index, x in enumerate(operands)]

    def results():
        with torch.autocast(operands[0].device.type, dtype, enabled=dtype is not None):
            output = call(*operands)
        return output, *torch.autograd.grad(output, [x for x in operands if x.requires_grad], output)

    with Watcher() as watcher:
        watched = results()
    assert torch.ops.tapconv.conv.default in watcher.seen
    torch.testing.assert_close(results(), watched, rtol=0, atol=0)


def test_a_kernel_may_be_any_view(case):
    call, (features, kernel, bias) = case
    within = torch.stack([-kernel, kernel])[1]
    for view in within, kernel.mT.contiguous().mT:
        assert torch.equal(call(features, view, bias), call(features, kernel, bias))


def test_no_node_stands_between_the_layer_and_its_kernel(case):
    call, operands = case
    output = call(*operands)
    assert output.grad_fn.next_functions[1][0].variable is operands[1]


def test_a_kernel_that_changes_before_the_backward_pass_is_refused(case):
    call, operands = case
    output = call(*operands)
    operands[1].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_a_kernel_of_the_wrong_shape_is_refused(case):
    call, (features, kernel, bias) = case
    with pytest.raises(ValueError, match=r"taps|C_in, C_out"):
        call(features, kernel.repeat(2, 1, 1), bias)
    with pytest.raises(ValueError, match="channels"):
        call(features, kernel[:, :1], bias)
