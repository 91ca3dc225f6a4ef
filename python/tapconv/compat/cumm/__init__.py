"""The part of cumm that spconv's clients use."""

from tapconv.compat.cumm import core_cc, tensorview

__all__ = ["__version__", "core_cc", "tensorview"]

__version__ = "0.7.11"
