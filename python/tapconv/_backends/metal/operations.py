"""The operations that have Metal kernels. Their arguments have been checked, and None asks for the fallback."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tapconv import _core
from tapconv._backends.metal import conv as passes
from tapconv._backends.metal import guard, launch, sites
from tapconv._backends.metal.geometry import Sites
from tapconv._backends.metal.maps import TableMap
from tapconv._backends.native import forced_splits
from tapconv._backends.pytorch.cells import sample_limit
from tapconv._grid import Geometry


def reached_sites(
    coords: Tensor, grid: Sequence[int], output_grid: Sequence[int], geometry: Geometry, batch_size: int | None
) -> Tensor | None:
    if not guard.admits("site creation", coords.device):
        return None
    samples = sample_limit(grid, output_grid) if batch_size is None else batch_size
    return sites.reached_sites(_sites(coords, grid, samples), output_grid, geometry)


def submanifold_map(
    meta: _core.Map, coords: Tensor, grid: Sequence[int], kernel: Sequence[int], dilation: Sequence[int]
) -> TableMap | None:
    if not guard.admits("maps", coords.device):
        return None
    padding = tuple(size // 2 * step for size, step in zip(kernel, dilation, strict=True))
    geometry = Geometry(tuple(kernel), (1,) * len(grid), padding, tuple(dilation))
    return TableMap(meta, _sites(coords, grid, sample_limit(grid)), None, geometry)


def strided_map(
    meta: _core.Map,
    input_coords: Tensor,
    input_grid: Sequence[int],
    output_coords: Tensor,
    output_grid: Sequence[int],
    geometry: Geometry,
) -> TableMap | None:
    if not guard.admits("maps", input_coords.device):
        return None
    samples = sample_limit(input_grid, output_grid)
    inputs, outputs = _sites(input_coords, input_grid, samples), _sites(output_coords, output_grid, samples)
    return TableMap(meta, inputs, outputs, geometry)


def conv(
    input: Tensor, weight: Tensor, bias: Any, residual: Any, layer: Any, epilogue: tuple[str, float]
) -> Tensor | None:
    if epilogue[0] not in passes.ACTIVATIONS or not _serves("convolution", layer.map, input):
        return None
    input, weight, bias, residual = _operands(input, weight, bias, residual)
    return passes.output(layer.map, input, weight, _options(layer), passes.Epilogue(bias, residual, *epilogue))


def conv_grads(
    output_grad: Tensor, input: Any, weight: Any, layer: Any, specs: tuple[Any, ...]
) -> tuple[Tensor | None, Tensor | None, Tensor | None] | None:
    if not _serves("convolution's gradients", layer.map, output_grad):
        return None
    grad, input, weight = _operands(output_grad, input, weight)
    (shape, weight_dtype, bias_dtype), map, options = specs, layer.map, _options(layer)
    return (
        None if weight is None else passes.input_grad(map, grad, weight, options),
        None if input is None else passes.weight_grad(map, input, grad, options).view(shape).to(weight_dtype),
        None if bias_dtype is None else passes.bias_grad(grad).to(bias_dtype),
    )


def _serves(subject: str, map: object, features: Tensor) -> bool:
    if not isinstance(map, TableMap) or features.dtype not in launch.ELEMENTS:
        return False
    return guard.admits(subject, features.device, features.dtype)


def _sites(coords: Tensor, grid: Sequence[int], samples: int) -> Sites:
    """The coordinates' cache keeps the map, which must therefore not keep that same tensor."""
    return Sites(coords.detach().contiguous(), tuple(grid), samples)


def _operands(*tensors: Any) -> list[Any]:
    """In the first one's dtype, and with their values in a row in memory: a kernel gets only an address."""

    def plain(tensor: Tensor) -> Tensor:
        if tensor._is_zerotensor():  # Autograd's zeros have no memory.
            return torch.zeros(tensor.shape, dtype=tensors[0].dtype, device=tensor.device)
        return tensor.to(tensors[0].dtype).resolve_neg().contiguous()

    return [None if tensor is None else plain(tensor) for tensor in tensors]


def _options(layer: Any) -> passes.Options:
    return passes.Options(layer.groups, layer.algorithm, forced_splits())
