"""Coordinates that are changed in place in inference mode, where PyTorch counts no versions."""

import copy
import weakref

import pytest
import torch

import lattice
from compat_support import BATCH, assert_equal, dense_conv, integers, make_input, read, to_dense, with_integers
from tapconv.compat import MinkowskiEngine as ME
from tapconv.compat import flex_gemm, torchsparse1, torchsparse2
from tapconv.compat._torchsparse import tensor
from tapconv.compat.flex_gemm.ops import spconv as flex_spconv

TAPS = [offset[::-1] for offset in lattice.box(*[(-1, 0, 1)] * 3)]
in_torchsparse = pytest.mark.parametrize("library", [torchsparse1, torchsparse2], ids=["1", "2"])
# PyTorch cannot swap a tensor that has a weak reference.
held_or_not = pytest.mark.parametrize("hold", [id, weakref.ref], ids=["free", "held"])


def scan(device, library=None):
    coords = lattice.signed_sites(200, low=0, high=8).to(device)
    return integers(len(coords), 3).to(device), coords.roll(-1, 1) if library is torchsparse1 else coords


def assert_convolves(layer, x, library):
    cells = x.C.roll(1, 1).cpu() // torch.tensor([1, *x.s]) if library is torchsparse1 else x.C
    assert_equal(layer(x).F, lattice.convolved(x.F, lattice.neighbours(cells, cells, TAPS), layer.kernel))


@in_torchsparse
@held_or_not
@pytest.mark.parametrize("whose", ["input", "output", "strided output", "deep copy"])
def test_torchsparse_follows_them(library, hold, whose, device):
    layer = with_integers(library.nn.Conv3d(3, 3), device)
    first = with_integers(library.nn.Conv3d(3, 3, 2, 2), device) if whose == "strided output" else layer
    with torch.inference_mode():
        features, coords = scan(device, library)
        _held, x = hold(coords), library.SparseTensor(features, coords)
        y = first(x)
        x = x if whose == "input" else copy.deepcopy(y) if whose == "deep copy" else y
        assert_convolves(layer, x, library)
        x.C[:, 1] *= 2
        assert_convolves(layer, x, library)


@in_torchsparse
def test_torchsparse_follows_the_callers_tensor_and_reads_it_once(library, device, monkeypatch):
    made, sites = [], tensor.Sites
    monkeypatch.setattr(tensor, "Sites", lambda coords: made.append(coords) or sites(coords))
    layer = with_integers(library.nn.Conv3d(3, 3), device)
    with torch.inference_mode():
        features, coords = scan(device, library)
        coords = torch.cat([coords, coords], dim=1)[:, 4:]
        x, before = library.SparseTensor(features, coords), (coords.data_ptr(), coords.tolist())
        for _ in range(2):
            x = x + layer(library.nn.ReLU()(x))
        assert len(made) == 1 and x.C is coords and (coords.data_ptr(), coords.tolist()) == before
        x.F = features
        coords[:, 1] *= 2
        assert_convolves(layer, x, library)


def test_minkowskis_sites_do_not_move(device):
    layer = with_integers(ME.MinkowskiConvolution(3, 3, 3, dimension=3), device)
    with torch.inference_mode():
        features, coords = scan(device)
        x, table = ME.SparseTensor(features, coords), lattice.neighbours(coords, coords, TAPS)
        before = coords.clone()
        coords[:, 1] *= 2
        x.C[:, 2] *= 2
        y = layer(x)
        assert torch.equal(y.C, before)
        assert_equal(y.F, lattice.convolved(features, table, layer.kernel))


@held_or_not
@pytest.mark.parametrize("strided", [False, True])
def test_flex_gemm_replaces_or_refuses_its_cache(hold, strided, device):
    with torch.inference_mode():
        (features, coords, grid), weight = make_input(device), integers(3, 3, 3, 3, 3).to(device)
        _held, operands = hold(coords), (features, coords, (BATCH, 3, *grid), weight)

        def convolve(cache):
            if strided:
                return flex_spconv.sparse_conv3d(*operands, None, cache, out_coords=coords, padding=1)[::2]
            return flex_spconv.sparse_submanifold_conv3d(*operands, None, cache)

        cache, neighbors = convolve(None)[1], flex_gemm.submanifold_conv3d(*operands)[1]
        assert convolve(cache)[1] is cache
        neighbors.assert_match(input_coords=coords)
        coords[:, 1] = grid[0] - 1 - coords[:, 1]
        assert_equal(convolve(cache)[0], read(dense_conv(to_dense(features, coords, grid), weight, padding=1), coords))
        with pytest.raises(AssertionError, match="changed in place"):
            flex_gemm.submanifold_conv3d(*operands, neighbor_cache=neighbors)
