"""FlexGEMM's layers, and the operations that return a `NeighborCache`."""

import pytest
import torch

import lattice
from compat_support import BATCH, assert_equal, dense_conv, make_input, reached, read, to_dense
from lattice import assert_close_with_gradients, leaf
from tapconv.compat import flex_gemm
from tapconv.compat.flex_gemm import config, nn


@pytest.fixture(params=[None, "channels_last"])
def shaped(request, monkeypatch):
    """Makes a shape in each layout."""
    monkeypatch.setattr(config, "SHAPE_LAYOUT", request.param)
    return lambda channels, grid: torch.Size([BATCH, *grid, channels] if request.param else [BATCH, channels, *grid])


def make(device, channels=3, dimensions=3):
    _, coords, grid = make_input(device, dimensions=dimensions)
    return leaf(len(coords), channels, device=device), coords, grid


def matrices(weight):
    return weight.flatten(1, -2).permute(1, 2, 0)


@pytest.mark.parametrize(("kernel", "taps"), [(3, (-2, 0, 2)), (2, (0, 2))])
def test_submanifold_layers_share_a_cache(device, shaped, kernel, taps):
    feats, coords, grid = make(device)
    layer = nn.SubmanifoldConv3d(3, 4, kernel, dilation=2).to(device, torch.float64)
    _, cache = layer(feats, coords, shaped(3, grid))
    output, same = layer(feats, coords, neighbor_cache=cache)
    table = lattice.neighbours(coords, coords, lattice.box(taps, taps, taps))
    assert same is cache
    assert_equal(cache.fwd_map, table)
    expected = lattice.convolved(feats, table, matrices(layer.weight), layer.bias)
    assert_close_with_gradients(output, expected, [feats, *layer.parameters()])


@pytest.mark.parametrize("transposed", [False, True])
def test_strided_layers_are_dense_ones_and_their_cache_goes_back(device, shaped, transposed):
    feats, coords, grid = make(device)
    kinds = (nn.SparseConv3d, nn.SparseConvTranspose3d)[:: -1 if transposed else 1]
    geometry = {"stride": (2, 1, 2), "padding": (1, 0, 2), "dilation": (1, 2, 1)}
    there, back = (kind(3, 3, (3, 2, 4), **geometry).to(device, torch.float64) for kind in kinds)
    output, output_coords, shape, cache = there(feats, coords, shaped(3, grid))
    dense = dense_conv(to_dense(feats, coords, grid), there.weight, there.bias, transposed, **geometry)
    assert shape == shaped(3, dense.shape[2:]) and cache.is_transposed == transposed
    assert_equal(output_coords, reached(coords, grid, (3, 2, 4), transposed=transposed, **geometry))
    assert_close_with_gradients(output, read(dense, output_coords), [feats, *there.parameters()])

    offsets = lattice.box((-1, 0, 1), (0, 2), (-2, -1, 0, 1))
    if transposed:
        table = lattice.neighbours(output_coords, lattice.scaled(coords.cpu(), (2, 1, 2)), offsets)
    else:
        table = lattice.neighbours(lattice.scaled(output_coords.cpu(), (2, 1, 2)), coords, lattice.negated(offsets))
    assert_equal(cache.bwd_map, table)
    expected = lattice.convolved(output, table, matrices(back.weight), back.bias)
    for target in {"neighbor_cache": cache.T}, {"output_coords": coords, "output_shape": shaped(3, grid)}:
        returned, returned_coords, returned_shape, _ = back(output, output_coords, shape, **target)
        assert returned_coords is coords and returned_shape == shaped(3, grid)
        assert_close_with_gradients(returned, expected, [feats, *back.parameters()])


