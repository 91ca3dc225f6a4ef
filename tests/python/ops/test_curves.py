"""Z-order and Hilbert codes."""

import pytest
import torch

from problems import make_sites
from tapconv import Sites
from tapconv import functional as F

CURVES = ["z_order", "hilbert"]


@pytest.mark.parametrize("dimensions", [1, 2, 3, 4])
def test_z_order_interleaves_bits(dimensions, device):
    coords, grid = make_sites(200, dimensions)
    bits = (max(grid) - 1).bit_length()

    def interleave(sample, *position):
        digits = zip(*(f"{value:0{bits}b}" for value in position), strict=True)
        return int(f"{sample:b}" + "".join(map("".join, digits)), 2)

    assert F.encode_sites(Sites(coords.to(device), grid)).tolist() == [interleave(*row) for row in coords.tolist()]


@pytest.mark.sanitizer
@pytest.mark.parametrize(("dimensions", "bits"), [(1, 6), (2, 5), (3, 4), (4, 3)])
def test_hilbert_steps_to_a_neighbour_and_finishes_each_cube(dimensions, bits, device):
    grid = (2**bits,) * dimensions
    codes = torch.arange(2 ** (bits * dimensions), device=device)
    coords = F.decode_sites(codes, grid, "hilbert")
    assert torch.equal(F.encode_sites(Sites(coords, grid), "hilbert"), codes)
    assert coords.diff(dim=0).abs().sum(1).unique().tolist() == [1]
    for level in range(1, bits):
        cubes = (coords >> level).view(-1, 2 ** (level * dimensions), 1 + dimensions)
        assert torch.equal(cubes, cubes[:, :1].expand_as(cubes))


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize(
    "extents", [(3, 1), (2**31, 2**30), (8, 2**30, 2**29), (8, 2**20, 9, 2**20), (8, *[2**14] * 4)]
)
def test_decoding_undoes_encoding(extents, curve, device):
    coords = torch.stack([torch.randint(extent, (100,)) for extent in extents], 1).to(device)
    coords[0] = torch.tensor(extents) - 1
    codes = F.encode_sites(Sites(coords, extents[1:]), curve)
    assert torch.equal(F.decode_sites(codes, extents[1:], curve), coords.int())


@pytest.mark.parametrize("curve", CURVES)
def test_sites_outside_the_grid_and_no_sites(curve, device):
    coords = torch.tensor([[0, 4, 0], [1, 0, 0], [0, 0, -1]], device=device)
    codes = F.encode_sites(Sites(coords, (4, 4), 1, check=False), curve)
    assert codes.tolist() == [-1] * 3
    assert F.decode_sites(codes, (4, 4), curve).tolist() == [[-1] * 3] * 3
    assert F.decode_sites(F.encode_sites(Sites(coords[:0], (4, 4)), curve), (4, 4), curve).shape == (0, 3)


def test_bad_arguments(device):
    coords = torch.zeros(1, 4, dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match="need 64 bits, but the limit is 63"):
        F.encode_sites(Sites(coords, (2**21, 2, 2), 2))
    with pytest.raises(ValueError, match="curve must be z_order or hilbert, not 'peano'"):
        F.encode_sites(Sites(coords, (2, 2, 2)), "peano")
    with pytest.raises(ValueError, match="codes must be int64, not float32"):
        F.decode_sites(torch.zeros(3, device=device), (2, 2))
