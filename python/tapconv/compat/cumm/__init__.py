"""The part of cumm that spconv's clients use."""

from tapconv.compat.cumm import tensorview

__all__ = ["tensorview"]
