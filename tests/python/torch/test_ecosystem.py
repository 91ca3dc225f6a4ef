"""With the rest of PyTorch: checkpointing, inference mode, SyncBatchNorm, copies, data loaders and threads."""

import concurrent.futures
import copy
import gc
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import tapconv
from problems import make_sites
from tapconv import SparseTensor, nn
from tapconv import functional as F


class Network(nn.SparseModule):
    def __init__(self):
        super().__init__()
        self.stem = nn.SubmanifoldConv3d(4, 8, 3)
        self.norm = nn.BatchNorm(8)
        self.down = nn.Sequential(nn.SparseConv3d(8, 8, 2, stride=2), torch.nn.BatchNorm1d(8), nn.MaxPool(3, 1, 1))
        self.up = nn.SparseConvTranspose3d(8, 8, 2, stride=2)
        self.image = nn.Conv3d(8, 2, 3, padding=1)

    def forward(self, x):
        x = self.norm(self.stem(x))
        return self.image(F.add(x, self.up(self.down(x), sites=x)).dense())


@pytest.fixture
def model(device):
    return Network().to(device).eval()


def scan(device, seed=0):
    coords, grid = make_sites(200, seed=seed)
    features = torch.randn(200, 4, generator=torch.Generator().manual_seed(seed))
    return SparseTensor(features.to(device), coords.to(device), grid)


def results(model, x, call=None):
    output = (call or model)(x)
    return output, *torch.autograd.grad(output.square().sum(), list(model.parameters()))


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_checkpointing_with_sparse_arguments(model, device):
    recomputed = results(model, scan(device), lambda x: checkpoint(model, x, use_reentrant=False))
    assert_equal(recomputed, results(model, scan(device)))


def test_checkpoint_sequential_takes_slices(device):
    model = nn.Sequential(nn.SubmanifoldConv3d(4, 8, 3), torch.nn.ReLU(), nn.SubmanifoldConv3d(8, 2, 1)).to(device)
    slices = [model[i : i + 1] for i in range(len(model))]
    actual = results(model, scan(device), lambda x: checkpoint_sequential(slices, 2, x, use_reentrant=False).features)
    assert_equal(actual, results(model, scan(device), lambda x: model(x).features))


def test_reentrant_checkpointing_of_features(model, device):
    x = scan(device)
    features = x.features.requires_grad_()
    checkpoint(lambda rows: model(x.with_features(rows)), features, use_reentrant=True).sum().backward()
    assert_equal(features.grad, torch.autograd.grad(model(x).sum(), features)[0])


@pytest.mark.parametrize("backend", ["native", "pytorch"])
def test_sites_and_maps_from_inference_mode_serve_training(backend, model, device, request):
    tapconv.set_conv_backend(backend)
    request.addfinalizer(lambda: tapconv.set_conv_backend(None))
    with torch.inference_mode():
        x = scan(device)
        output = model(x)
    expected = results(model, scan(device))
    torch.testing.assert_close(output, expected[0])
    trained = results(model, x.with_features(x.features.clone()))
    torch.testing.assert_close(trained, expected, rtol=1e-3, atol=1e-3)  # cuDNN does not repeat its sums.


def test_conversion_to_sync_batch_norm(model, device):
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model.train()))
    assert (type(converted.norm), type(converted.down[1])) == (nn.SyncBatchNorm, torch.nn.SyncBatchNorm)
    assert_equal(results(converted, scan(device)), results(model, scan(device)))
    assert_equal(converted.state_dict(), model.state_dict())
    for layer in nn.BatchNorm(2), nn.SyncBatchNorm(2):
        assert type(nn.SyncBatchNorm.convert_sync_batchnorm(layer)) is nn.SyncBatchNorm


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))], ids=["deepcopy", "pickle"]
)
def test_copies_of_a_model_and_an_input_that_have_been_used(duplicate, model, device):
    x = scan(device)
    expected = results(model, x)
    assert_equal(results(*duplicate((model, x))), expected)


def prepare(points):
    x, _ = tapconv.voxelize(points, 0.4)
    return F.avg_pool(x, 2)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_data_loader_workers_make_sparse_tensors(device):
    clouds = list(torch.randn(4, 300, 4))
    expected = [prepare(points.to(device)) for points in clouds]  # The parent has used the library, and any GPU.
    gc.collect()  # A worker must not be the one to free tensors on a GPU.
    loader = torch.utils.data.DataLoader(
        clouds, batch_size=None, collate_fn=prepare, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    for x, reference in zip(loader, expected, strict=True):
        x = x.to(device)
        assert_equal(x.coords, reference.coords)
        torch.testing.assert_close(x.features, reference.features)


def test_threads_on_shared_and_on_their_own_sites(model, device):
    expected = [results(model, scan(device, seed)) for seed in range(3)]
    shared = [scan(device, seed) for seed in range(3)]

    def work(index):
        x = shared[index % 3] if index < 9 else scan(device, index % 3)
        return results(model, x)

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert_equal(list(pool.map(work, range(18))), expected * 6)


@pytest.mark.parametrize("kind", [nn.SubmanifoldConv3d, nn.SparseConv3d, nn.SparseConvTranspose3d, nn.Conv3d])
def test_initialisation_can_be_skipped(kind):
    state = torch.random.get_rng_state()
    assert torch.nn.utils.skip_init(kind, 4, 4, 3).weight.device.type == "cpu"
    assert torch.equal(torch.random.get_rng_state(), state)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("operation", ["sparse", "pool", "dense", "tiled"])
def test_the_jit_tracer_is_refused(operation, device):
    x = SparseTensor(torch.ones(2, 2, device=device), torch.tensor([[0, 0], [0, 1]], device=device), (2,))
    weight = torch.ones(1, 1, 2, device=device)
    call = {
        "sparse": lambda values: F.submanifold_conv(x.with_features(values), weight).features,
        "pool": lambda values: F.max_pool(x.with_features(values), 2).features,
        "dense": lambda values: F.conv1d(values[:, None], weight),
        "tiled": lambda values: F.tiled_matmul([[values]], [[values]])[0][0],
    }[operation]
    expected = call(x.features)  # So the maps exist already.
    trace = getattr(torch.jit, "trace", None) or torch.jit._get_trace_graph  # PyTorch 2.16 has only the second.
    with pytest.raises(RuntimeError, match=r"cannot be recorded by torch\.jit\.trace"):
        trace(call, x.features)
    assert torch.equal(call(x.features), expected)
