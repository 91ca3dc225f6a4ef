"""The base of the tensors of MinkowskiEngine and torchsparse, on which programs may set any attribute."""

from types import SimpleNamespace
from typing import Any, TypeVar

from torch import Tensor

from tapconv._holder import FeatureHolder

_Self = TypeVar("_Self", bound="MutableTensor")


class MutableTensor(FeatureHolder):
    """To PyTorch's tools, everything but the features is one opaque value."""

    @property
    def _sites(self) -> SimpleNamespace:
        return SimpleNamespace(**{name: value for name, value in vars(self).items() if name != "_features"})

    def _restore(self, features: Any, sites: Any) -> None:
        vars(self).update(getattr(sites, "__dict__", {}), _features=features)

    def _with_features(self: _Self, features: Tensor) -> _Self:
        result = object.__new__(type(self))
        result.__dict__ = self.__dict__.copy()
        result._features = features
        return result
