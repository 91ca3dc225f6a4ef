"""Checkpoints of MinkowskiEngine and torchsparse, moved to `tapconv.nn` and back."""

import functools

import pytest
import torch

import lattice
from tapconv import SparseTensor, compat, nn
from tapconv.compat import MinkowskiEngine as ME
from tapconv.compat import torchsparse1, torchsparse2


def theirs(layout):
    shapes = [(3, 4, (3, 1, 3), 1), (4, 4, 1, 1), (4, 5, 2, 2)]
    if layout == "minkowski":
        convs = [ME.MinkowskiConvolution(*shape, bias=True, dimension=3) for shape in shapes]
        return torch.nn.Sequential(*convs, ME.MinkowskiBatchNorm(5))
    library = torchsparse1 if layout == "torchsparse1" else torchsparse2
    return torch.nn.Sequential(*(library.nn.Conv3d(*shape, bias=True) for shape in shapes), library.nn.BatchNorm(5))


@pytest.mark.parametrize("layout", ["minkowski", "torchsparse1", "torchsparse2"])
def test_a_converted_model_gives_the_same_features(device, layout):
    source = theirs(layout).to(device, torch.float64)
    for parameter in source.parameters():
        torch.nn.init.normal_(parameter)
    convs = nn.SubmanifoldConv3d(3, 4, (3, 1, 3)), nn.SubmanifoldConv3d(4, 4, 1), nn.SparseConv3d(4, 5, 2, 2)
    model = nn.Sequential(*convs, nn.BatchNorm(5)).to(device, torch.float64)
    model.load_state_dict(compat.convert_checkpoint(source.state_dict(), model, layout))

    coords = lattice.signed_sites(200, low=0, high=7).to(device)
    features = lattice.leaf(len(coords), 3, device=device)
    kind = {"minkowski": ME, "torchsparse1": torchsparse1, "torchsparse2": torchsparse2}[layout].SparseTensor
    expected = source(kind(features, coords.roll(-1, 1) if layout == "torchsparse1" else coords)).F
    lattice.assert_close_with_gradients(model(SparseTensor(features, coords)).features, expected, [features])
    returned = compat.convert_checkpoint(model.state_dict(), model, "tapconv", layout)
    torch.testing.assert_close(dict(returned), dict(source.state_dict()), rtol=1e-10, atol=1e-10)


def test_ports_that_would_give_other_features_are_named():
    state = {"kernel": torch.ones(27, 3, 4)}
    with pytest.raises(ValueError, match='sites="floor"'):
        compat.convert_checkpoint(state, nn.SparseConv3d(3, 4, 3, 2, 1, bias=False), "minkowski")
    with pytest.raises(ValueError, match="has the padding"):
        compat.convert_checkpoint(state, nn.SparseConv3d(3, 4, 3, 2, bias=False, sites="floor"), "minkowski")
    with pytest.raises(ValueError, match="ignores dilation"):
        compat.convert_checkpoint(state, nn.SubmanifoldConv3d(3, 4, 3, dilation=2, bias=False), "torchsparse1")
    with pytest.raises(ValueError, match="would store that layer as"):
        compat.convert_checkpoint(state, nn.SubmanifoldConv3d(4, 3, 3, bias=False), "torchsparse2")


@pytest.mark.parametrize(
    ("layout", "kernel", "stride"),
    [
        *[(layout, kernel, 1) for layout in ("minkowski", "torchsparse1", "torchsparse2") for kernel in (2, 3, 4)],
        *[(layout, *shape) for layout in ("minkowski", "torchsparse1") for shape in [(1, 2), (2, 2), (3, 2), (3, 3)]],
        ("torchsparse1", 3, (2, 2, 1)),
        ("torchsparse1", 4, 2),
    ],
)
def test_every_port_that_is_accepted_gives_the_same_sites_and_features(device, layout, kernel, stride):
    library = {"minkowski": ME, "torchsparse1": torchsparse1, "torchsparse2": torchsparse2}[layout]
    make = functools.partial(ME.MinkowskiConvolution, dimension=3) if library is ME else library.nn.Conv3d
    source = make(3, 2, kernel, stride).to(device, torch.float64)
    coords = lattice.signed_sites(200, low=0, high=7).to(device)
    features, roll = lattice.leaf(len(coords), 3, device=device), int(library is torchsparse1)
    expected = source(library.SparseTensor(features, coords.roll(-roll, 1)))
    ports = [nn.SparseConv3d(3, 2, kernel, stride, p, bias=False, sites=s) for p in range(3) for s in (None, "floor")]
    accepted = 0
    for port in ports + [nn.SubmanifoldConv3d(3, 2, kernel, bias=False)] * (stride == 1):
        try:
            state = compat.convert_checkpoint(source.state_dict(), port, layout)
        except ValueError:
            continue
        accepted += 1
        port.to(device, torch.float64).load_state_dict(state)
        y = port(SparseTensor(features, coords))
        steps = (stride,) * 3 if isinstance(stride, int) else stride
        # The sites below the batch's least coordinate, which torchsparse leaves out.
        kept = (y.coords >= 0).all(1)
        assert torch.equal(lattice.scaled(y.coords[kept].cpu(), steps), expected.C.roll(roll, 1).cpu())
        torch.testing.assert_close(y.features[kept], expected.F)
    assert bool(accepted) == ((kernel, stride) != (4, 2))
