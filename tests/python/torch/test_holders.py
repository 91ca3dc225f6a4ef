"""PyTorch's tools find the features of a `SparseTensor`, and of the adapters' tensors."""

import copy
import io
import pickle

import pytest
import torch
from torch.distributed.utils import _apply_to_tensors
from torch.utils import _pytree
from torch.utils.data import DataLoader, default_convert

import tapconv
from compat_support import BATCH, make_input
from tapconv import SparseTensor, nn
from tapconv import functional as F
from tapconv.compat import mx_driving
from tapconv.compat.spconv import pytorch as spconv

LIBRARIES = {
    "native": (SparseTensor, nn.SubmanifoldConv3d, nn.Sequential),
    "spconv": (spconv.SparseConvTensor, spconv.SubMConv3d, spconv.SparseSequential),
    "mx_driving": (mx_driving.SparseConvTensor, mx_driving.SubMConv3d, mx_driving.SparseSequential),
}
every_library = pytest.mark.parametrize("library", LIBRARIES)


def tensor(device, library="native", rows=120):
    features, coords, grid = make_input(device, 4)
    return LIBRARIES[library][0](features[:rows].double(), coords[:rows], grid, BATCH)


def network(device, library):
    _, conv, sequential = LIBRARIES[library]
    return sequential(conv(4, 5, 3), torch.nn.Tanh(), conv(5, 2, 3)).to(device, torch.float64)


def sites(x):
    return (x if isinstance(x, SparseTensor) else x._native()).sites


@every_library
@pytest.mark.parametrize("walk", [_apply_to_tensors, lambda fn, tree: _pytree.tree_map_only(torch.Tensor, fn, tree)])
def test_a_rebuilt_tensor_shares_its_sites(library, walk, device):
    x = tensor(device, library)
    y = walk(lambda values: values * 2, {"x": [x]})["x"][0]
    assert type(y) is type(x) and sites(y) is sites(x)
    assert torch.equal(y.features, x.features * 2)
    moved = walk(torch.Tensor.cpu, x)
    assert torch.equal(moved.dense(), x.dense().cpu())


@every_library
def test_tensors_are_compared_and_hashed_by_identity_and_are_always_true(library):
    x, empty = tensor("cpu", library), tensor("cpu", library, rows=0)
    assert x != copy.copy(x) and len({x, x, copy.copy(x)}) == 2
    assert x and empty and default_convert(x) is x


@every_library
@pytest.mark.parametrize("rows", [0, 120])
def test_full_backward_hooks_see_and_replace_the_gradients(library, rows, device):
    model, x, seen = network(device, library), tensor(device, library, rows), []
    x.features.requires_grad_()
    grad = torch.randn(rows, 2, dtype=torch.float64, device=device)

    def input_grad():
        return torch.autograd.grad(model(x).features, x.features, grad)[0]

    expected = input_grad()
    handles = [
        model.register_full_backward_hook(lambda _, inputs, outputs: seen.append((inputs, outputs))),
        model[0].register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 2,)),
        model[2].register_full_backward_pre_hook(lambda _, outputs: (outputs[0] * 4,)),
    ]
    torch.testing.assert_close(input_grad(), expected * 8)
    torch.testing.assert_close(seen, [((expected * 8,), (grad,))])
    for handle in handles:
        handle.remove()
    torch.testing.assert_close(input_grad(), expected)
    assert len(seen) == 1 and not model._forward_hooks


def test_a_hook_for_all_modules_fires(device):
    model, x, seen = network(device, "native"), tensor(device), []
    x.features.requires_grad_()
    with torch.nn.modules.module.register_module_full_backward_hook(lambda layer, *_: seen.append(layer)):
        model(x).features.sum().backward()
    assert seen == [*model[::-1], model]


def test_a_forward_pre_hook_may_return_the_tensor(device):
    model, x = network(device, "native"), tensor(device)
    expected = model(x + x).features
    model.register_forward_pre_hook(lambda _, args: args[0] + args[0])
    assert torch.equal(model(x).features, expected)


