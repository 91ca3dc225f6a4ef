"""Files that an earlier release wrote: each must still open, and give the results that were stored beside it."""

from pathlib import Path

import pytest
import torch

import tapconv
from samples import run_model, run_program
from tapconv import nn

FOLDER = Path(__file__).parents[1] / "released" / "9b89853"
needs_its_pytorch = pytest.mark.skipif(torch.__version__ < "2.16", reason="programs were saved by PyTorch 2.16")


@pytest.fixture
def expected():
    return torch.load(FOLDER / "expected.pt", weights_only=True)


def network():
    body = nn.Sequential(nn.SubmanifoldConv3d(4, 4, 3, groups=4), nn.LayerNorm(4))
    return nn.Sequential(
        *(nn.SubmanifoldConv3d(3, 4, 3), nn.BatchNorm(4), torch.nn.ReLU(), nn.Residual(body)),
        *(nn.SparseConv3d(4, 6, 2, stride=2), nn.GroupNorm(2, 6), nn.SparseConvTranspose3d(6, 4, 2, stride=2)),
        *(nn.MaxPool(2), nn.SubmanifoldConv3d(4, 2, 1)),
    ).eval()


def assert_gives_the_result(model, expected):
    x = tapconv.SparseTensor(expected["features"], expected["coords"], (8, 8, 8), 2)
    torch.testing.assert_close(model(x).features, expected["model"])


def test_the_pickled_model(expected):
    model, other = torch.load(FOLDER / "model.pt", weights_only=False), network()
    other.load_state_dict(model.state_dict())
    for network_ in model, tapconv.fuse(model), other:
        assert_gives_the_result(network_, expected)


def test_the_state_dict_through_its_migration(expected):
    model, state = network(), torch.load(FOLDER / "state_dict.pt", weights_only=True)
    with pytest.raises(RuntimeError, match=r"8\.weight .*convert_checkpoint.*'tapconv'"):  # It could be spconv's.
        model.load_state_dict(state)
    model.load_state_dict(tapconv.compat.convert_checkpoint(state, model, source="tapconv"))
    assert_gives_the_result(model, expected)


def test_the_state_dict_without_its_pointwise_layer_loads_unchanged(expected):
    model, state = network(), torch.load(FOLDER / "state_dict.pt", weights_only=True)
    model[8].weight.data, model[8].bias.data = state.pop("8.weight"), state.pop("8.bias")
    model[:8].load_state_dict(state)
    assert_gives_the_result(model, expected)


@pytest.mark.parametrize("weights_only", [True, False])
def test_the_pickled_tensor(expected, weights_only):
    x = torch.load(FOLDER / "tensor.pt", weights_only=weights_only)
    assert torch.equal(x.features, expected["features"]) and torch.equal(x.coords, expected["coords"])
    assert (x.spatial_shape, x.batch_size) == ((8, 8, 8), 2)
    torch.testing.assert_close(torch.load(FOLDER / "model.pt", weights_only=False)(x).features, expected["model"])


@needs_its_pytorch
def test_the_exported_program(expected):
    program = torch.export.load(FOLDER / "program.pt2").module()
    torch.testing.assert_close(program(expected["features"], expected["coords"]), expected["program"])


@pytest.fixture
def samples():
    return torch.load(FOLDER / "samples.pt", weights_only=False)


@needs_its_pytorch
@pytest.mark.parametrize("name", ["convolutions", "resampling", "dense", "gradients"])
def test_programs_of_every_operator(name, samples):
    torch.testing.assert_close(run_program(FOLDER / f"{name}.pt2", *samples["inputs"]), samples["programs"][name])


def test_pickled_models_of_every_layer(samples):
    assert len(samples["models"]) == 6
    for name, (model, expected) in samples["models"].items():
        torch.testing.assert_close(run_model(name, model, *samples["inputs"]), expected)


def test_an_adapters_pickled_tensor_keeps_its_indice_keys(samples):
    x, inverse, expected = samples["keyed"]
    torch.testing.assert_close(inverse(x).features, expected)
