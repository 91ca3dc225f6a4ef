"""Autograd's ZeroTensor, which has no memory, as a gradient and as any operand."""

import pytest
import torch

import tapconv
from compat_support import BATCH, make_input
from tapconv import _core, nn
from tapconv import functional as F

ROWS = 120
OPERATIONS = {
    "submanifold": (lambda x, w, b: F.submanifold_conv(x, w, b), (4, 3, 3, 3, 4), (4,)),
    "depthwise": (lambda x, w, b: F.submanifold_conv(x, w, b, groups=4), (4, 3, 3, 3, 1), (4,)),
    "strided": (lambda x, w, b: F.sparse_conv(x, w, b, 2), (4, 2, 2, 2, 4), (4,)),
    "transposed": (lambda x, w: F.sparse_conv_transpose(x, w, None, 2), (4, 2, 2, 2, 4)),
    "max_pool": (lambda x: F.max_pool(x, 2),),
    "avg_pool": (lambda x: F.avg_pool(x, 2),),
    "global_max_pool": (F.global_max_pool,),
    "global_avg_pool": (F.global_avg_pool,),
    "upsample": (lambda x: F.upsample(x, 2),),
    "prune": (lambda x: F.prune(x, x.coords[:, 0] == 0),),
    "sample": (lambda x: F.sample(x, x.coords.double()),),
    "group_norm": (lambda x: nn.GroupNorm(2, 4, affine=False)(x),),
    "to_dense": (lambda x: x.dense(),),
    "from_dense": (lambda x: tapconv.SparseTensor.from_dense(x.features.view(2, 4, -1)),),
    "dense": (lambda x, w, b: F.conv2d(x.features.view(2, 4, 6, 10), w, b), (4, 4, 3, 3), (4,)),
    "tiled": (lambda x, b: F.tiled_matmul([[x.features]], [[b.T]])[0][0], (5, 4)),
}


@pytest.fixture(params=["native", "native without the C interfaces", "pytorch"])
def backend(request):
    tapconv.set_conv_backend(request.param.split()[0])
    _core.use_c_interfaces("without" not in request.param)
    yield
    _core.use_c_interfaces(True)
    tapconv.set_conv_backend(None)


def problem(name, device):
    operation, *shapes = OPERATIONS[name]
    features, coords, grid = make_input(device, 4, ROWS)
    x = tapconv.SparseTensor(features, coords, grid, BATCH)

    def call(features, *others):
        result = operation(x.with_features(features), *others)
        return result if torch.is_tensor(result) else result.features

    operands = [torch.randn(shape, dtype=torch.float64, device=device) for shape in [(ROWS, 4), *shapes]]
    return call, operands


def zero_tensor(like):
    """A slice of one, whose address is its offset and so not null."""
    return torch._efficientzerotensor((len(like) + 1, *like.shape[1:]), dtype=like.dtype, device=like.device)[1:]


@pytest.mark.parametrize("name", OPERATIONS)
def test_as_a_gradient(name, backend, device):
    call, operands = problem(name, device)
    operands = [operand.requires_grad_() for operand in operands]
    for wrap in (lambda y: y), (lambda y: torch.cat([torch.ones_like(y), y])):
        grads = torch.autograd.grad(wrap(call(*operands)).sgn().sum(), operands)
        torch.testing.assert_close([grad.clone() for grad in grads], [torch.zeros_like(x) for x in operands])


@pytest.mark.parametrize("name", OPERATIONS)
def test_as_each_operand(name, backend, device):
    call, operands = problem(name, device)
    for index, operand in enumerate(operands):
        actual, expected = (
            call(*operands[:index], zeros(operand), *operands[index + 1 :]) for zeros in (zero_tensor, torch.zeros_like)
        )
        torch.testing.assert_close(actual.clone(), expected)


@pytest.mark.parametrize("name", ["submanifold", "strided", "dense", "tiled"])
def test_a_gradient_penalty_through_l1_loss(name, backend, device):
    call, operands = problem(name, device)
    features, weight = operands[0].requires_grad_(), operands[1].requires_grad_()

    def penalty_grad(loss):
        (grad,) = torch.autograd.grad(loss(call(*operands)), features, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), weight)

    expected = penalty_grad(lambda y: (y * y.detach().sign()).mean())
    assert expected[0].any()
    torch.testing.assert_close(penalty_grad(lambda y: torch.nn.functional.l1_loss(y, torch.zeros_like(y))), expected)