@pytest.mark.parametrize("transposed", [False, True])
def test_kernels_of_offsets(device, transposed):
    feats, coords, grid = make(device, dimensions=2)
    weight, deltas = leaf(4, 3, 3, device=device), torch.tensor([[0, 0], [2, -1], [-1, 0]], device=device)
    convolve = flex_gemm.sparse_conv_transpose2d if transposed else flex_gemm.sparse_conv2d
    output, sites, shape, _ = convolve(
        feats, coords, (BATCH, 3, *grid), weight, None, kernel_delta=deltas, stride=2, offset=(0, 1)
    )
    assert shape == (BATCH, 4, *(extent * 2 if transposed else extent // 2 for extent in grid))
    cells, offsets = torch.ones(BATCH, *shape[2:]).nonzero(), [(0, 1), (2, 0), (-1, 1)]
    if transposed:
        table = lattice.neighbours(lattice.scaled(coords.cpu(), (2, 2)), cells, lattice.negated(offsets))
    else:
        table = lattice.neighbours(coords, lattice.scaled(cells, (2, 2)), offsets)
    is_reached = (table >= 0).any(1)
    assert_equal(sites, cells[is_reached])
    assert_close_with_gradients(output, lattice.convolved(feats, table[is_reached], matrices(weight)), [feats, weight])


@pytest.mark.parametrize("columns", [0, 2])
def test_any_number_of_batch_columns(device, columns):
    coords = lattice.signed_sites(dimensions=columns + 2, low=0, samples=1)[:, 1:].to(device)
    feats = leaf(len(coords), 3, device=device)
    output, sites, _, _ = flex_gemm.sparse_pool2d(feats, coords, (*[5] * columns, 3, 6, 6), 2, reduce="sum")
    fine, stride = torch.nn.functional.pad(coords.cpu(), (1, 0)), (*[1] * columns, 2, 2)
    coarse = lattice.floored(fine, stride)
    table = lattice.neighbours(fine, lattice.scaled(coarse, stride), lattice.box(*map(range, stride)))
    assert_equal(sites, coarse[:, 1:])
    assert_close_with_gradients(output, lattice.pooled(feats, table, "sum"), [feats])


@pytest.mark.parametrize("reduction", ["sum", "mean", "max", "min", "prod"])
def test_submanifold_pooling(device, reduction):
    feats, coords, grid = make(device)
    table = lattice.neighbours(coords, coords, lattice.box(*[(-1, 0, 1)] * 3))
    if reduction == "prod":
        expected = lattice.rows_at(feats, table, 1.0).prod(1)
    elif reduction == "min":
        expected = lattice.rows_at(feats, table, torch.inf).amin(1)
    else:
        expected = lattice.pooled(feats, table, reduction)
    shared = flex_gemm.build_neighbor_cache(
        coords, submanifold=True, kernel_size=(3, 3, 3), input_shape=(BATCH, 3, *grid)
    )
    for cache in None, shared:
        assert_close_with_gradients(nn.SubmanifoldPool3d(3, reduction)(feats, coords, cache)[0], expected, [feats])


def test_pooling_onto_a_larger_grid_and_upsampling_back(device, shaped):
    feats, coords, grid = make(device)
    halved = shaped(3, [(extent + 1) // 2 for extent in grid])
    pooled, sites, shape, cache = nn.SparsePool3d(2)(feats, coords, shaped(3, grid), output_shape=halved)
    assert shape == halved
    assert_equal(sites, lattice.floored(coords.cpu(), (2, 2, 2)))
    output, *_ = nn.SparseUpsample3d(2)(pooled, sites, shape, output_coords=coords, neighbor_cache=cache.T)
    cells = coords.cpu() // torch.tensor([1, 2, 2, 2])
    together = (cells[:, None] == cells).all(2).double()
    assert_close_with_gradients(output, together @ feats.cpu() / together.sum(1, keepdim=True), [feats])


def test_pixel_shuffles(device, shaped):
    feats, coords, grid = make(device, channels=12, dimensions=2)
    output, sites, shape, cache = nn.SparsePixelShuffle2d(2)(feats, coords, shaped(12, grid))
    dense = torch.pixel_shuffle(to_dense(feats.unflatten(1, (4, 3)).transpose(1, 2).flatten(1), coords, grid), 2)
    assert shape == shaped(3, dense.shape[2:]) and len(sites) == 4 * len(coords)
    assert_close_with_gradients(output, read(dense, sites), [feats])
    assert_equal(flex_gemm.sparse_to_dense(output, sites, shape), dense.movedim(1, -1 if config.SHAPE_LAYOUT else 1))
    assert_equal(nn.SparsePixelUnshuffle((2, 2))(output, sites, shape, neighbor_cache=cache.T)[0], feats)


def test_misuse_is_named(device):
    feats, coords, grid = make(device, channels=16)
    layer, shape = nn.SparseConv3d(16, 4, 2, 2).to(device, torch.float64), (BATCH, 16, *grid)
    cache = layer(feats, coords, shape)[3]
    with pytest.raises(AssertionError, match="other input_coords"):
        layer(feats, coords.clone(), shape, neighbor_cache=cache)
    with pytest.raises(AssertionError, match="other direction"):
        flex_gemm.sparse_upsample3d(feats, coords, shape, 2, neighbor_cache=cache)
    with pytest.raises(ValueError, match="made for a kernel of"):
        flex_gemm.sparse_conv(feats, coords, shape, feats.new_ones(4, 1, 2, 4, 16), None, neighbor_cache=cache)
    with pytest.raises(ValueError, match=r"outside the grid.*TAPCONV_FLEX_GEMM_SHAPE"):
        layer(feats, coords, (BATCH, *grid, 1))
    with pytest.warns(UserWarning, match="seems to have its channels last"):
        layer(feats, coords, (BATCH, 40, 40, 40, 16))
    with pytest.raises(NotImplementedError, match="only by nearest"):
        nn.SparseUpsample3d(2, "bilinear")(feats, coords, shape)
    coords[0, 1] = 0
    with pytest.raises(AssertionError, match="changed in place"):
        layer(feats, coords, shape, neighbor_cache=cache)
