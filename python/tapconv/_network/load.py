"""`load`: the C++ engine, from Python."""

import math
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tapconv import _core
from tapconv._arguments import positive_int, require_tensor
from tapconv._backends.native import matmul_options
from tapconv._network import outputs

_INT32_MAX = 2**31 - 1


def shape_in_frame(info: _core.NodeInfo, level_rows: list[int]) -> list[int]:
    return info.shape if info.level < 0 else [level_rows[info.level], info.shape[1]]


class Network:
    """What `load` returns. Any number of threads may call it at once."""

    def __init__(self, engine: _core.Network, device: torch.device) -> None:
        self._engine, self._device = engine, device
        self._inputs, self._outputs = engine.inputs, engine.outputs
        self._structure = outputs.parse(engine.output_structure, self._outputs)

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def max_sites(self) -> tuple[int, ...]:
        """The capacity of each level, from the input's on."""
        return tuple({node.level: node.shape[0] for node in self._engine.nodes if node.level >= 0}.values())

    def __call__(self, *inputs: Tensor) -> Any:
        """Takes what the model took, `(features, coords)` or `(points)`, and gives what it gave, without gradients.

        A frame with more sites than a level's capacity raises `OverflowError`, which names the level and the count.
        """
        # The outputs lie in the workspace, which is too large to keep alive for them.
        arrays = [array.clone() for array in self._result(self._enqueue(inputs))[0]]
        return outputs.unflatten(self._structure, arrays, self._outputs)

    def _enqueue(self, inputs: tuple[Tensor, ...], rows: Tensor | None = None, after_node: Any = None) -> Tensor:
        """Queues a frame, and returns its new workspace. `rows` is an int32 count on the network's device."""
        if len(inputs) != len(self._inputs):
            names = " and ".join(info.name for info in self._inputs)
            raise TypeError(f"the network takes {names}, but was given {len(inputs)} arguments")
        arrays = []
        for info, tensor in zip(self._inputs, inputs, strict=True):
            require_tensor(tensor, info.name)
            if info.name == "coords" and tensor.dtype is torch.int64:
                tensor = tensor.clamp(-1, _INT32_MAX).int()  # Narrowing alone could wrap a bad value into the grid.
            arrays.append(tensor.detach().resolve_neg().contiguous())
        workspace = torch.empty(self._engine.workspace_bytes // 4, dtype=torch.int32, device=self._device)
        self._engine.enqueue(workspace, arrays, rows, matmul_options(torch.float32)[0], after_node)
        return workspace

    def _result(self, workspace: Tensor) -> tuple[list[Tensor], list[int]]:
        """The outputs of the workspace's last frame, and each level's rows."""
        offsets, level_rows = self._engine.result(workspace)
        arrays = []
        for info, offset in zip(self._outputs, offsets, strict=True):
            shape = shape_in_frame(info, level_rows)
            arrays.append(workspace[offset // 4 :].view(info.dtype)[: math.prod(shape)].view(shape))
        return arrays, level_rows

    def __repr__(self) -> str:
        inputs = ", ".join(info.name for info in self._inputs)
        return f"Network({inputs}, nodes={len(self._engine.nodes)}, max_sites={self.max_sites}, device='{self.device}')"


def load(path: str | os.PathLike[str], device: torch.device | str = "cpu", *, max_bytes: int | None = None) -> Network:
    """Opens a file that `export` or `tapconv convert` wrote. It runs on the same engine as in C++.

    A file that is truncated, corrupted or of a later format raises `ValueError`.

    Args:
        path: The file.
        device: The CPU or a CUDA device.
        max_bytes: The most that the file, the workspace, and the sites and maps at capacity may each take. A network
            that needs more is refused. By default 16 GiB.
    """
    device = torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"a network runs on the CPU or a CUDA device, not on {device}")
    like = torch.empty(0, device=device)
    limit = None if max_bytes is None else positive_int(max_bytes, "max_bytes", 2**62)
    with Path(path).open("rb"):  # Python's errors for a missing file or a folder say more than the library's.
        engine = _core.Network.load(os.fsencode(path), like, limit)
    try:
        return Network(engine, like.device)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
