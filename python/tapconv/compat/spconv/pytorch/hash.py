"""spconv's table from integer keys to values."""

import torch
from torch import Tensor


class HashTable:
    """Keeps its keys sorted, so that it never fills up and gives the same results on every device and run."""

    def __init__(
        self, device: torch.device, key_dtype: torch.dtype, value_dtype: torch.dtype, max_size: int = -1
    ) -> None:
        if key_dtype not in (torch.int32, torch.int64):
            raise TypeError(f"key_dtype must be int32 or int64, not {key_dtype}")
        self.key_dtype = key_dtype
        self.value_dtype = value_dtype
        self._keys = torch.empty(0, dtype=key_dtype, device=device)
        self._values = torch.empty(0, dtype=value_dtype, device=device)
        self.is_cpu = self._keys.is_cpu

    def insert(self, keys: Tensor, values: Tensor | None = None) -> None:
        """A key that is there already keeps its value on the CPU, and elsewhere takes the last new one."""
        self._check(keys, values)
        values = self._values.new_zeros(len(keys)) if values is None else values
        keys, values = torch.cat([self._keys, keys]), torch.cat([self._values, values.detach()])
        self._keys, rows = _distinct(keys, last=not self.is_cpu)
        self._values = values[rows]

    def insert_exist_keys(self, keys: Tensor, values: Tensor) -> Tensor:
        """Replaces the values of the keys that are there. Returns uint8: which keys are not."""
        self._check(keys, values)
        places, is_missing = self._find(keys)
        places, rows = _distinct(places[~is_missing], last=True)
        self._values[places] = values.detach()[~is_missing][rows]
        return is_missing.to(torch.uint8)

    def query(self, keys: Tensor, values: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The keys' values, and which keys are missing. Those keep what `values` held, or else get zero."""
        self._check(keys, values)
        values = self._values.new_zeros(len(keys)) if values is None else values
        places, is_missing = self._find(keys)
        if len(self._keys):
            values.copy_(values.where(is_missing, self._values[places]))
        return values, is_missing

    def assign_arange_(self) -> Tensor:
        """Numbers the keys from zero, in the order of `items`, and returns their count."""
        if self.value_dtype.is_floating_point:
            raise AssertionError(f"only integer values can number the keys, not {self.value_dtype}")
        self._values = torch.arange(len(self._keys), dtype=self.value_dtype, device=self._keys.device)
        return self._count()

    def items(self, max_size: int = -1) -> tuple[Tensor, Tensor, Tensor]:
        """All keys in rising order, their values and their count."""
        return self._keys.clone(), self._values.clone(), self._count()

    def _count(self) -> Tensor:
        return self._keys.new_full((1,), len(self._keys), dtype=torch.int64 if self.is_cpu else self.key_dtype)

    def _find(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        if not len(self._keys):
            return torch.zeros_like(keys), torch.ones_like(keys, dtype=torch.bool)
        places = torch.searchsorted(self._keys, keys.contiguous()).clamp_(max=len(self._keys) - 1)
        return places, self._keys[places] != keys

    def _check(self, keys: Tensor, values: Tensor | None) -> None:
        for name, given, held in ("keys", keys, self._keys), ("values", values, self._values):
            if given is None:
                continue
            if given.dtype is not held.dtype or given.device != held.device or given.shape != (keys.numel(),):
                raise ValueError(
                    f"{name} must be [{keys.numel()}] of {held.dtype} on {held.device}, "
                    f"not {list(given.shape)} of {given.dtype} on {given.device}"
                )


def _distinct(keys: Tensor, last: bool) -> tuple[Tensor, Tensor]:
    """The keys in rising order, and the first or last row that has each."""
    ordered, rows = keys.sort(stable=True)
    distinct, counts = ordered.unique_consecutive(return_counts=True)
    return distinct, rows[counts.cumsum(0) - (1 if last else counts)]
