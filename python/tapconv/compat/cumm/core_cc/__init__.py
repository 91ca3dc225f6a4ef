"""Where spconv's pickles look for cumm's compiled types."""

from tapconv.compat.cumm.core_cc import tensorview_bind

__all__ = ["tensorview_bind"]
