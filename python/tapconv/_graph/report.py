"""What `tapconv.compile` made of a model, in words."""

from typing import NamedTuple

from tapconv._ops.rows import WIDEST_INPUT

# Code between graph breaks pays for its guards only if it saves passes over this many values.
FEWEST_VALUES = 1 << 24


class Entry(NamedTuple):
    module: str
    parts: tuple[str, ...]
    left: str  # Why the block ends where it does, if it might have gone on.
    values: int  # In its result, when it was traced.

    def __str__(self) -> str:
        words = " + ".join(self.parts) + (" alone" if len(self.parts) == 1 else "")
        if self.parts[0] == "linear" and len(self.parts) > 1:  # Each call decides.
            words += f" if it has a large result and up to {WIDEST_INPUT} input channels"
        if self.left:
            words += f"{' and no more' if len(self.parts) > 1 else ''}, because {self.left}"
        return f"{self.module or '(top)'}: {words}"


class Compilation:
    """One tracing of one function. The rest of a function after a graph break counts as another."""

    def __init__(self, place: str) -> None:
        self.place = place
        self.blocks: list[Entry] = []
        self.chains: list[int] = []  # The number of levels of sites that each wait for the GPU finds.
        self.reasons: list[str] = []  # Why the graph ends early, or why there is none.
        self.stale_guard = ""  # The guard of an earlier graph that failed, and so caused this tracing.
        self.is_fused = False

    @property
    def gains(self) -> bool:
        """Whether it is worth a graph even as a small part of a model."""
        fused = [block for block in self.blocks if block.parts not in (("linear",), ("convolution",))]
        return bool(self.chains) or any(b.parts[0] == "convolution" or b.values >= FEWEST_VALUES for b in fused)

    @property
    def may_gain(self) -> bool:
        """On larger tensors."""
        return any(len(block.parts) > 1 or "norm" in block.parts[0] for block in self.blocks)

    def __str__(self) -> str:
        chains = (
            f"created sites: {n} levels found together" if n > 1 else "created sites: 1 level" for n in self.chains
        )
        fused = [*chains, *map(str, self.blocks)] if self.is_fused else []
        title = f"{self.place}: {'compiled' if self.is_fused else 'left to run eagerly'}"
        title += f"; an earlier graph's guard failed: {self.stale_guard}" if self.stale_guard else ""
        return "\n  ".join([title, *fused, *(f"left: {reason}" for reason in self.reasons)])
