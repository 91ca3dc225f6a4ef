"""Checkpoints of MinkowskiEngine and torchsparse, moved to `tapconv.nn` and back."""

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
    with pytest.warns(UserWarning, match='sites="floor"'):
        compat.convert_checkpoint(state, nn.SparseConv3d(3, 4, 3, 2, 1, bias=False), "minkowski")
    with pytest.raises(ValueError, match="has the padding"):
        compat.convert_checkpoint(state, nn.SparseConv3d(3, 4, 3, 2, bias=False, sites="floor"), "minkowski")
    with pytest.raises(ValueError, match="ignores dilation"):
        compat.convert_checkpoint(state, nn.SubmanifoldConv3d(3, 4, 3, dilation=2, bias=False), "torchsparse1")
    with pytest.raises(ValueError, match="would store that layer as"):
        compat.convert_checkpoint(state, nn.SubmanifoldConv3d(4, 3, 3, bias=False), "torchsparse2")
