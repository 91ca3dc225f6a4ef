"""spconv's names for its algorithms."""

import enum


class ConvAlgo(enum.Enum):
    """Layers accept any, and let tapconv's planner choose."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2
