"""`tapconv convert`: the ONNX dialect of NVIDIA's libspconv, run as a model and exported like any other."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tapconv import functional
from tapconv._network.export import checked_max_sites, save
from tapconv._network.trace import trace
from tapconv._tensor import SparseTensor
from tapconv.functional._voxelize import voxelize

_OPERATORS = "SparseConvolution", "Add", "QuantAdd", "Relu", "ScatterDense", "Reshape", "Transpose"
_DEFAULT_BOUND = 150_000  # The dialect's `output_bound` where a node has none.


class Voxels(NamedTuple):
    """How to voxelise points in front of the graph."""

    size: Sequence[float]
    bounds: Sequence[float]


def convert(
    source: Path,
    path: Path,
    dtype: torch.dtype = torch.float16,
    max_sites: int | None = None,
    voxels: Voxels | None = None,
    leaky_slope: float | None = None,
) -> None:
    checked_max_sites(max_sites)
    if path.exists() and path.samefile(source):
        raise ValueError(f"{path} is the ONNX file itself")
    try:
        model = _Graph(_read(source), dtype, voxels, leaky_slope).eval()
        program = trace(model, model.example())
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    bounds = {name: layer.get("output_bound", _DEFAULT_BOUND) for name, layer in model.layers()}
    inner = [bounds.get(level.name, max(bounds.values())) for level in program.levels[1:]]
    save(program, [max_sites or model.first.get("output_bound", _DEFAULT_BOUND), *inner], path)


def _read(source: Path) -> Any:
    try:
        import onnx
        from google.protobuf.message import DecodeError
    except ImportError as error:
        raise ImportError("converting ONNX needs the onnx package: pip install onnx") from error
    try:
        return onnx.load_model_from_string(source.read_bytes()).graph
    except DecodeError:
        raise ValueError("it is not an ONNX file, or is truncated") from None


class _Node(torch.nn.Module):
    """One node of the graph. `calls` has the input and the geometry of each strided layer so far, by its rulebook."""

    def __init__(self, node: Any, weights: dict[str, Any], dtype: torch.dtype, leaky_slope: float | None) -> None:
        from onnx.helper import get_attribute_value

        super().__init__()
        self.operator, self.label = node.op_type, f"node {node.name!r} ({node.op_type})"
        if self.operator not in _OPERATORS or node.domain not in ("", "ai.onnx"):
            raise ValueError(f"{self.label} is not of libspconv's dialect, which has {', '.join(_OPERATORS)}")
        values = {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}
        self._attributes = {
            name: v.decode(errors="replace") if isinstance(v, bytes) else v for name, v in values.items()
        }
        if "int8" in (self.get("precision", ""), self.get("output_precision", "")):
            raise ValueError(f"{self.label} asks for int8, which tapconv does not have: export the model in fp16")
        is_conv = self.operator == "SparseConvolution"
        self.inputs = list(node.input[:1] if is_conv else node.input)
        self.weights = [self._weight(weights, name).to(dtype) for name in node.input[1:] if is_conv and name]
        operands = 2 if self.operator.endswith("Add") else 1
        if len(node.output) != 1 or len(self.inputs) != operands or (is_conv and len(self.weights) not in (1, 2)):
            raise ValueError(f"{self.label} has the wrong number of inputs or outputs")
        self.output, self.leaky_slope = node.output[0], leaky_slope

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute of the type of the `default`. One without a default is a list of integers."""
        value = self._attributes.get(name, default)
        if value is None:
            raise ValueError(f"{self.label} lacks the attribute {name}")
        is_list = default is None or isinstance(default, list)
        if not (
            isinstance(value, list) and all(isinstance(n, int) for n in value)
            if is_list
            else type(value) is type(default)
        ):
            raise ValueError(f"{self.label} has the attribute {name} of the wrong type: {value!r}")
        return value

    def _weight(self, weights: dict[str, Any], name: str) -> Tensor:
        from onnx import TensorProto, numpy_helper

        if name not in weights or weights[name].data_location == TensorProto.EXTERNAL:
            raise ValueError(f"{self.label} needs the weight {name!r}, which is not in the file")
        if weights[name].data_type not in (TensorProto.FLOAT16, TensorProto.FLOAT):
            raise ValueError(f"the weight {name!r} must be float16 or float32; tapconv does not have int8")
        return torch.tensor(numpy_helper.to_array(weights[name]))

    def forward(self, operands: list[Any], calls: dict[str, Any]) -> Any:
        x = operands[0]
        if self.operator == "SparseConvolution":
            y = self._convolve(x, calls)
            return y.with_features(self._activate(y.features))
        if self.operator == "Relu":
            return x.with_features(x.features.relu()) if isinstance(x, SparseTensor) else x.relu()
        if self.operator.endswith("Add"):
            return x + operands[1]
        if isinstance(x, SparseTensor) != (self.operator == "ScatterDense"):
            raise ValueError("its input is " + ("sparse" if isinstance(x, SparseTensor) else "dense already"))
        if self.operator == "ScatterDense":
            return self._scatter(x)
        return x.reshape(self.get("dims")) if self.operator == "Reshape" else x.permute(self.get("dims"))

    def _convolve(self, x: SparseTensor, calls: dict[str, Any]) -> SparseTensor:
        weight, bias = (*self.weights, None)[:2]
        assert weight is not None
        kernel, rulebook = self.get("kernel_size"), self.get("rulebook", "")
        if list(weight.shape[1:-1]) != kernel:
            raise ValueError(f"its weight {list(weight.shape)} is not [C_out, *kernel, C_in] for the kernel {kernel}")
        if self.get("subm", 0):
            return functional.submanifold_conv(x, weight, bias, self.get("dilation"))
        if self.get("inverse", 0):
            if rulebook not in calls:
                raise ValueError(
                    f"it is an inverse layer, but no strided layer before it has the rulebook {rulebook!r}"
                )
            sites, (stride, padding, dilation), was_transposed = calls[rulebook]
            inverse = functional.sparse_conv if was_transposed else functional.sparse_conv_transpose
            return inverse(x, weight, bias, stride, padding, dilation, sites=sites)
        geometry, transposed = [self.get(name) for name in ("stride", "padding", "dilation")], self.get("transposed", 0)
        if transposed and (any(self.get("output_padding", [0])) or max(geometry[2]) > 1):
            raise ValueError("a transposed layer can have no output_padding and no dilation")
        if rulebook:
            calls[rulebook] = x, geometry, transposed
        if math.prod(kernel + geometry[0]) == 1 and not any(geometry[1]):  # As in spconv, it keeps its input's rows.
            return functional.submanifold_conv(x, weight, bias)
        return (functional.sparse_conv_transpose if transposed else functional.sparse_conv)(x, weight, bias, *geometry)

    def _activate(self, features: Tensor) -> Tensor:
        activation = self.get("activation", "None")
        if activation == "LeakyReLU":
            if self.leaky_slope is None:
                raise ValueError("it has a LeakyReLU, whose slope the file does not store: give --leaky-slope")
            return F.leaky_relu(features, self.leaky_slope)
        if activation not in ("None", "ReLU", "Sigmoid"):
            raise ValueError(f"its activation {activation!r} is not None, ReLU, Sigmoid or LeakyReLU")
        return features if activation == "None" else features.relu() if activation == "ReLU" else features.sigmoid()

    def _scatter(self, x: SparseTensor) -> Tensor:
        if (layout := self.get("output_layout", "NCHW")) != "NCHW":
            raise ValueError(f"its output_layout is {layout}, but only NCHW is supported")
        shape = [1, x.shape[1], *x.spatial_shape]
        if self.get("output_shape", shape) != shape:
            raise ValueError(f"its output_shape is {self.get('output_shape')}, but the layers before it give {shape}")
        return x.dense()


