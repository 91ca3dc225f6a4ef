"""The adapter for xformers. All but its `tiled_matmul` is used only where xformers is absent."""

from tapconv.compat.xformers import ops

__all__ = ["ops"]


def _is_triton_available() -> bool:
    return False
