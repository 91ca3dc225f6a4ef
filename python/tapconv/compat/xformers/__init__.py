"""The adapter for xformers's `tiled_matmul`. The two packages around it are used only where xformers is absent."""

from tapconv.compat.xformers import ops

__all__ = ["ops"]


def _is_triton_available() -> bool:
    return False
