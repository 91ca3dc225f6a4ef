"""The libraries that tapconv is timed beside."""

from benchmarks.peers.flexgemm import FlexGemm
from benchmarks.peers.library import Library
from benchmarks.peers.pytorch import PlainTorch
from benchmarks.peers.spconv import Spconv, SpconvTriton

PEERS: dict[str, type[Library]] = {
    "flexgemm": FlexGemm,
    "spconv": Spconv,
    "spconv_triton": SpconvTriton,
    "pytorch": PlainTorch,
}
DEFAULT_PEERS = {"cuda": ["flexgemm", "spconv", "spconv_triton"], "cpu": ["pytorch"]}
