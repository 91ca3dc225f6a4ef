"""The adapter for the sparse convolutions of mx_driving (DrivingSDK)."""

from tapconv.compat.mx_driving import _C, spconv
from tapconv.compat.mx_driving.spconv import *  # noqa: F403

__all__ = ["_C", "spconv"]
__all__ += spconv.__all__
