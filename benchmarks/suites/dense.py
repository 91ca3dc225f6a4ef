"""Dense convolutions and tiled products, as tapconv and PyTorch compute them.

forward_us        Device time of the forward pass, in the default layout.
channels_last_us  The same with a channels-last input and weight, in two and three dimensions.
backward_us       Device time of all three gradients, in the default layout.
eager_us          Back-to-back wall time of the forward pass, from Python.

On the CPU every time is a wall time, so a convolution has no `eager_us` there, and a product no `forward_us`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.internals import Work, in_float64, worst_error, worst_errors
from benchmarks.suites.problems import Normals
from benchmarks.workloads import Dense
from tapconv import functional

Tiles = list[list[Tensor]]
REFERENCE_CHANNELS = 32  # At a time, because PyTorch's float64 convolution unfolds its whole input.
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class TileSizes(NamedTuple):
    heights: Sequence[int]
    widths: Sequence[int]
    depths: Sequence[int]

    @property
    def flops(self) -> int:
        return 2 * math.prod(map(sum, self))


class DenseCase(NamedTuple):
    suite: str
    size: str  # "small" or "large"
    dtype: str  # The 16-bit one, as a key of `PRECISIONS`.
    model: Dense | TileSizes

    def problem(self, device: torch.device, dtype: torch.dtype, training: bool) -> "ConvProblem | TiledProblem":
        if isinstance(self.model, Dense):
            return ConvProblem(self.model, Normals(device, dtype), training)
        return TiledProblem(self.model, Normals(device, dtype), self.size)


class ConvProblem:
    peers: tuple[str, ...] = ("pytorch",)

    def __init__(self, layer: Dense, normal: Normals, training: bool) -> None:
        self._layer, self._normal, self._training = layer, normal, training
        kernel = (layer.kernel,) * (len(layer.input) - 2)
        weight = normal.weight(layer.c_out, layer.input[1] // layer.groups, *kernel)
        self._operands = normal(*layer.input), weight, normal(layer.c_out)
        self._arguments = layer.stride, layer.padding, layer.dilation, layer.groups

    def facts(self) -> dict[str, Any]:
        return {"plan": functional.conv_plan(*self._operands, *self._arguments)._asdict()}

    def works(self, library: str) -> dict[str, Work]:
        conv, (input, weight, bias) = self._function(library), self._operands
        works: dict[str, Work] = {"forward_us": functools.partial(conv, *self._operands, *self._arguments)}
        if input.is_cuda:
            works["eager_us"] = works["forward_us"]
        if layout := CHANNELS_LAST.get(input.dim()):
            converted = (tensor.to(memory_format=layout) for tensor in (input, weight))
            works["channels_last_us"] = functools.partial(conv, *converted, bias, *self._arguments)
        if self._training:
            leaves = [operand.detach().requires_grad_() for operand in self._operands]
            output = conv(*leaves, *self._arguments)
            works["backward_us"] = functools.partial(
                torch.autograd.grad, output, leaves, self._output_grad, retain_graph=True
            )
        return works

    def errors(self, results: dict[str, Any]) -> dict[str, float]:
        """Of what `works` returned."""
        errors = worst_errors((results["forward_us"], *results.get("backward_us", ())), self._expected)
        if "channels_last_us" in results:
            errors["channels-last output"] = worst_error(results["channels_last_us"], self._expected[0])
        return errors

    def _function(self, library: str) -> Callable[..., Tensor]:
        module = functional if library == "tapconv" else torch.nn.functional
        function: Callable[..., Tensor] = getattr(module, f"conv{len(self._layer.input) - 2}d")
        return function

    @functools.cached_property
    def _output_grad(self) -> Tensor:
        samples, _, *grid = self._layer.input
        stride, padding, dilation, _ = self._arguments
        extents = ((extent + 2 * padding - (self._layer.kernel - 1) * dilation - 1) // stride + 1 for extent in grid)
        return self._normal(samples, self._layer.c_out, *extents)

    @functools.cached_property
    def _expected(self) -> tuple[Tensor, ...]:
        input, weight, bias = leaves = [in_float64(x).requires_grad_(self._training) for x in self._operands]
        step = REFERENCE_CHANNELS if self._layer.groups == 1 else input.shape[1]
        output = bias.view(-1, *[1] * (input.dim() - 2))
        with torch.backends.cudnn.flags(enabled=False):  # It would spend seconds on tuning.
            for part in zip(input.split(step, dim=1), weight.split(step, dim=1), strict=True):
                output = output + self._function("pytorch")(*part, None, *self._arguments)
            grads = torch.autograd.grad(output, leaves, in_float64(self._output_grad)) if self._training else ()
        return output.detach(), *grads


class TiledProblem:
    """Every tile is a contiguous tensor of its own."""

    def __init__(self, sizes: TileSizes, normal: Normals, size: str) -> None:
        self._sizes = sizes
        self._a = [[normal(height, depth) for depth in sizes.depths] for height in sizes.heights]
        self._b = [[normal(depth, width) for width in sizes.widths] for depth in sizes.depths]
        # A large product is held against the best that could be, and a small one against what a user would write.
        self.peers = ("one_matmul",) if size == "large" else ("concatenate_and_matmul", "per_tile")

    def facts(self) -> dict[str, Any]:
        return {"flops": self._sizes.flops}

    def works(self, library: str) -> dict[str, Work]:
        work: Work
        if library == "one_matmul":
            work = functools.partial(torch.mm, _joined(self._a), _joined(self._b))
        else:
            work = functools.partial(PRODUCTS[library], self._a, self._b)
        return {"forward_us": work, "eager_us": work} if self._a[0][0].is_cuda else {"eager_us": work}

    def errors(self, results: dict[str, Any]) -> dict[str, float]:
        """Of what `works` returned."""
        c = results["eager_us"]
        return {"output": worst_error(c if isinstance(c, Tensor) else _joined(c), self._expected)}

    @functools.cached_property
    def _expected(self) -> Tensor:
        return in_float64(_joined(self._a)) @ in_float64(_joined(self._b))


def _joined(tiles: Tiles) -> Tensor:
    """Copies nothing along an axis that has one tile."""
    rows = [row[0] if len(row) == 1 else torch.cat(row, dim=1) for row in tiles]
    return rows[0] if len(rows) == 1 else torch.cat(rows)


def _concatenated(a: Tiles, b: Tiles) -> Tensor:
    return _joined(a) @ _joined(b)


def _per_tile(a: Tiles, b: Tiles) -> Tiles:
    def tile(row: list[Tensor], column: int) -> Tensor:
        total = row[0] @ b[0][column]
        for index in range(1, len(b)):
            total.addmm_(row[index], b[index][column])
        return total

    return [[tile(row, column) for column in range(len(b[0]))] for row in a]


PRODUCTS: dict[str, Callable[[Tiles, Tiles], object]] = {
    "tapconv": functional.tiled_matmul,
    "concatenate_and_matmul": _concatenated,
    "per_tile": _per_tile,
}
