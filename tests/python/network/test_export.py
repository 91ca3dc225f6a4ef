"""`tapconv.export`: what it covers, against float64 and on frames other than the example, and what it refuses."""

import inspect
import re
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import networks
import tapconv
from deployed import (
    GRID,
    TOLERANCES,
    Detector,
    Segmenter,
    Wrapped,
    assert_same,
    in_float64,
    make_frame,
    make_model,
    make_points,
)
from tapconv import functional, nn
from tapconv._grid import Geometry
from tapconv._testing import reference
from tapconv.compat.cumm.tensorview import gemm
from tapconv.compat.mx_driving import spconv as mx_spconv
from tapconv.compat.spconv import pytorch as spconv


@pytest.fixture
def deploy(tmp_path):
    def export_and_load(model, example, device="cpu", **options):
        tapconv.export(model, example, tmp_path / "net.tap", **options)
        return tapconv.load(tmp_path / "net.tap", device)

    return export_and_load


def kinds(net):
    return [node.kind for node in net._engine.nodes]


def test_a_residual_block_matches_the_reference(deploy, device):
    def block(x, first, norm, second, down):
        y = second(norm(first(x))) + x
        return down(y.with_features(y.features.relu()))

    layers = (
        nn.SubmanifoldConv3d(4, 6, 3),
        nn.BatchNorm(6),
        nn.SubmanifoldConv3d(6, 4, 3),
        nn.SparseConv3d(4, 5, 3, 2, 1),
    )
    model = make_model(lambda: Wrapped(block, *layers), torch.float64)
    net = deploy(model, make_frame(300, dtype=torch.float64), device)
    assert kinds(net).count("conv") == 3
    assert not {"pointwise", "cast"} & set(kinds(net))
    assert kinds(net).count("submanifold_map") == 1

    features, coords = make_frame(500, 1, torch.float64)
    first, norm, second, down = model.layers
    sites, geometry = reference.Sites(coords, GRID), Geometry((3,) * 3, (2,) * 3, (1,) * 3, (1,) * 3)
    same, coarse = reference.submanifold_map(sites, (3,) * 3, (1,) * 3), reference.reached_sites(sites, geometry)
    y = reference.conv(same, features, first.weight, first.bias)
    y = (y - norm.running_mean) / (norm.running_var + norm.eps).sqrt() * norm.weight + norm.bias
    y = (reference.conv(same, y, second.weight, second.bias) + features).relu()
    y = reference.conv(reference.conv_map(sites, coarse, geometry), y, down.weight, down.bias)
    result = net(features.to(device), coords.to(device))
    assert_same([result.features, result.coords], [y.detach(), coarse.coords], TOLERANCES[torch.float64])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_a_unet_gives_what_the_model_gives(deploy, device, dtype):
    model = make_model(Segmenter, dtype).to(device)
    net = deploy(model, make_frame(300, 0, dtype, device), device)
    for rows in 500, 40:
        frame = make_frame(rows, rows, dtype, device)
        assert_same(net(*frame), in_float64(model, frame), TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_detector_goes_from_points_to_a_map(deploy, device, dtype):
    model = make_model(Detector, dtype).to(device)
    net = deploy(model, make_points(300, device=device), device)
    assert kinds(net).count("pointwise") == 1  # Only the transposed convolution has no epilogue.
    for count in 900, 0:
        points = make_points(count, 1, device)
        assert_same(net(*points), in_float64(model, points), TOLERANCES[dtype])


class OnGrid(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.network = kind()

    def forward(self, features, coords):
        return self.network(features, coords, GRID, 2)


@pytest.mark.parametrize("kind", [networks.Native, networks.Spconv, networks.FlexGemm])
@pytest.mark.parametrize("prepare", [lambda model: model, tapconv.fuse], ids=["plain", "fused"])
def test_networks_export_as_their_users_write_them(deploy, kind, prepare):
    model = make_model(lambda: OnGrid(kind), torch.float64)
    net, frame = deploy(prepare(model), make_frame(200, dtype=torch.float64)), make_frame(350, 1, torch.float64)
    assert_same(net(*frame), in_float64(model, frame), TOLERANCES[torch.float64])


@pytest.mark.skipif(torch.__version__ < "2.11", reason="tapconv.compile needs it")
def test_a_compiled_model_exports_the_same_file(tmp_path):
    model = make_model(Segmenter)
    for name, each in ("plain", model), ("compiled", tapconv.compile(model)):
        tapconv.export(each, make_frame(200), tmp_path / name)
    assert (tmp_path / "plain").read_bytes() == (tmp_path / "compiled").read_bytes()


@pytest.mark.parametrize("library", [tapconv, spconv], ids=["native", "spconv"])
def test_a_model_of_a_sparse_tensor_takes_one_as_its_example(deploy, library):
    native = library is tapconv
    model = (nn.Sequential(nn.SparseConv3d(4, 5, 2, 2)) if native else spconv.SparseConv3d(4, 5, 2, 2)).eval()
    sparse = tapconv.SparseTensor if native else spconv.SparseConvTensor
    x, frame = sparse(*make_frame(200), GRID, 2), make_frame(300, 1)
    for example in x, (x,):
        assert_same(deploy(model, example)(*frame), model(sparse(*frame, GRID, 2)), TOLERANCES[torch.float32])
    with pytest.raises(TypeError, match="takes a sparse tensor, give one as the example"):
        deploy(model, frame)
    with pytest.raises(ValueError, match="give the example a spatial_shape"):
        deploy(model, tapconv.SparseTensor(*frame))


def down_and_up(x, down, up):
    return up(down(x), sites=x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Wrapped(lambda x, conv: conv(x), nn.SubmanifoldConv3d(4, 3, 2)),
        lambda: Wrapped(lambda x, conv: conv(x), nn.SubmanifoldConv3d(4, 3, (4, 3, 1))),
        lambda: Wrapped(lambda x, conv: conv(x), nn.SparseConv3d(4, 3, 2, 2, sites="floor")),
        lambda: Wrapped(lambda x, conv: conv(x), nn.SparseConv3d(4, 3, 3, 2, 1, sites="floor")),
        lambda: Wrapped(lambda x, conv: conv(x).dense(), nn.SparseConv3d(4, 3, 3, 4, sites="floor")),
        lambda: Wrapped(down_and_up, nn.SparseConv3d(4, 3, 2, 2, sites="floor"), nn.SparseConvTranspose3d(3, 2, 2, 2)),
        lambda: Wrapped(
            lambda x, a, b: b(a(x)), nn.SparseConv3d(4, 3, 2, 2, sites="floor"), nn.SparseConv3d(3, 2, 3, 2, 1)
        ),
    ],
)
def test_floored_sites_and_even_kernels_lose_nothing_at_an_odd_edge(deploy, device, make):
    model, frame = make_model(make, torch.float64).to(device), make_frame(400, 1, torch.float64, device)
    net = deploy(model, make_frame(300, 0, torch.float64, device), device)
    assert_same(net(*frame), in_float64(model, frame), TOLERANCES[torch.float64])


def test_a_result_whose_grid_starts_below_zero_is_refused(deploy):
    layers = nn.SparseConv3d(4, 3, 2, 2, sites="floor"), nn.SparseConv3d(3, 2, 2, 2, dilation=3)
    with pytest.raises(ValueError, match="open grid"):
        deploy(Wrapped(lambda x, a, b: b(a(x)), *layers).eval(), make_frame(100))


@pytest.mark.parametrize(("scale", "gain"), [(200, 1e-3), (1e-3, 2e3)], ids=["underflow", "overflow"])
@pytest.mark.parametrize(
    "make", [lambda: nn.SubmanifoldConv3d(4, 8, 3, bias=False), lambda: torch.nn.Linear(4, 8, False)]
)
def test_float16_weights_lose_no_digits_to_a_norm(deploy, make, scale, gain):
    layers = nn.Sequential(make(), nn.BatchNorm(8, eps=1e-12, momentum=1))
    layers[1].weight.data.fill_(gain)
    features, coords = make_frame(300)
    model, frame = Wrapped(lambda x, block: block(x).features, layers), ((scale * features).half(), coords)
    model(frame[0].float(), coords)  # Sets the statistics.
    layers[0].half()
    assert_same(deploy(model.eval(), frame)(*frame), in_float64(model, frame), 2e-3)


def test_features_may_be_negated_and_taken_from_a_number(deploy):
    model = Wrapped(lambda x, conv: (-conv(x).features, 1 - conv(x).features), nn.SubmanifoldConv3d(4, 3, 3)).eval()
    frame = make_frame(200, 1)
    assert_same(deploy(model, make_frame(100))(*frame), in_float64(model, frame), TOLERANCES[torch.float32])


def on_spconv(x, layer, library=spconv):
    return layer(library.SparseConvTensor(x.features, x.coords, GRID, 2))


def activated(activation):
    return spconv.conv.SparseConvolution(3, 4, 5, 3, subm=True, act_type=activation, act_alpha=0.3)


def plane(x):
    return x.dense().flatten(1, 2)


def in_place(x, conv):
    y = conv(x).features
    before = y.clone()
    y *= 2
    y += x.features
    return torch.relu_(y), before


CALLS = {
    "pools": (lambda x: [pool(x, 3, 2, 1) for pool in (functional.avg_pool, functional.sum_pool)],),
    "global pools": (lambda x: (functional.global_max_pool(x), functional.global_sum_pool(x)),),
    "generated sites": (lambda x, up: [up(x), functional.upsample(x, 2)], nn.SparseConvTranspose3d(4, 3, 2, 2)),
    "dilation and groups": (
        lambda x, conv: conv(x),
        nn.SparseConv3d(4, 6, (3, 1, 2), (1, 2, 2), 1, dilation=2, groups=2),
    ),
    "three unaligned": (
        lambda x, a, b: functional.cat([a(x), b(x), x]),
        nn.SparseConv3d(4, 2, (3, 1, 1), padding=(1, 0, 0)),
        nn.SparseConv3d(4, 3, (1, 3, 1), padding=(0, 1, 0)),
    ),
    "constants": (lambda x: (x.features - torch.arange(4.0)) / 3 * torch.tensor([[1.0, 2, 3, -4]]) + 0.5,),
    "difference": (lambda x, conv: x.features - conv(x).features, nn.SubmanifoldConv3d(4, 4, 3)),
    "doubled": (lambda x, conv: (y := conv(x).features) + y, nn.SubmanifoldConv3d(4, 4, 3)),
    "in place": (in_place, nn.SubmanifoldConv3d(4, 4, 3)),
    "norm after a sum": (lambda x, conv, norm: norm(conv(x) + x), nn.SubmanifoldConv3d(4, 4, 3), nn.BatchNorm(4)),
    "group norm": (lambda x, norm: norm(x).features.relu(), nn.GroupNorm(2, 4)),
    "plain group norm": (lambda x, norm: norm(x=x.with_features(x.features + 100)), nn.GroupNorm(1, 4, affine=False)),
    "in inference mode": (torch.inference_mode()(in_place), nn.SubmanifoldConv3d(4, 4, 3)),
    "two activations": (lambda x, linear: F.silu(F.leaky_relu(linear(x.features), 0.5)), torch.nn.Linear(4, 37)),
    "linear residual": (lambda x, linear: F.gelu(linear(x.features) + x.features), torch.nn.Linear(4, 4)),
    "dropout": (lambda x, dropout: dropout(x.features), torch.nn.Dropout()),
    "chunks": (lambda x: [*x.features.chunk(2, dim=1), torch.split(x.features, [1, 3], -1)[1], x.features[..., -3:]],),
    "the inputs": (lambda x: {"x": x, 3: x.coords, "none": None},),
    "casts": (lambda x: [x.features.half(), x.features.bfloat16().double(), x.dense().float()],),
    "3d": (lambda x, conv: conv(x.dense()).transpose(1, 3), torch.nn.Conv3d(4, 4, (2, 3, 1), padding="same", groups=2)),
    "native dense": (lambda x, conv: conv(plane(x)).relu() + plane(x), nn.Conv2d(36, 36, 3, padding=2, dilation=2)),
    "dense parts": (lambda x: torch.cat([plane(x)[:, 5:8], plane(x).sigmoid()], dim=1) * 2,),
    "transposed dense": (lambda x, up: up(plane(x)), torch.nn.ConvTranspose2d(36, 4, 3, 2, 1, 1, groups=2)),
    "spconv max pool": (on_spconv, spconv.SparseMaxPool3d(3, 2, 1)),
    "spconv transposed": (on_spconv, spconv.SparseConvTranspose3d(4, 3, 3, 2, 1)),
    "spconv to dense": (lambda x, conv: on_spconv(x, conv).dense(channels_first=False), spconv.SubMConv3d(4, 3, 1)),
    **{f"spconv {activation.name}": (on_spconv, activated(activation)) for activation in gemm.Activation},
    "mx_driving": (lambda x, conv: on_spconv(x, conv, mx_spconv), mx_spconv.SparseConv3d(4, 3, 3, 2, 1)),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_call_gives_what_the_model_gives(deploy, device, name):
    model = make_model(lambda: Wrapped(*CALLS[name]), torch.float64)
    net, frame = deploy(model, make_frame(200, dtype=torch.float64), device), make_frame(333, 1, torch.float64, device)
    assert_same(net(*frame), in_float64(model, frame), TOLERANCES[torch.float64])


def test_autocast_is_exported_as_casts(deploy):
    model = make_model(lambda: OnGrid(networks.Native))
    with torch.autocast("cpu", torch.bfloat16):
        net = deploy(model, make_frame(200))
    frame = make_frame(300, 1)
    assert net(*frame).dtype is torch.bfloat16
    assert_same(net(*frame), in_float64(model, frame), TOLERANCES[torch.bfloat16])


class Fitted(torch.nn.Module):
    """As Pointcept's are: it takes a dict, and works out its grid and its samples from each scan."""

    def __init__(self, margin=96, dense=False):
        super().__init__()
        self.margin, self.dense = margin, dense
        self.down = spconv.SparseConv3d(4, 5, 3, 2, 1, indice_key="down")
        self.up = spconv.SparseInverseConv3d(5, 3, 3, "down")

    def forward(self, features, coords):
        positions, counts = coords[:, 1:].long(), coords[:, 0].bincount()
        samples = torch.arange(len(counts)).repeat_interleave(counts)
        grid = (positions.max(dim=0).values + self.margin).tolist()
        indices = torch.cat([samples.unsqueeze(-1).int(), positions.int()], dim=1).contiguous()
        y = self.up(self.down(spconv.SparseConvTensor(features, indices, grid, samples[-1].item() + 1)))
        return y.dense() if self.dense else y.features


def by_sample(features, coords):
    order = coords[:, 0].argsort()
    return features[order], coords[order]


def test_a_grid_that_follows_the_scan_takes_larger_scans(deploy):
    model = make_model(Fitted)
    net = deploy(model, by_sample(*make_frame(200)))
    features, coords = by_sample(*make_frame(300, 1))
    coords[100:, 1:] += torch.tensor([301, 2000, 16000], dtype=torch.int32)
    assert_same(net(features, coords), in_float64(model, (features, coords)), TOLERANCES[torch.float32])
    coords[7, 2] = 16383
    with pytest.raises(ValueError, match=r"row 7 .* outside the grid"):
        net(features, coords)


@pytest.mark.parametrize("options", [{"margin": 1}, {"dense": True}], ids=str)
def test_results_that_depend_on_such_a_grid_are_refused(deploy, options):
    with pytest.raises(ValueError, match=r"fits its grid to each scan.*fixed spatial_shape.*tolist"):
        deploy(make_model(lambda: Fitted(**options)), by_sample(*make_frame(200)))


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


def test_a_refusal_names_the_operation_the_module_and_the_line(tmp_path):
    class Head(torch.nn.Module):
        def forward(self, x):
            return x.features.softmax(1) + 1

    (tmp_path / "net.tap").write_text("earlier")
    with pytest.raises(ValueError, match="cannot export") as refusal:
        tapconv.export(Wrapped(lambda x, head: head(x), Head()).eval(), make_frame(50), tmp_path / "net.tap")
    line = line_of(Head, "softmax")
    assert f"softmax, in layers.0 at {__file__}:{line} (return x.features.softmax(1) + 1)" in str(refusal.value)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def assert_refused(deploy, model, example, message):
    """The lines of this file that a refusal quotes must not count towards the match."""
    with pytest.raises(ValueError, match=r"cannot export|returned no") as refusal:
        deploy(model, example)
    text = str(refusal.value)
    for line in Path(__file__).read_text().splitlines():
        text = text.replace(f"({line.strip()})", "")
    assert re.search(message, text)


def assign(x):
    x.features[:, 0] = 1
    return x.features


def write_to_view(x):
    x.features[:, :2].relu_()
    return x.features


def add_to_a_half(x):
    first, second = x.features.chunk(2, dim=1)
    first += second
    return second


def scatter(x):
    result = torch.zeros(2, 4)
    result.view(8)[:4] += x.features.sum(0)
    return result


def moved(x, change):
    return tapconv.SparseTensor(x.features, change(x.coords), GRID, 2).dense()


REFUSALS = {
    "prune_sites": lambda x: functional.prune(x, torch.ones(len(x), dtype=torch.bool)),
    "mul.*must be a constant": lambda x: x.features * x.features,
    "add.*options": lambda x: torch.add(x.features, x.features, alpha=2),
    "add.*one for each channel": lambda x: x.features + torch.ones(len(x), 1),
    "cat.*along the channels": lambda x: torch.cat([x.features, x.features]),
    "indexing.*range of channels": lambda x: x.features[:10],
    "view.*keep the shape": lambda x: x.features.view(-1, 2, 2),
    "clamp.*ReLU": lambda x: x.features.clamp(0, 6),
    "to.*cannot be torch.int64": lambda x: x.features.to(torch.int64),
    "a write to a part": assign,
    "a write to": torch.inference_mode()(lambda x: assign(x.with_features(x.features * 2))),
    "a write": add_to_a_half,
    "a write to a part or a view": write_to_view,
    "a write to a part or a view of a tensor": scatter,
    "bool, which reads the values of features": lambda x: x if x.features.sum() > 0 else x + x,
    "depends on the scan.*pointwise node at .*test_export.py": lambda x: x.features / len(x),
    "depends on the scan.*differs": lambda x: x.features + torch.randn(4),
    "depends on the scan.*other members": lambda x: (x, len(x)),
    "clamp.*coordinates": lambda x: moved(x, lambda coords: coords.clamp(max=1000)),
    "remainder.*coordinates": lambda x: moved(x, lambda c: torch.cat([c[:, :3], c[:, 3:].remainder(1000)], 1)),
    "flip.*coordinates": lambda x: moved(x, lambda coords: coords.flip(0)),
    "each axis of the input": lambda x: moved(x, lambda coords: coords[:, [0, 1, 1, 3]]),
    "open grid.* give it a spatial_shape": lambda x: tapconv.SparseTensor(x.features, x.coords),
    "batch_norm.*own statistics": lambda x: F.batch_norm(x.features, None, None, training=True),
    "dropout": lambda x: F.dropout(x.features, 0.5, training=True),
    "the result 'f', a function": lambda x: {"f": assign},
    "neither features nor coordinates": lambda x: (x, torch.ones(3)),
    "returned no tensor": lambda x: None,
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_a_network_cannot_do_is_refused(deploy, message):
    assert_refused(deploy, Wrapped(REFUSALS[message]).eval(), make_frame(50), message)


def test_an_unused_call_does_no_harm(deploy):
    net = deploy(Wrapped(lambda x: (x.features.softmax(1), x.features.relu())[1]).eval(), make_frame(50))
    features, coords = make_frame(70, 1)
    assert torch.equal(net(features, coords), features.relu())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda points: tapconv.voxelize(points, 0.5)[0], "without bounds"),
        (lambda points: tapconv.voxelize(points * 2, 0.5, (0, 0, 0, 4, 4, 4))[0], "mul.*as it is"),
        (lambda points: tapconv.voxelize(points, 0.5, (0, 0, 0, 4, 4, 4)), "each point's row"),
    ],
)
def test_other_uses_of_points_are_refused(deploy, model, message):
    assert_refused(deploy, model, make_points(100), message)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda *frame: model(*frame)])
