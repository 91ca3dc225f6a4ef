"""The adapters follow coordinates that are changed in place, in eager calls and under `torch.compile`."""

import copy

import pytest
import torch

from compat_support import BATCH, assert_equal, dense_conv, integers, make_input, read, to_dense, with_integers
from tapconv.compat import mx_driving
from tapconv.compat.flex_gemm.ops import spconv as flex_gemm
from tapconv.compat.spconv import pytorch as spconv
from twins import needs_compile


def flip(coords, grid):
    coords[:, 1] = grid[0] - 1 - coords[:, 1]


def expected(features, coords, grid, weight):
    return read(dense_conv(to_dense(features, coords, grid), weight, padding=1), coords)


@pytest.mark.parametrize("key", [None, "key"])
@pytest.mark.parametrize("change", ["in place", "assigned", "then copied", "data"])
def test_a_submanifold_layer_sees_changed_indices(key, change, device):
    if change == "data" and device != "cpu":
        pytest.skip("only a CPU is searched for changes that PyTorch does not count")
    layer = with_integers(spconv.SubMConv3d(3, 3, 3, bias=False, indice_key=key), device)
    with torch.no_grad():
        x = layer(spconv.SparseConvTensor(*make_input(device), BATCH))
    if change == "assigned":
        x.indices = x.indices.clone()
    flip(x.indices.data if change == "data" else x.indices, x.spatial_shape)
    y = layer(copy.deepcopy(x) if change == "then copied" else x)
    assert torch.equal(y.indices, x.indices)
    assert_equal(y.features, expected(x.features, x.indices, x.spatial_shape, layer.weight))


@pytest.mark.parametrize("strided", [False, True])
def test_a_flex_gemm_cache_is_replaced_when_its_coordinates_change(strided, device):
    (features, coords, grid), weight = make_input(device), integers(3, 3, 3, 3, 3).to(device)

    def convolve(cache):
        operands = features, coords, (BATCH, 3, *grid), weight, None, cache
        if strided:
            return flex_gemm.sparse_conv3d(*operands, out_coords=coords, padding=1)[::2]
        return flex_gemm.sparse_submanifold_conv3d(*operands)

    _, cache = convolve(None)
    assert convolve(cache)[1] is cache
    flip(coords, grid)
    assert_equal(convolve(cache)[0], expected(features, coords, grid, weight))


@pytest.mark.skipif(torch.__version__ < "2.11", reason="older tracers cannot follow the sparse layers")
@pytest.mark.parametrize("library", [spconv, mx_driving], ids=["spconv", "mx_driving"])
def test_a_compiled_model_gives_the_eager_results(library, device):
    stem = library.SubMConv3d(3, 4, 3, indice_key="a")
    rest = library.SparseSequential(
        *(torch.nn.BatchNorm1d(4), torch.nn.ReLU(), library.SubMConv3d(4, 4, 3, indice_key="a")),
        *(library.SparseConv3d(4, 4, 2, 2, indice_key="b"), library.SubMConv3d(4, 4, 1)),
        library.SparseInverseConv3d(4, 4, 2, indice_key="b"),
        *([spconv.SparseMaxPool3d(2)] if library is spconv else []),
    )
    parameters = list(torch.nn.ModuleList([stem, rest]).to(device, torch.float64).parameters())

    def model(features, coords, grid):
        x = stem(library.SparseConvTensor(features, coords, grid, BATCH))
        flip(x.indices, grid)
        return rest(x.replace_feature(x.features.tanh())).dense()

    def results(call, features, coords, grid):
        output = call(features.double(), coords.clone(), grid)
        return output, torch.autograd.grad(output.square().sum(), parameters)

    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager")
    for rows in 120, 90:
        operands = make_input(device, rows=rows)
        torch.testing.assert_close(results(compiled, *operands), results(model, *operands))


@needs_compile
@pytest.mark.parametrize("library", [spconv, mx_driving])
@pytest.mark.parametrize("layer", ["SubMConv3d", "SparseConv3d"])
def test_torch_export_is_refused_by_name(layer, library):
    features, coords, grid = make_input("cpu")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = getattr(library, layer)(features.shape[1], 4, 3)

        def forward(self, features, coords):
            return self.conv(library.SparseConvTensor(features, coords, grid, BATCH)).features

    model = Model().to(features.dtype)
    expected = model(features, coords)
    with pytest.raises(NotImplementedError, match=r"Use tapconv\.export"):
        torch.export.export(model, (features, coords))
    assert torch.equal(model(features, coords), expected)
