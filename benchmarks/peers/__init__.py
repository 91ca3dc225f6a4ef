"""The libraries that tapconv is timed beside."""

import importlib.util

from benchmarks.peers.base import Fallback, Library
from benchmarks.peers.flexgemm import FlexGemm
from benchmarks.peers.pytorch import PlainTorch
from benchmarks.peers.spconv import Spconv, SpconvTriton

PEERS: dict[str, type[Library]] = {
    "flexgemm": FlexGemm,
    "spconv": Spconv,
    "spconv_triton": SpconvTriton,
    "pytorch": PlainTorch,
    "fallback": Fallback,
}


def default_peers(device_type: str) -> list[str]:
    """The GPU libraries that are installed. Without any, and on the CPU, plain PyTorch."""
    if device_type == "mps":
        return ["fallback"]
    libraries = ("flexgemm", "spconv", "spconv_triton") if device_type == "cuda" else ()
    return [name for name in libraries if importlib.util.find_spec(PEERS[name].package())] or ["pytorch"]
