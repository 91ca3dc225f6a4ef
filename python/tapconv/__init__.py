"""Sparse convolution, dense convolution and tiled matrix products for PyTorch, on CPUs and NVIDIA GPUs."""

from typing import TYPE_CHECKING

from tapconv import compat, functional, nn
from tapconv._backends.choice import conv_backend, set_conv_backend
from tapconv._core import __version__
from tapconv._graph import migration as _migration  # noqa: F401 (It registers the operators of stored programs.)
from tapconv._graph.compile import compile, explain
from tapconv._graph.fuse import fuse
from tapconv._network.export import export
from tapconv._network.load import Network, load
from tapconv._settings import set_attn_backend, set_debug
from tapconv._sites import Sites
from tapconv._tensor import SparseTensor
from tapconv.functional._batch import collate
from tapconv.functional._voxelize import voxelize

__all__ = [
    "Network",
    "Sites",
    "SparseTensor",
    "__version__",
    "collate",
    "compat",
    "compile",
    "conv_backend",
    "explain",
    "export",
    "functional",
    "fuse",
    "load",
    "nn",
    "read_points",
    "set_attn_backend",
    "set_conv_backend",
    "set_debug",
    "voxelize",
]

SparseTensor._add = staticmethod(functional.add)  # For `+`. `functional` imports the class, and not the reverse.

if TYPE_CHECKING:
    from tapconv.scans import read_points
else:

    def __getattr__(name: str) -> object:
        # Only programs that read scans pay for importing the readers.
        if name == "read_points":
            from tapconv.scans import read_points

            return read_points
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