def test_a_model_in_training_is_refused_and_left_as_it_was(deploy, wrap):
    model = make_model(Segmenter)
    model.down.train()
    before = {name: values.clone() for name, values in model.state_dict().items()}
    with pytest.raises(ValueError, match=r"down is in training mode: call eval\(\)"):
        deploy(wrap(model), make_frame(50))
    assert all(torch.equal(values, before[name]) for name, values in model.state_dict().items())


def test_a_weight_that_overflows_is_refused(deploy):
    model = Wrapped(lambda x, conv: conv(x), nn.SubmanifoldConv3d(4, 4, 3)).eval()
    model.layers[0].weight.data.fill_(1e6)
    with pytest.raises(ValueError, match=r"layers.0 has a weight of .* torch.float16 cannot hold"):
        deploy(torch.autocast("cpu", torch.float16)(model.forward), make_frame(50))


FEATURES, COORDS = make_frame(20)


@pytest.mark.parametrize(
    ("example", "max_sites", "error", "message"),
    [
        (FEATURES, None, TypeError, "example must be (features, coords)"),
        ((COORDS, FEATURES), None, TypeError, "features must be floating"),
        ((FEATURES, COORDS.float()), None, TypeError, "coords must be int32 or int64"),
        ((FEATURES[:0], COORDS[:0]), None, ValueError, "a row for each site"),
        ((FEATURES, COORDS[:5]), None, ValueError, "a row for each site"),
        ((FEATURES, COORDS + 20), None, ValueError, "outside the grid"),
        ((FEATURES, COORDS), 0, ValueError, "max_sites must be positive"),
        ((FEATURES, COORDS), 1.5, TypeError, "max_sites must be an integer"),
        ((FEATURES, COORDS), 2**31, ValueError, "the limit is"),
        ((FEATURES, COORDS), [5, 5], ValueError, "has 4 levels: input, down.0, grow"),
    ],
)
def test_bad_arguments_are_refused(deploy, example, max_sites, error, message):
    with pytest.raises(error, match=re.escape(message)):
        deploy(make_model(Segmenter), example, max_sites=max_sites)


