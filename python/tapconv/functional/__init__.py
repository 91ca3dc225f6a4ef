"""Operations on sparse tensors."""

from tapconv.functional._conv import sparse_conv, sparse_conv_transpose, submanifold_conv

__all__ = [
    "sparse_conv",
    "sparse_conv_transpose",
    "submanifold_conv",
]
