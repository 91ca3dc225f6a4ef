"""A network's frame as one CUDA graph, as a C++ program would capture it."""

import torch
from torch import Tensor

from tapconv._network.load import Network


class Replay:
    """Serves frames of up to as many rows as the `inputs` that it starts with."""

    def __init__(self, network: Network, inputs: tuple[Tensor, ...]) -> None:
        self._network = network
        self._buffers = tuple(tensor.clone() for tensor in inputs)
        self._rows = torch.tensor(len(inputs[0]), dtype=torch.int32, device=network.device)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(network.device), torch.cuda.graph(self._graph):
            self._workspace = network._enqueue(self._buffers, self._rows)

    @property
    def bytes(self) -> int:
        """What the weights, the workspace and the inputs take."""
        return self._network._engine.weight_bytes + sum(tensor.nbytes for tensor in (self._workspace, *self._buffers))

    def set_inputs(self, inputs: tuple[Tensor, ...]) -> None:
        for buffer, tensor in zip(self._buffers, inputs, strict=True):
            buffer[: len(tensor)] = tensor
        self._rows.fill_(len(inputs[0]))

    def launch(self) -> None:
        self._graph.replay()

    def outputs(self) -> list[Tensor]:
        return self._network._result(self._workspace)[0]
