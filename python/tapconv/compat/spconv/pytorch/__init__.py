"""spconv's tensor and layers."""

from tapconv._graph.fuse import register_layers
from tapconv.compat.spconv.core import ConvAlgo
from tapconv.compat.spconv.pytorch import (
    conv,
    core,
    cppcore,
    functional,
    hash,
    identity,
    modules,
    ops,
    pool,
    tables,
    utils,
)
from tapconv.compat.spconv.pytorch.conv import *  # noqa: F403
from tapconv.compat.spconv.pytorch.core import SparseConvTensor
from tapconv.compat.spconv.pytorch.modules import *  # noqa: F403
from tapconv.compat.spconv.pytorch.pool import *  # noqa: F403
from tapconv.compat.spconv.pytorch.tables import *  # noqa: F403

__all__ = ["ConvAlgo", "SparseConvTensor", "conv", "core", "cppcore", "functional", "hash", "identity"]
__all__ += ["modules", "ops", "pool", "tables", "utils"]
__all__ += conv.__all__
__all__ += modules.__all__
__all__ += pool.__all__
__all__ += tables.__all__

register_layers(modules.SparseSequential, conv.SparseConvolution, "spconv")
