"""Derivatives of every order, and autocast."""

import contextlib
import itertools
import weakref
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad

from problems import PRECISIONS, Case, Operands, Problem, assert_same_bits, cases, differentiate, problem
from tapconv import _core


def leaves(instance, wanted=(True, True, True)):
    return [operand.clone().requires_grad_(flag) for operand, flag in zip(instance.operands, wanted, strict=False)]


@pytest.mark.parametrize("frozen_weight", [False, True])
@cases(
    Case(5, 2, 3, (3, 1, 3)),
    Case(9, 2, 2, (3, 3), distinct=6),
    Case(5, 2, 2, (3,), groups=2),
    Case(7, 2, 3, (2, 2), distinct=5, stride=(2, 1)),
    Case(5, 4, 2, (3,), groups=2, stride=2, transposed=True, onto=4, onto_repeats=2),
)
def test_first_and_second_derivatives(case, frozen_weight, device):
    instance = Problem(case, device, torch.float64)
    inputs = leaves(instance, (True, not frozen_weight, True))
    assert torch.autograd.gradcheck(instance.convolve, inputs)
    assert torch.autograd.gradgradcheck(instance.convolve, inputs)


@pytest.mark.parametrize("wanted", [*itertools.product([False, True], repeat=3)][1:], ids=str)
@cases(Case(200, 4, 6), Case(200, 4, 6, stride=2))
def test_only_wanted_gradients_are_computed_and_in_one_call(case, wanted, device):
    instance = problem(case, device, None)
    inputs = leaves(instance, wanted)
    output = instance.convolve(*inputs)
    with mock.patch("tapconv._ops.conv._core", wraps=_core) as spy:
        output.backward(instance.operands.output_grad)
    [(name, arguments, _)] = spy.method_calls
    assert (name, *(grad is not None for grad in _core.conv_grads(*arguments))) == ("conv_grads", *wanted)
    for leaf, expected in itertools.compress(zip(inputs, instance.expected[1:], strict=True), wanted):
        assert torch.equal(leaf.grad.double(), expected)


def test_frozen_weight_does_not_keep_the_features(device):
    instance = problem(Case(200, 4, 6), device, None)
    leaf, weight, bias = leaves(instance, (True, False, False))
    features = leaf + 0
    memory = weakref.ref(features.untyped_storage())
    output = instance.convolve(features, weight, bias)
    del features
    assert output.requires_grad
    assert memory() is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_recorded_in_inference(mode, device):
    instance = problem(Case(200, 4, 6), device, None)
    inputs = leaves(instance)
    with mode():
        output = instance.convolve(*inputs)
    assert not output.requires_grad
    assert torch.equal(output.double(), instance.expected.output)


def test_gradient_of_a_sum_which_has_stride_zero(device):
    instance = problem(Case(200, 4, 6), device, None)
    inputs = leaves(instance)
    instance.convolve(*inputs).sum().backward()
    expected = instance.reference(instance.operands._replace(output_grad=torch.ones(200, 6, device=device)))
    for leaf, gradient in zip(inputs, expected[1:], strict=True):
        assert torch.equal(leaf.grad.double(), gradient)


def test_changing_an_operand_before_backward_is_caught(device):
    instance = problem(Case(200, 4, 6), device, None)
    features, weight, bias = leaves(instance)
    output = instance.convolve(features, weight, bias)
    weight.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_forward_mode_is_refused_rather_than_dropped():
    instance = problem(Case(200, 4, 6), "cpu", None)
    features, weight, bias, _ = instance.operands
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        instance.convolve(torch._make_dual(features, features.clone(), 0), weight, bias)


@pytest.mark.parametrize("features_dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@cases(Case(3000, 16, 32), Case(3000, 16, 32, stride=2), Case(3000, 16, 16, groups=16), Case(3000, 16, 32, groups=2))
def test_autocast_computes_in_16_bits_and_keeps_parameter_gradients_in_32(case, precision, features_dtype, device):
    instance = problem(case, device, None)
    dtype = PRECISIONS[precision]
    operands = instance.operands._replace(features=instance.operands.features.to(features_dtype))
    convolve = torch.autocast(device, dtype)(instance.convolve)
    output, input_grad, weight_grad, bias_grad = instance.expected
    expected = output.to(dtype), input_grad.to(dtype).to(features_dtype), weight_grad.float(), bias_grad.float()
    assert_same_bits(differentiate(convolve, operands), expected)
    with torch.no_grad():
        assert torch.equal(convolve(*operands[:3]), expected[0])


def test_autocast_sums_do_not_overflow(device):
    instance = problem(Case(100_000, 8, 8), device, None)
    ones = Operands(*map(torch.ones_like, instance.operands))
    results = differentiate(torch.autocast(device, torch.float16)(instance.convolve), ones)
    assert results.weight_grad[:, 1, 1, 1].eq(100_000).all()
    assert results.bias_grad.eq(100_000).all()


def test_autocast_with_parameters_of_the_other_16_bit_type(device):
    instance = problem(Case(200, 4, 6), device, None)
    operands = Operands(*(operand.bfloat16() for operand in instance.operands))
    results = differentiate(torch.autocast(device, torch.float16)(instance.convolve), operands)
    assert_same_bits(results, [instance.expected.output.half(), *(grad.bfloat16() for grad in instance.expected[1:])])


def test_autocast_leaves_float64_alone(device):
    instance = problem(Case(200, 4, 6), device, torch.float64)
    features, weight, bias, _ = instance.operands
    with torch.autocast(device, torch.bfloat16):
        instance.check(instance.solve("fp64"), "fp64")
        with pytest.raises(ValueError, match=r"weight is torch\.float64"):
            instance.convolve(features.float(), weight, bias)


def test_gradient_penalty_under_autocast(device):
    instance = problem(Case(20, 2, 2, (3,)), device, None)  # So small that float16 holds every value.

    def penalty_gradients(precision):
        inputs = leaves(instance)
        with precision:
            output = instance.convolve(*inputs)
        gradients = torch.autograd.grad(output.float().square().sum() / 2, inputs, create_graph=True)
        return torch.autograd.grad(sum(gradient.sum() for gradient in gradients), inputs)

    actual = penalty_gradients(torch.autocast(device, torch.float16))
    torch.testing.assert_close(actual, penalty_gradients(contextlib.nullcontext()), rtol=0, atol=0)
