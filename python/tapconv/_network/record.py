"""Records one real call of a model as a graph of the kind that the passes of `tapconv.compile` take.

Dynamo would break its graph wherever a model reads a number back, as many do for their grid and batch size, and a file
must hold the whole network. So the model runs on the example, and each call that depends on the inputs becomes a node.
A call that writes to a tensor becomes that tensor's new node, so the graph itself has no writes.
"""

import contextlib
import inspect
import linecache
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx import Graph, Node
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from tapconv._graph.nodes import WRITES
from tapconv._sites import _in_least_box
from tapconv.functional._voxelize import voxelize
from tapconv.nn import GroupNorm

PLACE = "tapconv_place"  # In a node's `meta`.
VALUES = "tapconv_values"  # There too, for a constant and for the coordinates of new sites.
_OF_FEATURES = "tapconv_of_features"

_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parents[1]
_READS = {"tolist", "item", "numpy", "__array__", "__bool__", "__int__", "__index__", "__float__", "is_nonzero"}
_READS |= {"equal", "allclose", "__contains__"}
_OPEN_GRIDS = {
    inspect.unwrap(_in_least_box).__code__: (
        "sites on an open grid, as those of MinkowskiEngine and torchsparse always are: "
        "use tapconv's SparseTensor, and give it a spatial_shape"
    ),
    inspect.unwrap(voxelize).__code__: "voxelize without bounds: give it the bounds",
}


class Place(NamedTuple):
    """Where a model made a call."""

    module: str = ""
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        words = [f"in {self.module}"] if self.module else []
        if self.file:
            source = linecache.getline(self.file, self.line).strip()
            words.append(f"at {self.file}:{self.line}" + (f" ({source})" if source else ""))
        return " ".join(words) or "in the model"


def refuse(what: str, place: Place) -> NoReturn:
    raise ValueError(f"cannot export {what}, {place}")


def written_through_a_view() -> None:
    """The target of a node for a tensor whose memory has been written to by way of another tensor."""


def group_norm(coords: Tensor, features: Tensor, groups: int, weight: Any, bias: Any, eps: float) -> None:
    """The target of a node for a whole `nn.GroupNorm`."""


def require_eval(model: Module) -> None:
    if training := [name or type(model).__name__ for name, layer in model.named_modules() if layer.training]:
        raise ValueError(f"{training[0]} is in training mode: call eval() on the model before exporting it")


