"""What the tensors of one pass through a network share. Programs add attributes of their own."""

from typing import Any


class TensorCache:
    def __init__(self) -> None:
        self.cmaps: dict[tuple[int, ...], tuple[Any, tuple[int, ...] | None]] = {}
        self.kmaps: dict[Any, Any] = {}
        self.hashmaps: dict[Any, Any] = {}
