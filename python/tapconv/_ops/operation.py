"""Makes an operation's eager form and its PyTorch operator from one definition.

A definition starts with a function that gives the results' shapes, whose annotations are the schema. It then adds the
native call, the PyTorch fallback and any derivative. Calling the operation takes one of three ways:

- A plain eager call goes straight to a back end, through an `autograd.Function` if a gradient is recorded. An operator
  would cost more than a small layer does.
- Under a tracer or a dispatch mode it calls `torch.ops.tapconv.NAME`, whose autograd kernel is that same function.
- Under `torch.func` it calls that function, which is where PyTorch peels off its transforms.

Derivatives call operations in turn, and so reach every order on each of the three.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor, library
from torch._C import _functorch
from torch.autograd import Function, forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils.flop_counter import flop_registry

from tapconv import _core
from tapconv._backends.choice import choice_for
from tapconv._backends.pytorch.pairs import PairMap
from tapconv._ops.cache import unchanged
from tapconv._ops.schema import NO_MAP, MapNode, Schema, handle_for, map_in, replaced
from tapconv._tracing import is_compiling_model, is_jit_tracing, is_watched, untraced

_P = ParamSpec("_P")
_R = TypeVar("_R")
_F = TypeVar("_F", bound=Callable[..., Any])

LIBRARY = library.Library("tapconv", "FRAGMENT")
OPERATIONS: dict[str, "Operation[..., Any]"] = {}
_PLAIN = Tensor, torch.nn.Parameter


class Operation(Generic[_P, _R]):
    def __init__(
        self,
        shapes: Callable[_P, _R],
        native_name: str | None = None,
        creates_sites: bool = False,
        capturable: bool = False,
    ) -> None:
        """
        Args:
            shapes: Allocates the results, and leaves them empty.
            native_name: By which a back end says that it supports the operation, if that is not its own.
            creates_sites: Whether the number of rows depends on the data.
            capturable: Whether the CUDA graphs of `torch.compile` may hold it: it never waits and uses no cached map.
        """
        self.name, self.shapes = shapes.__name__, shapes
        self.__name__ = self.name  # FX calls a node's target by it.
        self._native_name = native_name or self.name
        self._creates_sites = creates_sites
        self._schema = Schema(shapes)
        self._first, self._mapped = self._schema.tensors[0], self._schema.mapped
        self._operands = slice(self._first, None if self._schema.variadic else self._schema.tensors[-1] + 1)
        self._function: Any = _transformable_function(self)
        self.record: Any = None  # As `run`, but through autograd. None without a derivative.
        self._metal: Callable[..., Any] | None = None
        OPERATIONS[self.name] = self

        unsafe = None if capturable else getattr(torch.Tag, "cudagraph_unsafe", None)
        LIBRARY.define(self.name + self._schema.text, tags=(torch.Tag.pt2_compliant_tag, *filter(None, [unsafe])))
        self._operator = getattr(torch.ops.tapconv, self.name).default
        LIBRARY.impl(self.name, untraced(self._kernel), "CompositeExplicitAutograd")
        LIBRARY.impl(self.name, untraced(self._autograd_kernel), "Autograd")
        library.register_fake(self._operator, self._fake_kernel, lib=LIBRARY)

    def native(self, function: _F) -> _F:
        """Calls the compiled library, which checks the arguments."""
        self._native = function
        return function

    def pytorch(self, function: _F) -> _F:
        """The fallback. Its arguments have been checked."""
        self._pytorch = function
        return function

    def metal(self, function: _F) -> _F:
        """On Apple's GPUs. It takes the fallback's arguments, and returns None to leave a call to the fallback."""
        self._metal = function
        return function

    def derivative(self, setup_context: Callable[..., None], backward: Callable[..., Sequence[Any]]) -> None:
        """As in `autograd.Function`, except that `backward` may stop after the last argument that has a gradient."""
        self._setup_context, self._backward = setup_context, backward

        def forward(ctx: Any, *arguments: Any) -> Any:
            results = self.run(arguments)
            setup_context(ctx, arguments, results)
            return results

        # For plain eager calls. `Function.apply`, and the `setup_context` that `torch.func` needs, would each cost more
        # than a small layer does.
        self.record = _bare_apply(_function_type(self.name, forward=forward, backward=self._function.backward))

    def flops(self, count: _F) -> _F:
        """For `FlopCounterMode`. In PyTorch 2.4, `register_flop_formula` has no effect."""
        flop_registry[self._operator.overloadpacket] = lambda *values, out_val=None: count(*self._resolved(values))
        return count

    def __call__(self, *arguments: _P.args, **_: _P.kwargs) -> _R:
        if is_watched() or type(arguments[self._first]) not in _PLAIN:
            return self._call_watched(arguments)  # type: ignore[no-any-return]
        if self.record is not None and is_recorded(arguments[self._operands]):
            return self.record(*arguments)  # type: ignore[no-any-return]
        return self.run(arguments)  # type: ignore[no-any-return]

    def check(self, *arguments: Any) -> Any:
        """Refuses what the library would, by a call on the meta device. Returns that call's results."""
        first = self._schema.names[self._first]
        device = arguments[self._first].device

        def on_meta(value: Any, name: str) -> Any:
            if not isinstance(value, Tensor):
                return value.meta if isinstance(value, PairMap) else value
            if value.device != device:
                raise ValueError(f"{name} is on {value.device}, but {first} is on {device}")
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")

        names = self._schema.names + self._schema.names[-1:] * len(arguments)
        return self._native(*[replaced(a, partial(on_meta, name=n)) for a, n in zip(arguments, names, strict=False)])

    def run(self, arguments: tuple[Any, ...]) -> Any:
        """The call of the back end. Callers that know that nothing watches or records may come here at once."""
        map = NO_MAP if self._mapped is None else arguments[self._mapped].map
        if type(map) is _core.Map:  # A map stays with the back end that built it.
            return self._native(*arguments)
        if map is not NO_MAP and type(map) is MapNode and map.handle is not None:
            return self._call_operator(arguments)  # The forward pass ran under a mode that has ended since.
        device = arguments[self._first].device
        if isinstance(map, PairMap) or not choice_for(device)[self._native_name]:
            self.check(*arguments)
            return self._run_in_python(device, *arguments)
        results = self._native(*arguments)
        return self.shapes(*arguments) if self._creates_sites and device.type == "meta" else results  # type: ignore[call-arg]

    def arguments_from(self, values: Sequence[Any]) -> list[Any]:
        """The operation's arguments, from those of its operator."""
        return self._schema.unflatten(values)

    def _run_in_python(self, device: torch.device, *arguments: Any) -> Any:
        results = self._metal(*arguments) if self._metal and choice_for(device).metal else None
        return self._pytorch(*arguments) if results is None else results

    def _call_watched(self, arguments: Sequence[Any]) -> Any:
        if is_dynamo_compiling():
            return self._call_operator(arguments)
        if is_jit_tracing():  # It would record the number of sites as a constant.
            raise RuntimeError("tapconv's operations cannot be recorded by torch.jit.trace: use torch.export")
        if not torch._C._are_functorch_transforms_active():
            return self._call_operator(arguments)
        return _untracked(self._function.apply(*arguments), differentiable=self.record is not None)

    def _call_operator(self, arguments: Sequence[Any]) -> Any:
        results = self._operator(*self._schema.flatten(arguments, arguments[self._first].device))
        return tuple(results) if isinstance(results, list) else results

    def _call_unrecorded(self, *arguments: Any) -> Any:
        if not is_watched() and type(arguments[self._first]) in _PLAIN:
            return self.run(arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return self._call_operator(arguments)

    def _resolved(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """The operator's arguments as the operation's, with maps in place of their nodes."""
        arguments = self._schema.unflatten(values)
        return tuple(replaced(a, lambda x: map_in(x) if isinstance(x, MapNode) else x) for a in arguments)

    def _kernel(self, *values: Any) -> Any:
        arguments = self._resolved([unchanged(value) if isinstance(value, Tensor) else value for value in values])
        if self._mapped is not None and type(map := arguments[self._mapped].map) is MapNode and map.handle is not None:
            raise RuntimeError("a map cannot be copied, as by a hook that moves saved tensors out of a compiled graph")
        results = self.run(arguments)
        if isinstance(results, (_core.Map, PairMap)):
            return handle_for(results, arguments[self._first].device)
        if not self._creates_sites:
            return results
        # A tracer assumes that each result starts its own memory, but the library may put several in one block.
        return results.clone() if isinstance(results, Tensor) else tuple(result.clone() for result in results)

    def _fake_kernel(self, *values: Any) -> Any:
        arguments = self._schema.unflatten([unchanged(v) if isinstance(v, Tensor) else v for v in values])
        return self.shapes(*arguments)  # type: ignore[call-arg]

    def _autograd_kernel(self, *values: Any) -> Any:
        if self.record is not None:
            arguments = self._schema.unflatten(values)
            if is_recorded(arguments[self._operands]):
                return _bare_apply(self._function)(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return self._operator(*values)


def operation(**options: Any) -> Callable[[Callable[_P, _R]], Operation[_P, _R]]:
    return lambda shapes: Operation(shapes, **options)


def is_recorded(operands: Sequence[Any]) -> bool:
    if torch.is_grad_enabled():
        for operand in operands:
            if operand is not None and operand.requires_grad:
                return True
    # Forward mode is not supported. Autograd says so, whereas bypassing it would drop the tangents in silence.
    return forward_ad._current_level >= 0


def created_rows(like: Tensor, most: Callable[[], int]) -> int:
    """For `shapes`: a number of rows that depends on the data. Without a tracer, the `most` that there can be."""
    shapes = getattr(getattr(like, "fake_mode", None), "shape_env", None)
    if shapes is None:
        return most()
    if is_compiling_model() and isinstance(like.shape[0], int) and not like.shape[0]:
        return 0
    # `new_dynamic_size` would have Dynamo break its graph here, unless it was compiling with `fullgraph`.
    rows: int = shapes.create_unbacked_symint()
    sys.modules["torch.fx.experimental.symbolic_shapes"]._constrain_range_for_size(rows, min=0)
    return rows


def _transformable_function(op: Operation[..., Any]) -> Any:
    def setup_context(ctx: Any, arguments: Sequence[Any], results: Any) -> None:
        if op.record is not None:
            op._setup_context(ctx, arguments, results)

    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        results = op._backward(ctx, *grads)
        return *results, *(None,) * (len(ctx.needs_input_grad) - len(results))

    def vmap(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        """One call for each member of the batch."""
        leaves, layout = torch.utils._pytree.tree_flatten(arguments)
        pairs = list(zip(leaves, torch.utils._pytree.tree_leaves(dims), strict=True))
        if not info.batch_size:  # A sum of no members stands in for one, to give the results' shapes.
            pairs = [(x if dim is None else x.sum(dim, keepdim=True, dtype=x.dtype), dim) for x, dim in pairs]
        members = [[x if dim is None else x.select(dim, i) for x, dim in pairs] for i in range(info.batch_size or 1)]
        results = [op(*torch.utils._pytree.tree_unflatten(member, layout)) for member in members]
        if op._creates_sites or not isinstance(results[0], (Tensor, tuple)) or isinstance(results[0], MapNode):
            raise RuntimeError(
                f"vmap can map over features, weights and points, but {op.name} was given a batch of sites"
            )
        if isinstance(results[0], Tensor):
            return torch.stack(results)[: info.batch_size], 0
        groups = zip(*results, strict=True)
        stacks = tuple(None if same[0] is None else torch.stack(same)[: info.batch_size] for same in groups)
        return stacks, tuple(None if stack is None else 0 for stack in stacks)

    return _function_type(
        op.name, forward=op._call_unrecorded, setup_context=setup_context, backward=backward, vmap=vmap
    )


def _function_type(name: str, **methods: Callable[..., Any]) -> Any:
    members = {key: staticmethod(method) for key, method in methods.items()}
    return type(name.title().replace("_", ""), (Function,), members)


def _bare_apply(function: Any) -> Any:
    return super(Function, function).apply


def _untracked(value: Any, differentiable: bool) -> Any:
    """A result without a derivative needs no wrapper of `torch.func.grad`, and sites may outlive the transform."""
    if type(value) is tuple:
        return tuple(_untracked(member, differentiable) for member in value)
    if not isinstance(value, Tensor) or (differentiable and value.is_floating_point()):
        return value
    while _functorch.is_gradtrackingtensor(value):
        value = _functorch.get_unwrapped(value)
    return value
