"""One adapter per library, so that all are timed by the same code."""

import abc
import contextlib
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

import tapconv
from benchmarks.internals import Work, build_map, falling_back
from benchmarks.suites.problems import Conv, Problem, Sites
from tapconv import functional

# From a library's sparse tensor to another. An inverse layer writes onto the sites of the second argument.
Step = Callable[[Any, Any], Any]


class Library(abc.ABC):
    """Its sparse tensors may be of any type that has `features`."""

    module: ClassVar[str]  # what must be importable

    @classmethod
    def package(cls) -> str:
        return cls.module.partition(".")[0]

    @staticmethod
    def settings() -> contextlib.AbstractContextManager[None]:
        """What holds while the library is measured."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def tensor(self, features: Tensor, sites: Sites) -> Any:
        """A sparse tensor that has no maps yet."""

    @abc.abstractmethod
    def layer(self, conv: Conv, weight: Tensor, bias: Tensor | None, level: int) -> Step:
        """Layers whose finer sites are the same have the same `level`, for libraries that need a key to share maps."""

    def coords(self, x: Any) -> Any:
        return x.coords

    def with_features(self, x: Any, features: Tensor) -> Any:
        return x.with_features(features)

    def with_map(self, conv: Conv, x: Any, y: Any) -> Any:
        """An input on which the layer that made `y` from `x` finds its map again, or None if there is none."""
        return x

    def map_builder(self, problem: Problem, training: bool) -> Work | None:
        """The work from coordinates to all that forward needs, and backward too if `training`, if it is separable."""
        return None


class Tapconv(Library):
    module = "tapconv"

    def tensor(self, features: Tensor, sites: Sites) -> tapconv.SparseTensor:
        return tapconv.SparseTensor(features, *sites)

    def layer(self, conv: Conv, weight: Tensor, bias: Tensor | None, level: int) -> Step:
        stride, padding, groups = conv.stride, conv.padding, conv.groups
        if stride is None:
            return lambda x, _: functional.submanifold_conv(x, weight, bias, groups=groups)
        if conv.inverse:
            return lambda x, onto: functional.sparse_conv_transpose(x, weight, bias, stride, padding, 1, groups, onto)
        return lambda x, _: functional.sparse_conv(x, weight, bias, stride, padding, groups=groups)

    def map_builder(self, problem: Problem, training: bool) -> Work:
        geometry, submanifold = problem.conv.geometry, problem.conv.stride is None
        return lambda: build_map(self.tensor(problem.features, problem.sites).sites, geometry, submanifold, training)


class Fallback(Tapconv):
    """tapconv on its `pytorch` back end."""

    settings = staticmethod(falling_back)


class Bare(NamedTuple):
    """The sparse tensor of libraries that have none."""

    features: Tensor
    coords: Tensor
    grid: tuple[int, ...]
    batch_size: int
    maps: dict[object, Any]

    def with_features(self, features: Tensor) -> "Bare":
        return Bare(features, *self[1:])


class BareLibrary(Library):
    def tensor(self, features: Tensor, sites: Sites) -> Bare:
        return Bare(features, *sites, {})
