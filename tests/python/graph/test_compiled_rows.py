"""What `tapconv.compile` makes of PyTorch's own operations on rows of features."""

import copy
from unittest import mock

import pytest
import torch
from torch.nn import functional as F

import tapconv
from tapconv import _core
from twins import assert_close, needs_compile, step, twins

pytestmark = needs_compile


class Feedforward(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(8, 1032), torch.nn.Linear(1032, 8)

    def forward(self, x):
        return self.down(F.silu(self.up(x))) + x


@torch.no_grad()
def test_only_narrow_linear_layers_are_fused(device, monkeypatch):
    monkeypatch.setattr("tapconv._ops.rows.FEWEST_VALUES", 0)
    model, x = Feedforward().to(device, torch.float16), torch.randn(100, 8).to(device, torch.float16)
    compiled, expected = tapconv.compile(model), copy.deepcopy(model).double()(x.double())
    torch.testing.assert_close(compiled(x).double(), expected, rtol=2e-3, atol=2e-3)
    with mock.patch.object(_core, "conv", wraps=_core.conv) as spy:
        compiled(x)
    assert [call.args[2].shape for call in spy.call_args_list] == [(1032, 1, 8)]
    assert "up: linear + silu if it has a large result and up to 1024 input channels" in tapconv.explain(compiled)


class Shortcut(torch.nn.Module):
    def __init__(self, join):
        super().__init__()
        self.join, self.norm = join, torch.nn.BatchNorm1d(6, dtype=torch.float64)

    def forward(self, x):
        return self.join(x[:, 1:3], x.sin(), self.norm)


def overwrite_between(narrow, wide, _):
    narrow = narrow.clone()
    repeated = narrow.repeat_interleave(3, 1)
    narrow.zero_()
    return wide + repeated


JOINS = {
    "after": (lambda narrow, wide, _: wide + narrow.repeat_interleave(3, dim=1), "repeated channels + residual"),
    "in_place": (lambda narrow, wide, _: torch.repeat_interleave(narrow, 3, -1).add_(wide), "repeated channels"),
    "named": (lambda narrow, wide, _: wide + narrow.repeat_interleave(repeats=3, dim=1), "repeated channels"),
    "both": (lambda narrow, wide, _: narrow.repeat_interleave(3, 1) + wide[:, :3].repeat_interleave(2, 1), "repeated"),
    "norm": (lambda narrow, wide, norm: (narrow.repeat_interleave(3, 1) + norm(wide)).relu(), "norm + residual + relu"),
    "broadcast": (lambda narrow, wide, _: wide[:1] + narrow.repeat_interleave(3, 1), None),
    "cast": (lambda narrow, wide, _: wide + narrow.float().repeat_interleave(3, 1), None),
    "overwritten": (overwrite_between, None),
}


@pytest.mark.parametrize(("join", "words"), JOINS.values(), ids=JOINS)
def test_repeated_channels_give_the_eager_results(join, words, device):
    eager, compiled = twins(Shortcut(join).to(device))
    x = torch.randn(50, 6, dtype=torch.float64, device=device)
    assert_close(step(compiled, x), step(eager, x))
    assert "repeated channels" not in tapconv.explain(compiled)
    with torch.no_grad():
        for rows in 50, 7, 0:
            assert_close(compiled.eval()(x[:rows]), eager.eval()(x[:rows]))
            if rows == 50:
                report = tapconv.explain(compiled).partition("# Inference")[2]
    assert words in report if words else "repeated channels" not in report


@pytest.mark.parametrize(
    "join",
    [
        lambda narrow, wide, _: wide.T.contiguous().T + narrow.repeat_interleave(3, 1),
        lambda _, wide, norm: (wide.T.contiguous().T + norm(wide)).relu(),
        lambda _, wide, norm: norm(wide.T.contiguous().T).relu(),
    ],
    ids=["repeated", "residual", "norm"],
)
@torch.no_grad()
def test_a_transposed_operand_gives_the_eager_layout(join, device):
    x = torch.randn(50, 6, dtype=torch.float64, device=device)
    expected, actual = (network(x) for network in twins(Shortcut(join).to(device)))
    torch.testing.assert_close(actual, expected, check_stride=True)


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return 2 * result if function is F.relu else result


@pytest.mark.parametrize("is_given", [True, False], ids=["given", "made"])
def test_a_subclass_of_tensor_sees_every_operation(is_given, device):
    def join(_, wide, norm):
        return F.relu(norm(F.relu(wide if is_given else wide.as_subclass(Doubling))))

    eager, compiled = twins(Shortcut(join).to(device))
    x = torch.randn(50, 6, dtype=torch.float64, device=device)
    x = x.as_subclass(Doubling) if is_given else x
    actual = compiled(x)
    assert type(actual) is Doubling
    assert_close(actual, eager(x))
