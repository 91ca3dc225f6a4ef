"""Where spconv defines `Identity`."""

from tapconv.compat.spconv.pytorch.modules import Identity

__all__ = ["Identity"]
