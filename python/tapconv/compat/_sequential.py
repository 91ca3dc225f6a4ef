"""The container that spconv and mx_driving share."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from torch.nn import Module

from tapconv._tracing import has_rows
from tapconv.compat._indexed import IndexedTensor


class Sequential(Module):
    """Takes its layers by position, as one `OrderedDict` or by keyword. Plain layers act on the features, if any."""

    _sparse_types: tuple[type[Module], ...]

    def __init__(self, *layers: Any, **named_layers: Module) -> None:
        super().__init__()
        is_named = len(layers) == 1 and isinstance(layers[0], OrderedDict)
        for name, layer in [*(layers[0].items() if is_named else enumerate(layers)), *named_layers.items()]:
            self.add(layer, str(name))

    def add(self, module: Module, name: str | None = None) -> None:
        name = str(len(self)) if name is None else name
        if name in self._modules:
            raise KeyError(f"there is already a layer named {name!r}")
        self.add_module(name, module)

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __getitem__(self, index: int) -> Any:
        return list(self)[index]

    def forward(self, input: Any) -> Any:
        for layer in self:
            if isinstance(layer, self._sparse_types) or not isinstance(input, IndexedTensor):
                input = layer(input)
            elif has_rows(input.indices):
                input = input.replace_feature(layer(input._features))
        return input
