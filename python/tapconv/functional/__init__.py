"""Operations on sparse tensors."""

from tapconv.functional._conv import submanifold_conv

__all__ = [
    "submanifold_conv",
]
