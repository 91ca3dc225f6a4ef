"""`torch.compile` and `torch.export`, and the operators that they record."""

import gc
import io

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tapconv
from problems import make_sites
from tapconv import SparseTensor, nn
from tapconv import functional as F
from tapconv._backends import native
from tapconv._ops import maps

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


def test_a_unet_compiles_once_for_any_number_of_sites_and_shares_its_maps(device, monkeypatch):
    model, built = FromCoordinates().to(device), []
    tapconv.conv_backend(device)
    for name in "submanifold_map", "conv_map":
        build = getattr(native, name)
        monkeypatch.setattr(native, name, lambda *arguments, build=build: built.append(build) or build(*arguments))
    function = compiled(model)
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
    gc.collect()
    assert not maps._sites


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
    class Refuse(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            assert operator.namespace != "tapconv"
            return operator(*arguments, **options or {})

    features, coords = scan(50, device)
    with Refuse():
        FromCoordinates().to(device)(features, coords).sum().backward()
    assert features.grad.any()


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
            strided = self.sparse(SparseTensor(features, coords, GRID)).features
            return strided.sum() + other_operations(features, coords, points).sum() + self.dense(image).sum()

    features, coords = scan(40, device)
    inputs = features, coords, coords[:5] + 0.3, torch.randn(2, 3, 5, 5, device=device)
    program = torch.export.export(Everything().to(device), inputs).module()
    with Record():
        program(*inputs).backward()
    assert {operator.name() for operator in calls} == {
        name for name in torch._C._dispatch_get_all_op_names() if name.startswith("tapconv::")
    }

    def prepared(value, differentiable):
        if isinstance(value, list):
            return [prepared(item, differentiable) for item in value]
        if not torch.is_tensor(value):
            return value
        return value.detach().requires_grad_(differentiable and value.is_floating_point())

    for operator, arguments in calls.items():
        differentiable = operator.name().endswith(("conv", "dense", "matmul", "reduce"))
        checks = ["test_schema", "test_faketensor", "test_autograd_registration"]
        checks += ["test_aot_dispatch_dynamic"] * differentiable
        torch.library.opcheck(operator, tuple(prepared(list(arguments), differentiable)), test_utils=checks)


def test_what_cannot_be_traced_breaks_the_graph_and_keeps_its_gradients(device):
    layer = nn.SubmanifoldConv3d(4, 8, 3, device=device)

    def network(points):
        x = layer(tapconv.voxelize(points, 0.5)[0])
        return F.attention(x, x, x).features

    points = torch.randn(60, 4, device=device)
    assert_same_results(torch.compile(network, backend="eager")(points), network(points), [layer.weight])
