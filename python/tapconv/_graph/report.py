"""What `tapconv.compile` made of a model, in words."""

from typing import NamedTuple


class Entry(NamedTuple):
    module: str
    parts: tuple[str, ...]
    left: str = ""  # Why the block ends where it does, if it might have gone on.

    def __str__(self) -> str:
        words = " + ".join(self.parts) + (" alone" if len(self.parts) == 1 else "")
        return f"{self.module or '(top)'}: {words}" + (f", because {self.left}" if self.left else "")


class Compilation:
    """One tracing of one function. The rest of a function after a graph break counts as another."""

    def __init__(self, place: str) -> None:
        self.place = place
        self.blocks: list[Entry] = []
        self.chains: list[int] = []  # The number of levels of sites that each wait for the GPU finds.
        self.reasons: list[str] = []  # Why the graph ends early, or why there is none.
        self.has_graph = False

    @property
    def gains(self) -> bool:
        return bool(self.chains) or any(block.parts != ("linear",) for block in self.blocks)

    def __str__(self) -> str:
        lines = [f"{self.place}: {'compiled' if self.has_graph else 'left to run eagerly'}"]
        lines += [f"sites: {count} level{'s' * (count > 1)} found together" for count in self.chains]
        lines += [*map(str, self.blocks), *(f"left: {reason}" for reason in self.reasons)]
        return "\n  ".join(lines)