class _Watcher(TorchDispatchMode):
    """Under any dispatch mode, tapconv's operations call their operators, which the recorder can see.

    This one notes the storages that are written to. Version counters would miss writes in inference mode.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.written: list[torch.UntypedStorage] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for index, parameter in enumerate(function._schema.arguments):
            if parameter.alias_info is not None and parameter.alias_info.is_write:
                given = args[index] if index < len(args) else kwargs.get(parameter.name)
                self.written += _storages(given)
        return function(*args, **kwargs)


class Recorder(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.graph = Graph()
        self.reads: list[Place] = []  # Where the model took numbers from coordinates.
        self._watcher, self._thread = _Watcher(), threading.get_ident()
        self._fake_mode = FakeTensorMode()
        self._nodes: Any = WeakIdKeyDictionary()  # Of each tensor that depends on the inputs.
        self._writers: Any = WeakIdKeyDictionary()  # The last node that wrote to each storage.
        self._names: dict[Module, str] = {}
        self._caller: FrameType | None = None
        self.inputs = [self._bound(tensor, self._placeholder(Place())) for tensor in inputs]
        self.inputs[0].meta[_OF_FEATURES] = True

    @contextlib.contextmanager
    def recording(self, caller: FrameType | None) -> Iterator[None]:
        """Frames from the `caller` outwards are not the model's."""
        self._caller = caller
        try:
            with register_module_forward_hook(self._after_module, with_kwargs=True), self._watcher, self:
                yield
        finally:
            self._caller = None

    def node_of(self, tensor: Tensor, place: Place) -> Node:
        """A tensor that does not depend on the inputs is a constant, with the values that it has now."""
        node: Node | None = self._nodes.get(tensor)
        writer = self._writer_of(tensor)
        if writer is not None and (node is None or node < writer):
            node = self.graph.call_function(written_through_a_view, (writer,))
            node.meta |= {PLACE: writer.meta[PLACE], WRITES: [], _OF_FEATURES: writer.meta[_OF_FEATURES]}
            return self._bound(tensor, node)
        if node is None:
            node = self._placeholder(place)
            node.meta |= {VALUES: tensor.detach().to("cpu", copy=True), "example_value": self._fake(tensor)}
        return node

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if not any(tensor in self._nodes or self._writer_of(tensor) is not None for tensor in tensors):
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        if name in _READS:
            self._note_read(name, tensors)
            return function(*args, **kwargs)

        self._watcher.written = []
        result = function(*args, **kwargs)
        written = self._watcher.written
        if name == "__set__" and function.__self__.__name__ == "data":
            written = _storages(args[0])
        is_new = not any(result is tensor for tensor in tensors)
        if written or (is_new and any(isinstance(leaf, Tensor) for leaf in tree_leaves(result))):
            self._add_call(function, args, kwargs, result, written)
        return result

    def _after_module(self, module: Module, args: Any, kwargs: Any, result: Any) -> None:
        """Makes one node of a group norm. Its own calls are many, and are left without a reader."""
        if threading.get_ident() == self._thread and type(module).forward is GroupNorm.forward:
            x = args[0] if args else kwargs["x"]
            operands = x.sites._coords, x.features, module.num_groups, module.weight, module.bias, module.eps
            with torch._C.DisableTorchFunction():
                self._add_call(group_norm, operands, {}, result.features, [], module)

    def _add_call(
        self, function: Any, args: Any, kwargs: Any, result: Any, written: list[Any], module: Module | None = None
    ) -> None:
        place = self._place()
        place = place._replace(module=self._names.get(module, place.module)) if module else place
        args, kwargs = tree_map_only(Tensor, lambda tensor: self.node_of(tensor, place), (tuple(args), kwargs))
        name = getattr(function, "__name__", "call")
        if name == "__get__":
            node = self.graph.call_function(getattr, (*args, function.__self__.__name__))
        elif getattr(Tensor, name, None) is function or inspect.ismethoddescriptor(function):
            node = self.graph.call_method(name, args, kwargs)
        else:
            node = self.graph.create_node("call_function", function, args, kwargs, name="call")
        of_features = any(source.meta.get(_OF_FEATURES) for source in node.all_input_nodes)
        node.meta |= {PLACE: place, WRITES: [], _OF_FEATURES: of_features}
        if function is torch.ops.tapconv.own_sites.default:
            node.meta[VALUES] = result.to("cpu", copy=True)
        for storage in written:
            self._writers[storage] = node
        if isinstance(result, Tensor):
            self._bound(result, node)
        elif isinstance(result, (tuple, list)):
            for index, member in enumerate(result):
                if isinstance(member, Tensor):
                    part = self.graph.call_function(operator.getitem, (node, index))
                    are_sites = function is torch.ops.tapconv.voxelize.default and index == 0
                    part.meta |= {PLACE: place, WRITES: [], _OF_FEATURES: of_features and not are_sites}
                    self._bound(member, part)
            node.meta["example_value"] = tree_map_only(Tensor, self._fake, list(result))

    def _note_read(self, name: str, tensors: list[Tensor]) -> None:
        place = self._place()
        for frame in self._frames():
            if frame.f_code in _OPEN_GRIDS:
                refuse(_OPEN_GRIDS[frame.f_code], place)
        if any(self.node_of(tensor, place).meta.get(_OF_FEATURES) for tensor in tensors):
            refuse(f"{name.strip('_')}, which reads the values of features into Python", place)
        if not any(Path(frame.f_code.co_filename).is_relative_to(_LIBRARIES[1]) for frame in self._callers()):
            self.reads.append(place)

    def _callers(self) -> Iterator[FrameType]:
        """The frames from the call that is being recorded up to the model's innermost one."""
        for frame in self._frames():
            if not _is_library(frame):
                return
            if frame.f_code.co_filename != __file__:
                yield frame

    def _frames(self) -> Iterator[FrameType]:
        frame = inspect.currentframe()
        while frame is not None and frame is not self._caller:
            yield frame
            frame = frame.f_back

    def _place(self) -> Place:
        frames = list(self._frames())
        calls = (frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "forward")
        modules = [module for module in calls if isinstance(module, Module)]
        if modules and modules[-1] not in self._names:
            require_eval(modules[-1])
            self._names |= {layer: name for name, layer in modules[-1].named_modules()}
        module = next((self._names[module] for module in modules if module in self._names), "")
        own = next((frame for frame in frames if not _is_library(frame)), None)
        return Place(module) if own is None else Place(module, own.f_code.co_filename, own.f_lineno)

    def _placeholder(self, place: Place) -> Node:
        with self.graph.inserting_before(None):  # The passes take constants to come first.
            node = self.graph.placeholder("value")
        node.meta[PLACE] = place
        return node

    def _bound(self, tensor: Tensor, node: Node) -> Node:
        self._nodes[tensor] = node
        node.meta["example_value"] = self._fake(tensor)
        return node

    def _fake(self, tensor: Tensor) -> Tensor:
        with torch._C._DisableTorchDispatch():
            shaped = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            return FakeTensor(self._fake_mode, shaped, torch.device("cpu"))

    def _writer_of(self, tensor: Tensor) -> Node | None:
        has_storage = self._writers and torch._C._has_storage(tensor)
        return self._writers.get(tensor.untyped_storage()) if has_storage else None


def record(model: Callable[..., Any], inputs: Sequence[Tensor], flatten: Callable[[Any], Sequence[Tensor]]) -> Recorder:
    """Calls the model on copies of the inputs. The graph's output is what `flatten` makes of the result."""
    with torch.inference_mode(False), torch.no_grad():
        inputs = [tensor.detach().clone() for tensor in inputs]
        recorder = Recorder(inputs)
        with recorder.recording(inspect.currentframe()):
            outputs = flatten(model(*inputs))
        recorder.graph.output([recorder.node_of(tensor, Place()) for tensor in outputs])
    return recorder


def _storages(values: Any) -> list[torch.UntypedStorage]:
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
    return [tensor.untyped_storage() for tensor in tensors if torch._C._has_storage(tensor)]


def _is_library(frame: FrameType) -> bool:
    path = Path(frame.f_code.co_filename)
    return any(path.is_relative_to(library) for library in _LIBRARIES) or path.name == "contextlib.py"
