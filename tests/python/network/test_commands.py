"""`tapconv convert`, on graphs in the dialect of NVIDIA's libspconv, and `tapconv run` on a network file."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import tapconv
from deployed import TOLERANCES, assert_same, make_frame, make_points
from tapconv._grid import Geometry
from tapconv._testing import reference
from tapconv.cli import main

STORED = Path(__file__).parents[2] / "data"
GRID = (9, 12, 16)
VOXELS = ["--voxel-size", "0.5", "0.5", "0.25", "--bounds", "-4", "-3", "-1", "4", "3", "1"]
_generator = torch.Generator().manual_seed(0)
WEIGHTS = {
    name: (torch.randn(shape, generator=_generator) / 4).half()
    for layer, (outputs, inputs) in {"a": (4, 4), "b": (4, 4), "down": (6, 4), "up": (3, 6)}.items()
    for name, shape in ((f"{layer}.weight", (outputs, 3, 3, 3, inputs)), (f"{layer}.bias", (outputs,)))
}


def conv(name, source, stride=1, **attributes):
    geometry = {"kernel_size": [3] * 3, "stride": [stride] * 3, "padding": [1] * 3, "dilation": [1] * 3}
    return "SparseConvolution", [source, f"{name}.weight", f"{name}.bias"], geometry | attributes


NODES = {
    "a": conv("a", "0", subm=1, activation="ReLU", input_spatial_shape=GRID, output_bound=700, rulebook="same"),
    "b": conv("b", "a", subm=1, activation="None", rulebook="same", precision="fp16"),
    "sum": ("Add", ["b", "a"], {}),
    "relu": ("Relu", ["sum"], {}),
    "down": conv("down", "relu", 2, subm=0, activation="Sigmoid", rulebook="down", output_bound=240),
    "up": conv("up", "down", inverse=1, rulebook="down"),
    "dense": ("ScatterDense", ["down"], {"format": "zyx", "output_shape": [1, 6, 5, 6, 8]}),
    "turned": ("Transpose", ["dense"], {"dims": [0, 1, 2, 4, 3]}),
    "map": ("Reshape", ["turned"], {"dims": [1, 30, 8, 6]}),
}


@pytest.fixture
def convert(tmp_path):
    def write_and_convert(*options, nodes=NODES, outputs=("map",), **changes):
        made = [
            helper.make_node(kind, inputs, [name], name, **attributes | changes.get(name, {}))
            for name, (kind, inputs, attributes) in nodes.items()
        ]
        values = [helper.make_tensor_value_info(name, TensorProto.FLOAT16, None) for name in ("0", *outputs)]
        weights = [numpy_helper.from_array(values.numpy(), name) for name, values in WEIGHTS.items()]
        graph = helper.make_graph(made, "scn", values[:1], values[1:], weights)
        (tmp_path / "model.onnx").write_bytes(helper.make_model(graph).SerializeToString())
        return main(["convert", str(tmp_path / "model.onnx"), str(tmp_path / "net.tap"), *options])

    return write_and_convert


def by_the_reference(features, coords, activate=torch.sigmoid):
    """The map, and the features of the inverse layer."""

    def layer(name, map, x):
        return reference.conv(map, x, WEIGHTS[f"{name}.weight"], WEIGHTS[f"{name}.bias"])

    sites, geometry = reference.Sites(coords, GRID), Geometry((3,) * 3, (2,) * 3, (1,) * 3, (1,) * 3)
    same, coarse = reference.submanifold_map(sites, (3,) * 3, (1,) * 3), reference.reached_sites(sites, geometry)
    a = layer("a", same, features).relu()
    down = activate(layer("down", reference.conv_map(sites, coarse, geometry), (layer("b", same, a) + a).relu()))
    dense = down.new_zeros(1, *coarse.grid, 6).index_put_(tuple(coarse.coords.long().T), down)
    up = layer("up", reference.conv_map(coarse, sites, geometry.reversed()), down)
    return dense.permute(0, 4, 1, 3, 2).reshape(1, 30, 8, 6), up


def one_sample(rows, dtype):
    features, coords = make_frame(rows, 1, dtype, grid=GRID)
    return features, coords * torch.tensor([0, 1, 1, 1], dtype=torch.int32)


@pytest.mark.parametrize(("name", "dtype"), [("fp16", torch.float16), ("fp32", torch.float32)])
def test_a_converted_graph_matches_the_reference(convert, tmp_path, device, name, dtype):
    assert convert("--dtype", name, outputs=("map", "up")) == 0
    net, (features, coords) = tapconv.load(tmp_path / "net.tap", device), one_sample(300, dtype)
    result = net(features.to(device), coords.to(device))
    assert_same((result["map"], result["up"].features), by_the_reference(features, coords), TOLERANCES[dtype])
    assert net.max_sites == (700, 240)
    assert [node.name for node in net._engine.nodes if node.kind == "conv"] == ["a", "b", "down", "up"]
    assert [node.name for node in net._engine.nodes if node.kind == "pointwise"] == ["down"]  # Its sigmoid.


def test_voxelising_goes_in_front_and_a_leaky_slope_is_given(convert, tmp_path):
    options = *VOXELS, "--dtype", "fp32", "--max-sites", "555", "--leaky-slope", "0.25"
    assert convert(*options, down={"activation": "LeakyReLU"}) == 0
    net, [points] = tapconv.load(tmp_path / "net.tap"), make_points(400)
    x, _ = tapconv.voxelize(points, (0.5, 0.5, 0.25), (-4, -3, -1, 4, 3, 1))
    expected, _ = by_the_reference(x.features, x.coords[:, [0, 3, 2, 1]], lambda y: y.where(y > 0, y / 4))
    assert_same(net(points), expected, TOLERANCES[torch.float32])
    assert net.max_sites == (555, 240)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"b": {"precision": "int8"}}, "node 'b' (SparseConvolution) asks for int8"),
        ({"sum": {"output_precision": "int8"}}, "node 'sum' (Add) asks for int8"),
        ({"down": {"activation": "LeakyReLU"}}, "give --leaky-slope"),
        ({"down": {"activation": "Tanh"}}, "activation 'Tanh'"),
        ({"down": {"kernel_size": [3, 3, 1]}}, "for the kernel [3, 3, 1]"),
        ({"down": {"stride": None}}, "lacks the attribute stride"),
        ({"down": {"stride": "two"}}, "stride of the wrong type"),
        ({"down": {"stride": [0, 0, 0]}}, "stride must be positive"),
        ({"down": {"output_bound": -1}}, "capacity must be between 1 and"),
        ({"up": {"rulebook": "other"}}, "no strided layer before it has the rulebook 'other'"),
        ({"dense": {"output_layout": "NCHW32"}}, "only NCHW"),
        ({"dense": {"output_shape": [1, 6, 5, 6, 9]}}, "the layers before it give [1, 6, 5, 6, 8]"),
        ({"map": {"dims": [1, 7]}}, "node 'map' (Reshape)"),
        ({"nodes": NODES | {"relu": ("Softmax", ["sum"], {})}}, "node 'relu' (Softmax) is not of libspconv's dialect"),
        ({"nodes": NODES | {"relu": ("Relu", ["later"], {})}}, "reads 'later'"),
        ({"nodes": NODES | {"sum": ("Add", ["a"], {})}}, "wrong number of inputs"),
        ({"nodes": NODES | {"b": conv("absent", "a", subm=1)}}, "'absent.weight', which is not in the file"),
        ({"outputs": ["nothing"]}, "no node gives the output 'nothing'"),
    ],
)
def test_a_graph_that_cannot_be_converted_is_refused_in_one_line(convert, tmp_path, capsys, changes, message):
    assert convert(**changes) == 1
    error = capsys.readouterr().err
    assert message in error
    assert error.count("\n") == 1
    assert not (tmp_path / "net.tap").exists()


def test_bad_files_and_options_are_refused(convert, tmp_path, capsys, monkeypatch):
    source, target = tmp_path / "model.onnx", str(tmp_path / "net.tap")
    assert convert(*VOXELS[:-1], "9") == 1
    assert "make the grid [40, 12, 16], but the graph's is [9, 12, 16]" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        convert(*VOXELS[:4])
    assert main(["convert", str(source), str(source)]) == 1
    assert "is the ONNX file itself" in capsys.readouterr().err
    source.write_bytes(source.read_bytes()[:500])
    assert main(["convert", str(source), target]) == 1
    assert "model.onnx: it is not an ONNX file, or is truncated" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert main(["convert", str(source), target]) == 1
    assert "pip install onnx" in capsys.readouterr().err


@pytest.fixture
def scan(tmp_path):
    def save(points):
        np.save(tmp_path / "scan.npy", points.numpy())
        return str(tmp_path / "scan.npy")

    return save


def test_run_prints_the_network_its_memory_and_each_nodes_time(capsys, scan, device):
    [points] = make_points(300)
    assert main(["run", str(STORED / "detector-v1.tap"), scan(points), "--device", device]) == 0
    output = capsys.readouterr().out
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if line.startswith("|")]
    nodes = tapconv.load(STORED / "detector-v1.tap")._engine.nodes
    assert [row[:2] for row in rows[2:]] == [[node.name, node.kind] for node in nodes]
    assert rows[2][3] == f"{len(tapconv.voxelize(points, (0.5, 0.5, 0.25), (-4, -3, -1, 4, 3, 1))[0])} x 4"
    assert sum(float(row[-1]) for row in rows[2:]) > 0
    for fact in "MiB of workspace", "output: float16 1 x 6 x 8 x 3", "ms for the whole network":
        assert fact in output


def test_run_makes_voxels_for_a_network_that_takes_them(capsys, scan):
    assert main(["run", str(STORED / "segmenter-v1.tap"), scan(make_points(200)[0][:, :3]), "--voxel-size", "0.5"]) == 0
    output = capsys.readouterr().out
    for fact in "lie in the grid 9 x 12 x 14", "takes 4 values, so zeros are added", "scores.0: float32 2 x 2":
        assert fact in output


def test_run_reports_an_overflow_and_a_bad_file(capsys, scan, tmp_path):
    assert main(["run", str(STORED / "detector-v1.tap"), scan(make_points(20000)[0])]) == 1
    assert "sites on level 0 (voxels), whose capacity is 600" in capsys.readouterr().err
    (tmp_path / "cut.tap").write_bytes((STORED / "detector-v1.tap").read_bytes()[:100])
    assert main(["run", str(tmp_path / "cut.tap")]) == 1
    assert "cut.tap: the file is truncated" in capsys.readouterr().err
