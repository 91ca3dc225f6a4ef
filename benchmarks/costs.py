"""What a user waits for once: the process's first convolution, and the first call on a new shape."""

from typing import Any

import torch

from benchmarks.libraries import Tapconv
from benchmarks.measure import Layer
from benchmarks.problems import Conv, Problem, Sites
from tapconv._measure import batch_ms

GRID = (32, 32, 32)
# Rows, input channels and output channels, chosen to reach narrow, wide, unaligned and split kernels.
NEW_SHAPES = ((30011, 5, 24), (20021, 48, 48), (9001, 33, 65), (3001, 160, 320), (307, 640, 384))


def measure_startup(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """Must run before any other convolution in the process. Every time includes building the map."""
    # The first gradient in a process imports much of PyTorch, whatever it is the gradient of.
    one = torch.ones(1, device=device, requires_grad=True)
    torch.autograd.grad(one * 2, one, one)

    first = _layer(10007, 64, 64, device, dtype)
    return {
        "first_convolution_ms": batch_ms(first, device),
        "first_step_ms": _step_ms(first),
        "new_shapes": [_new_shape(*shape, device, dtype) for shape in NEW_SHAPES],
    }


def _new_shape(rows: int, c_in: int, c_out: int, device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    layer = _layer(rows, c_in, c_out, device, dtype)
    return {"rows": rows, "c_in": c_in, "c_out": c_out, "first_ms": _step_ms(layer), "second_ms": _step_ms(layer)}


def _layer(rows: int, c_in: int, c_out: int, device: torch.device, dtype: torch.dtype) -> Layer:
    coords = torch.ones(1, *GRID).nonzero()[:rows].int().contiguous().to(device)
    return Layer(Tapconv(), Problem(Conv(c_in, c_out), Sites(coords, GRID, 1), dtype))


def _step_ms(layer: Layer) -> float:
    return batch_ms(layer.training_step, layer.problem.device)
