"""Letting PyTorch's machinery find and replace the features of a sparse tensor."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

_KEYS = _pytree.GetAttrKey("_features"), _pytree.GetAttrKey("_sites")


@dataclasses.dataclass(init=False, repr=False, eq=False, match_args=False)
class FeatureHolder:
    """The base of `SparseTensor` and of the adapters' tensors: features, and sites that are opaque to PyTorch.

    DDP and FSDP walk dataclasses in some places and pytrees in others, so a holder is both. Rebuilding one shares its
    sites, and so their maps. It is no tuple or dict, although more tools walk those: Dynamo would guard on its length
    and compile for each number of rows, and a forward pre-hook that returned it would have it unpacked.
    """

    __slots__ = ()

    _features: Tensor
    _sites: Any

    def __init_subclass__(cls) -> None:
        construct = cls.__init__

        @functools.wraps(construct)
        def initialize(self: FeatureHolder, *args: Any, **kwargs: Any) -> None:
            if "_features" in kwargs:  # `dataclasses.replace` gives the fields to the constructor.
                self._restore(kwargs["_features"], kwargs["_sites"])
            else:
                construct(self, *args, **kwargs)

        cls.__init__ = initialize  # type: ignore[assignment]
        # The sites are a leaf. As the context they would be taken for a constant by `make_graphed_callables` and
        # `torch.export`, which refuse such a leaf instead.
        _pytree.register_pytree_node(
            cls,
            lambda x: ([x._features, x._sites], None),
            lambda leaves, _: cls._rebuilt(*leaves),
            flatten_with_keys_fn=lambda x: ([(key, key.get(x)) for key in _KEYS], None),
        )
        torch.serialization.add_safe_globals([cls])

    @classmethod
    def _rebuilt(cls, features: Any, sites: Any) -> Any:
        if isinstance(sites, torch.fx.Proxy):
            raise TypeError(
                f"make_fx would make constants of the coordinates of a {cls.__name__} that is an argument: "
                "pass its features and coordinates as tensors, and construct it within the function"
            )
        result = object.__new__(cls)
        result._restore(features, sites)
        return result

    def _restore(self, features: Any, sites: Any) -> None:
        """Sets the fields. A pytree's leaves may have been mapped to anything, such as their shapes."""
        raise NotImplementedError


def features_of(value: Any) -> Any:
    """The features of a sparse tensor. Anything else is returned as it is."""
    return value._features if isinstance(value, FeatureHolder) else value