def test_capacities_follow_the_example_or_max_sites(deploy):
    model, frame = Wrapped(lambda x: functional.upsample(functional.max_pool(x, 3), 3)).eval(), make_frame(1500)
    rows = [len(frame[0]), len(functional.max_pool(tapconv.SparseTensor(*frame, GRID), 3)), len(model(*frame))]
    assert rows == [1500, 96, 2592]
    assert deploy(model, frame).max_sites == (3072, 1024, 6144)
    assert deploy(model, frame, max_sites=15000).max_sites == (15000, 2048, 32768)
    assert deploy(model, frame, max_sites=20).max_sites == (20, 20, 540)  # No frame can have more.
    assert deploy(model, frame, max_sites=[5, 6, 7]).max_sites == (5, 6, 7)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "net.tap").write_text("earlier")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match=r"No space left.*net\.tap"):
        tapconv.export(make_model(Segmenter), make_frame(50), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_export_works_in_inference_mode_and_leaves_its_example(deploy):
    model = make_model(
        lambda: Wrapped(lambda x, conv: conv(x.with_features(x.features.relu_())), nn.SparseConv3d(4, 2, 2))
    )
    with torch.inference_mode():
        example = make_frame(50)
        net = deploy(model, example)
    assert torch.equal(example[0], make_frame(50)[0])
    assert_same(net(*make_frame(80, 1)), in_float64(model, make_frame(80, 1)), TOLERANCES[torch.float32])


def test_a_16_bit_linear_layer_keeps_the_epilogue_that_the_passes_give_it(deploy, device):
    def block(x, linear):
        return (linear(x.features) + x.features).relu()

    model = make_model(lambda: Wrapped(block, torch.nn.Linear(4, 4)), torch.float16)
    net, frame = deploy(model, make_frame(50, dtype=torch.float16), device), make_frame(90, 1, torch.float16, device)
    assert kinds(net) == ["coords", "features", "linear"]
    assert_same(net(*frame), in_float64(model, frame), TOLERANCES[torch.float16])
