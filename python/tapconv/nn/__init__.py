"""Layers on sparse tensors."""

from tapconv.nn._conv import SubmanifoldConv1d, SubmanifoldConv2d, SubmanifoldConv3d, SubmanifoldConv4d

__all__ = [
    "SubmanifoldConv1d",
    "SubmanifoldConv2d",
    "SubmanifoldConv3d",
    "SubmanifoldConv4d",
]
