"""Batching samples. Their index becomes the last column of the coordinates."""

from collections.abc import Sequence
from typing import Any

from tapconv.compat._torchsparse.data import collate_items, collate_tensors
from tapconv.compat.torchsparse1.tensor import SparseTensor


def sparse_collate(inputs: Sequence[SparseTensor]) -> SparseTensor:
    return collate_tensors(inputs, SparseTensor, sample_column=3)


def sparse_collate_fn(inputs: Sequence[Any]) -> Any:
    return collate_items(inputs, sparse_collate)