class Wrapper(torch.nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        return self.layers(x)


@every_library
def test_torchinfo_summarises_a_model(library, device):
    torchinfo = pytest.importorskip("torchinfo")
    model = Wrapper(network(device, library))
    summary = torchinfo.summary(model, input_data=[tensor(device, library)], verbose=0)
    assert summary.total_params == sum(parameter.numel() for parameter in model.parameters())
    assert [layer.output_size for layer in summary.summary_list] == [[120, width] for width in (2, 2, 5, 5, 2)]
    assert "[120, 5]" in str(summary)


@every_library
@pytest.mark.skipif(not torch.cuda.is_available(), reason="pinning needs a GPU")
def test_a_data_loader_pins(library):
    x = tensor("cpu", library)
    (batch,) = DataLoader([{"x": x}], batch_size=None, pin_memory=True)
    pinned = batch["x"]
    assert pinned.features.is_pinned() and torch.equal(pinned.dense(), x.dense())
    assert (pinned.sites._grid_coords if library == "native" else pinned.indices).is_pinned()
    if library == "native":
        for moved in pinned.cuda(non_blocking=True), pinned.to("cuda", non_blocking=True):
            assert moved.device.type == "cuda" and torch.equal(moved.cpu().dense(), x.dense())


@every_library
@torch.no_grad()
def test_the_weights_only_loader_reads_a_tensor(library, device):
    x, file = tensor(device, library), io.BytesIO()
    if library != "native":
        x = LIBRARIES[library][1](4, 4, 3, indice_key="key").to(device, torch.float64)(x)
    torch.save(x, file)
    file.seek(0)
    loaded, model = torch.load(file, weights_only=True), network(device, library)
    assert type(loaded) is type(x) and torch.equal(model(loaded).dense(), model(x).dense())
    assert torch.equal(pickle.loads(pickle.dumps(x)).dense(), x.dense())


def test_what_a_tensor_has(device):
    x = tensor(device)
    x.features.requires_grad_()
    assert (x.device, x.dtype, x.shape, len(x)) == (x.features.device, torch.float64, (120, 4), 120)
    for y, dtype in (x.half(), torch.float16), (x.float(), torch.float32), (x.detach(), torch.float64):
        assert y.dtype is dtype and y.sites is x.sites and torch.equal(y.features.double(), x.features)
    assert x.float().features.requires_grad and not x.detach().features.requires_grad
    assert x.cpu().coords.is_cpu and torch.equal(x.cpu().dense(), x.dense().cpu())


def test_sums(device):
    x = tensor(device)
    part = F.prune(x, x.coords[:, 1] > 1)
    assert (x + x).sites is x.sites and 0 < len(part) < len(x)
    assert torch.equal(sum([part, x, x]).dense(), part.dense() + 2 * x.dense())
    for other in 1, 0.5, x.features:
        with pytest.raises(TypeError, match="with_features"):
            x + other
        with pytest.raises(TypeError, match="with_features"):
            other + x


@pytest.mark.skipif(torch.__version__ < "2.11", reason="older tracers cannot follow the sparse layers")
def test_one_graph_takes_and_returns_tensors_of_any_length(device):
    layer, graphs = nn.SubmanifoldConv3d(4, 4, 3).to(device), []

    def step(x):
        x = x.float()
        y = sum([layer(x), x]) + x.detach()
        return y.with_features(y.features / len(y) * y.shape[1])

    torch.compiler.reset()
    compiled = torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True)
    for rows in 120, 77:
        x = tensor(device, rows=rows)
        y = compiled(x)
        assert y.sites is x.sites
        torch.testing.assert_close(y.features, step(x).features)
    assert len(graphs) == 1


def test_an_open_grid(device):
    coords = torch.tensor([[0, -3, 2], [0, 4, -1]], device=device)
    x = tapconv.SparseTensor(torch.ones(2, 1, device=device), coords)
    assert x.coords.tolist() == coords.tolist() and x.origin == x.sites.origin
    assert x.dense()[0, 0, -3 - x.origin[0], 2 - x.origin[1]] == 1
