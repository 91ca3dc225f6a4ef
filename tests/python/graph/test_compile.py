"""`torch.compile` and `torch.export`, and the operators that they record."""

import gc
import io
from unittest import mock

import pytest
import torch
import torch._dynamo.testing
from torch import library
from torch.utils._python_dispatch import TorchDispatchMode

import tapconv
from problems import make_sites
from tapconv import SparseTensor, _core, nn
from tapconv import functional as F
from tapconv._ops.cache import Cache
from tapconv._ops.operation import OPERATIONS
from tapconv._ops.pointwise import pointwise_conv

pytestmark = pytest.mark.skipif(torch.__version__ < "2.11", reason="older tracers cannot follow the sparse layers")

GRID = (16, 17, 18)


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


class UNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.SubmanifoldConv3d(4, 8, 3)
        self.down = nn.Sequential(
            nn.SparseConv3d(8, 8, 2, stride=2, bias=False),
            nn.BatchNorm(8),
            torch.nn.ReLU(),
            nn.SubmanifoldConv3d(8, 8, 3, groups=8),
        )
        self.up = nn.SparseConvTranspose3d(8, 8, 2, stride=2)
        self.head = nn.SubmanifoldConv3d(16, 3, 3)

    def forward(self, x):
        x = self.stem(x)
        return self.head(F.cat([x, self.up(self.down(x), sites=x)]))


class FromCoordinates(UNet):
    def forward(self, features, coords):
        return super().forward(SparseTensor(features, coords, GRID, batch_size=2)).features


def scan(rows, device, channels=4):
    return torch.randn(rows, channels, device=device, requires_grad=True), make_sites(rows)[0].to(device)


def with_gradients(output, leaves):
    return output, *torch.autograd.grad(output, leaves, output.detach().cos())


