"""Figures that belong to no case: first calls, the host's time for a layer, and the rate of a plain product."""

from typing import Any

import torch

from benchmarks.internals import batch_ms, wall_ms
from benchmarks.peers.base import Tapconv
from benchmarks.suites.measure import Layer
from benchmarks.suites.problems import Conv, Problem, Sites
from tapconv import nn

GRID = (32, 32, 32)
# Rows, input channels and output channels, chosen to reach narrow, wide, unaligned and split kernels.
NEW_SHAPES = ((30011, 5, 24), (20021, 48, 48), (9001, 33, 65), (3001, 160, 320), (307, 640, 384))
MATMUL_SIDES = {"cuda": (4096, 8192), "mps": (2048, 4096), "cpu": (1024, 2048)}


def measure_costs(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """Must run before any other convolution in the process. The first calls include building the map."""
    # The first gradient in a process imports much of PyTorch, whatever it is the gradient of.
    one = torch.ones(1, device=device, requires_grad=True)
    torch.autograd.grad(one * 2, one, one)

    first = _layer(10007, 64, 64, device, dtype)
    firsts = {"first_convolution_ms": batch_ms(first, device), "first_step_ms": _step_ms(first)}
    new_shapes = [_new_shape(*shape, device, dtype) for shape in NEW_SHAPES]
    return {
        **firsts,
        "new_shapes": new_shapes,
        "new_shape_extra_ms": max(shape["first_ms"] - shape["second_ms"] for shape in new_shapes),
        "small_layer_us": _small_layer_us(device, dtype),
        "matmul_tflops": max(_matmul_tflops(side, device, dtype) for side in MATMUL_SIDES[device.type]),
    }


@torch.no_grad()
def _small_layer_us(device: torch.device, dtype: torch.dtype) -> float:
    """The device has next to nothing to do, so back-to-back calls take the host's time."""
    module = nn.SubmanifoldConv3d(8, 8, 3, device=device, dtype=dtype)
    x = _layer(16, 8, 8, device, dtype).input()
    return 1e3 * wall_ms(lambda: module(x), device)


def _matmul_tflops(side: int, device: torch.device, dtype: torch.dtype) -> float:
    a, b, product = torch.randn(3, side, side, device=device, dtype=dtype)
    return 2 * side**3 / wall_ms(lambda: torch.mm(a, b, out=product), device) / 1e9


def _new_shape(rows: int, c_in: int, c_out: int, device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    layer = _layer(rows, c_in, c_out, device, dtype)
    return {"rows": rows, "c_in": c_in, "c_out": c_out, "first_ms": _step_ms(layer), "second_ms": _step_ms(layer)}


def _layer(rows: int, c_in: int, c_out: int, device: torch.device, dtype: torch.dtype) -> Layer:
    coords = torch.ones(1, *GRID).nonzero()[:rows].int().contiguous().to(device)
    return Layer(Tapconv(), Problem(Conv(c_in, c_out), Sites(coords, GRID, 1), dtype))


def _step_ms(layer: Layer) -> float:
    return batch_ms(layer.training_step, layer.problem.device)