class _Graph(torch.nn.Module):
    def __init__(self, graph: Any, dtype: torch.dtype, voxels: Voxels | None, leaky_slope: float | None) -> None:
        super().__init__()
        weights = {tensor.name: tensor for tensor in graph.initializer}
        for index, node in enumerate(graph.node):
            name = re.sub(r"\W", "_", node.name) or node.op_type
            self.add_module(
                f"{name}_{index}" if hasattr(self, name) else name, _Node(node, weights, dtype, leaky_slope)
            )
        self._inputs = [value.name for value in graph.input if value.name not in weights]
        self._outputs = [value.name for value in graph.output]
        self._dtype, self._voxels = dtype, voxels
        if len(self._inputs) != 1 or not self._outputs or not any(layer.weights for _, layer in self.layers()):
            raise ValueError("the graph must have one input, a SparseConvolution and an output")
        self._grid = self.first.get("input_spatial_shape")

    def layers(self) -> list[tuple[str, _Node]]:
        return [(name, layer) for name, layer in self.named_children() if isinstance(layer, _Node)]

    @property
    def first(self) -> _Node:
        return next(layer for _, layer in self.layers() if layer.weights)

    def example(self) -> tuple[Tensor, ...]:
        """No call depends on the number of sites, so one will do."""
        channels = self.first.weights[0].shape[-1]
        if self._voxels is None:
            return torch.ones(1, channels, dtype=self._dtype), torch.zeros(1, 1 + len(self._grid), dtype=torch.int32)
        if channels < 3 or len(self._grid) != 3:
            raise ValueError("a graph that takes points needs three axes, and three input channels or more")
        return (F.pad(torch.tensor([self._voxels.bounds[:3]]), (0, channels - 3)),)

    def forward(self, features: Tensor, coords: Tensor | None = None) -> Any:
        if coords is None:
            features, coords = self._voxelize(features)
        values: dict[str, Any] = {self._inputs[0]: SparseTensor(features, coords, self._grid, batch_size=1)}
        calls: dict[str, Any] = {}
        for _, layer in self.layers():
            if missing := [name for name in layer.inputs if name not in values]:
                raise ValueError(f"{layer.label} reads {missing[0]!r}, which no node before it gives")
            try:
                values[layer.output] = layer([values[name] for name in layer.inputs], calls)
            except (ValueError, TypeError, RuntimeError, IndexError) as error:
                raise ValueError(f"{layer.label}: {error}") from None
        if missing := [name for name in self._outputs if name not in values]:
            raise ValueError(f"no node gives the output {missing[0]!r}")
        results = {name: values[name] for name in self._outputs}
        return results if len(results) > 1 else results[self._outputs[0]]

    def _voxelize(self, points: Tensor) -> tuple[Tensor, Tensor]:
        assert self._voxels is not None
        orders = {layer.get("format", "") for _, layer in self.layers() if layer.operator == "ScatterDense"}
        if orders not in ({"xyz"}, {"zyx"}):
            raise ValueError("no ScatterDense node says whether the axes are xyz or zyx, so points cannot be voxelised")
        x = voxelize(points, *self._voxels, dtype=self._dtype)[0]
        axes = [0, 1, 2] if orders == {"xyz"} else [2, 1, 0]
        made = [x.spatial_shape[axis] for axis in axes]
        if any(cells > extent for cells, extent in zip(made, self._grid, strict=True)):
            raise ValueError(f"the voxel size and the bounds make the grid {made}, but the graph's is {self._grid}")
        return x.features, x.coords[:, [0, *(1 + axis for axis in axes)]]