def assert_close(actual, expected):
    """A compiled graph may add float32 values in another order."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def assert_same_results(actual, expected, leaves):
    assert_close(with_gradients(actual, leaves), with_gradients(expected, leaves))


def compiled(function, **options):
    """It raises if it must be compiled a second time."""
    graph = torch.compile(function, backend="aot_eager", fullgraph=True, **options)
    return torch._dynamo.config.patch(error_on_recompile=True)(lambda *arguments: graph(*arguments))


def caches():
    """How many real tensors have maps or sites built on them."""
    gc.collect()
    return sum(type(value) is Cache and bool(value.entries) for value in gc.get_objects())


def test_a_unet_compiles_once_for_any_number_of_sites_and_shares_its_maps(device, monkeypatch):
    model, built = FromCoordinates().to(device), []
    tapconv.conv_backend(device)
    for name in "submanifold_map", "conv_map":
        build = getattr(_core, name)
        monkeypatch.setattr(_core, name, lambda *arguments, build=build: built.append(build) or build(*arguments))
    function, before = compiled(model), caches()
    for rows in 300, 77, 500:
        features, coords = scan(rows, device)
        for tensor in features, coords:
            torch._dynamo.mark_dynamic(tensor, 0)
        built.clear()
        leaves = [features, *model.parameters()]
        actual = with_gradients(function(features, coords), leaves)
        assert len(built) == 3
        assert_close(actual, with_gradients(model(features, coords), leaves))

    coords[5, 1] = 99
    with pytest.raises(ValueError, match="row 5"):
        function(features, coords)
    del actual
    assert caches() <= before


def test_sparse_tensors_cross_into_and_out_of_a_graph_under_autocast(device):
    model = UNet().to(device).eval()
    function = compiled(lambda x: (y := model(x), F.max_pool(y, 2)), dynamic=True)
    for rows, grid in (300, GRID), (77, (21, 19, 24)):
        x = SparseTensor(*scan(rows, device), grid)
        with torch.autocast(device, torch.bfloat16), torch.no_grad():
            (y, pooled), expected = function(x), model(x)
        assert y.sites is x.sites
        torch.testing.assert_close(y.features, expected.features)
        torch.testing.assert_close(F.avg_pool(pooled, 2).dense(), F.avg_pool(F.max_pool(y, 2), 2).dense())


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_a_unet_is_exported_saved_and_differentiated(device):
    model = FromCoordinates().to(device).eval()
    rows = {0: torch.export.Dim("rows")}
    file = io.BytesIO()
    with torch.no_grad():
        torch.export.save(torch.export.export(model, scan(300, device), dynamic_shapes=(rows, rows)), file)
    file.seek(0)
    program = torch.export.load(file).module()
    features, coords = scan(77, device)
    assert_same_results(program(features, coords), model(features, coords), [features])


def other_operations(features, coords, points):
    x = SparseTensor(features, coords, GRID, batch_size=2, check=False)
    coarse = F.avg_pool(x, 2)
    pruned = F.prune(x, features[:, 0] > 0)
    union = F.add(pruned, F.upsample(coarse, 2, sites=x))
    codes = F.encode_sites(union, "hilbert")
    again = SparseTensor(union.features, F.decode_sites(codes, GRID, "hilbert"), GRID, batch_size=2)
    dense = SparseTensor.from_dense(again.dense())
    return torch.cat([F.sample(dense, points), F.sample(x, points, "nearest"), F.global_max_pool(dense)])


def test_the_other_sparse_operations_compile(device):
    function = compiled(other_operations, dynamic=True)
    for rows in 300, 77:
        features, coords = scan(rows, device)
        points = coords[:30] + 0.3
        assert_same_results(function(features, coords, points), other_operations(features, coords, points), [features])


class Dense(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 8, (2, 3), padding="same")
        self.second = nn.Conv2d(8, 6, 3, stride=2, groups=2, bias=False)
        self.matrix = torch.nn.Parameter(torch.randn(6, 5))

    def forward(self, image):
        rows = self.second(self.first(image)).mean((2, 3))
        b = [part.split([1, 4], dim=1) for part in self.matrix.split([2, 4])]
        return torch.cat(F.tiled_matmul([rows.split([2, 4], dim=1)], b)[0], dim=1)


def test_dense_convolution_and_tiled_products_compile_and_export(device):
    model = Dense().to(device)
    images = [torch.randn(n, 3, size, size + 2, device=device) for n, size in ((4, 9), (7, 14))]
    images = [image.contiguous(memory_format=torch.channels_last).requires_grad_() for image in images]
    function = compiled(model, dynamic=True)
    for image in images:
        assert_same_results(function(image), model(image), [image, *model.parameters()])

    free = torch.export.Dim.DYNAMIC
    program = torch.export.export(model, (images[0],), dynamic_shapes=({0: free, 2: free, 3: free},)).module()
    assert_same_results(program(images[1]), model(images[1]), images[1:])


def test_eager_calls_use_no_operator(device):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        FromCoordinates().to(device)(*scan(50, device)).sum().backward()
    names = {event.name for event in profile.events()}
    assert "ConvBackward" in names
    assert not any(name.startswith("tapconv::") for name in names)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_plain_compile_keeps_one_graph_over_layers_that_create_sites(backend, device):
    model, counter = FromCoordinates().to(device), torch._dynamo.testing.CompileCounterWithBackend(backend)
    function = torch.compile(model, backend=counter)
    features, coords = scan(300, device)
    assert_same_results(function(features, coords), model(features, coords), [features, *model.parameters()])
    assert counter.frame_count == 1


def test_plain_compile_keeps_one_graph_over_the_other_operations(device):
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    features, coords = scan(300, device)
    arguments = features, coords, coords[:30] + 0.3
    actual = torch.compile(other_operations, backend=counter)(*arguments)
    assert_same_results(actual, other_operations(*arguments), [features])
    assert counter.frame_count == 1


def test_graphs_and_eager_calls_share_the_maps_of_a_tensor_that_they_are_given(device):
    layer, x = nn.SubmanifoldConv3d(4, 4, 3, device=device), SparseTensor(*scan(50, device), GRID)
    function = compiled(
        lambda x: torch.utils.checkpoint.checkpoint(lambda x: layer(x).features, x, use_reentrant=False)
    )
    tapconv.conv_backend(device)
    with mock.patch.object(_core, "submanifold_map", wraps=_core.submanifold_map) as build:
        assert_same_results(function(x), layer(x).features, [x.features, layer.weight])
    build.assert_called_once()


@pytest.mark.parametrize("activation", [torch.nn.ReLU(), torch.nn.SiLU(), torch.nn.LeakyReLU(0.2)], ids=str)
def test_an_exported_fused_block_has_one_node_for_each_convolution_and_one_for_their_map(activation, device):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            first, second = ([nn.SubmanifoldConv3d(4, 4, 3), nn.BatchNorm(4)] for _ in range(2))
            self.layers = nn.Sequential(nn.Residual(nn.Sequential(*first, activation, *second)), activation)

        def forward(self, features, coords):
            return self.layers(SparseTensor(features, coords, GRID, 2)).features

    model, (features, coords) = Block().to(device).eval(), scan(60, device)
    program = torch.export.export(tapconv.fuse(model), (features, coords))
    targets = [str(node.target) for node in program.graph.nodes if node.op == "call_function"]
    assert targets == [f"tapconv.{name}.default" for name in ("own_sites", "submanifold_map", "conv", "conv")]
    assert_same_results(program.module()(features, coords), model(features, coords), [features])


def test_opcheck_of_every_operator(device):
    calls = {}

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            if operator.namespace == "tapconv":
                calls[operator] = arguments
            return operator(*arguments, **options or {})

    class Everything(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.sparse, self.dense = nn.SparseConv3d(4, 4, 2, stride=2), Dense()

        def forward(self, features, coords, points, image):
            x = SparseTensor(features, coords, GRID)
            voxels, _ = tapconv.voxelize(features, 1, (0, 0, 0, 3, 3, 3))
            others = other_operations(features, coords, points).sum() + self.dense(image).sum() + x.coords.sum()
            return (
                self.sparse(F.submanifold_conv(x, self.sparse.weight[:, :1, :1, :1])).features.sum()
                + voxels.features.sum()
                + pointwise_conv(features, self.sparse.weight[:, 0, 0, 0], None).sum()
                + others
            )

    features, coords = scan(40, device)
    inputs = features, coords, coords[:5] + 0.3, torch.randn(2, 3, 5, 5, device=device)
    program = torch.export.export(Everything().to(device), inputs).module()
    with Record():
        program(*inputs).backward()
    assert {operator.name() for operator in calls} == {f"tapconv::{name}" for name in OPERATIONS}

    def prepared(value, differentiable):
        if isinstance(value, list):
            return [prepared(item, differentiable) for item in value]
        if not torch.is_tensor(value):
            return value
        return value.detach().requires_grad_(differentiable and value.is_floating_point())

    for operator, arguments in calls.items():
        if "_map" in operator.name() or any(getattr(value, "dtype", None) is torch.uint8 for value in arguments):
            continue  # opcheck copies the arguments and compares the results, and a map's handle has no values.
        differentiable = (
            operator.name().endswith(("dense", "tiles", "rows", "wise_conv", "kernel_grad"))
            and "find" not in operator.name()
        )
        checks = ["test_schema", "test_faketensor", "test_autograd_registration"]
        checks += ["test_aot_dispatch_dynamic"] * differentiable
        library.opcheck(operator, tuple(prepared(list(arguments), differentiable)), test_utils=checks)


def test_what_cannot_be_traced_breaks_the_graph_and_keeps_its_gradients(device):
    layer = nn.SubmanifoldConv3d(4, 8, 3, device=device)

    def network(points):
        x = layer(tapconv.voxelize(points, 0.5)[0])
        return F.attention(x, x, x).features

    points = torch.randn(60, 4, device=device)
    assert_same_results(torch.compile(network, backend="eager")(points), network(points), [layer.weight])
