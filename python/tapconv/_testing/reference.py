"""Sparse convolution in plain PyTorch and float64, to check results against. Shares no arithmetic with the library."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tapconv._grid import Geometry


class Sites(NamedTuple):
    coords: Tensor  # They must lie in the grid.
    grid: tuple[int, ...]


class Map(NamedTuple):
    output_rows: int
    taps: list[tuple[Tensor, Tensor]]  # In row-major order: the output rows that have the tap, and the rows they read.


def output_grid(grid: Sequence[int], geometry: Geometry) -> tuple[int, ...]:
    def extent(size: int, kernel: int, stride: int, padding: int, dilation: int) -> int:
        margin = (kernel - 1) * dilation - 2 * padding
        return (size - 1) * stride + margin + 1 if geometry.transposed else (size - 1 - margin) // stride + 1

    return tuple(map(extent, grid, *geometry[:4]))


def reached_sites(sites: Sites, geometry: Geometry) -> Sites:
    grid = output_grid(sites.grid, geometry)
    taps = _cells_by_tap(sites.coords, grid, geometry, multiply=geometry.transposed)
    cells = torch.cat([cells[inside] for cells, inside in taps]).unique()
    columns = []
    for extent in reversed(grid):
        columns.append(cells % extent)
        cells = cells // extent
    return Sites(torch.stack([cells, *reversed(columns)], dim=1).int(), grid)


def conv_map(input: Sites, output: Sites, geometry: Geometry) -> Map:
    cells, *positions = input.coords.long().unbind(1)
    for position, extent in zip(positions, input.grid, strict=True):
        cells = cells * extent + position
    # A stable sort and a search from the left find the lowest row at a site. The last cell ends every search.
    sorted_cells, sorted_rows = torch.cat([cells, cells.new_full((1,), 2**63 - 1)]).sort(stable=True)
    taps = []
    for wanted, inside in _cells_by_tap(output.coords, input.grid, geometry, multiply=not geometry.transposed):
        places = torch.searchsorted(sorted_cells, wanted)
        rows = (inside & (sorted_cells[places] == wanted)).nonzero().squeeze(1)
        taps.append((rows, sorted_rows[places[rows]]))
    return Map(len(output.coords), taps)


def submanifold_map(sites: Sites, kernel: tuple[int, ...], dilation: tuple[int, ...]) -> Map:
    padding = tuple(size // 2 * step for size, step in zip(kernel, dilation, strict=True))
    map = conv_map(sites, sites, Geometry(kernel, (1,) * len(kernel), padding, dilation))
    every_row = torch.arange(map.output_rows, device=sites.coords.device)
    map.taps[len(map.taps) // 2] = every_row, every_row
    return map


def conv(map: Map, features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The output features in float64, on the operands' device. Differentiable. The widths imply the groups."""
    groups = features.shape[1] // weight.shape[-1]
    matrices = weight.double().flatten(1, -2).unflatten(0, (groups, -1))
    output: Tensor = _SumOverTaps.apply(features.double().unflatten(1, (groups, -1)), matrices, map).flatten(1)
    return output if bias is None else output + bias.double()


def _cells_by_tap(
    coords: Tensor, grid: Sequence[int], geometry: Geometry, multiply: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each tap: the number of the cell in `grid` that it joins to each site, and whether there is such a cell.

    `multiply` says that `coords` are on the side whose positions the stride multiplies.
    """
    samples, *positions = coords.long().unbind(1)

    def extend(axis: int, cells: Tensor, inside: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        if axis == len(grid):
            yield cells, inside
            return
        kernel, stride, padding, dilation = (values[axis] for values in geometry[:4])
        cells = cells * grid[axis]
        for tap in range(kernel):
            offset = tap * dilation - padding
            if multiply:
                position, fits = positions[axis] * stride + offset, inside
            else:
                position, fits = (
                    (positions[axis] - offset) // stride,
                    inside & ((positions[axis] - offset) % stride == 0),
                )
            yield from extend(axis + 1, cells + position, fits & (position >= 0) & (position < grid[axis]))

    return extend(0, samples, torch.ones_like(samples, dtype=torch.bool))


class _SumOverTaps(torch.autograd.Function):
    """Differentiated here because autograd would keep every tap's gathered rows until the backward pass.

    Features are `[row, group, channel]`, and the weight is `[group, output, tap, input]`.
    """

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, map: Map) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.taps = map.taps
        output = features.new_zeros((map.output_rows, *weight.shape[:2]))
        for matrix, (rows, sources) in zip(weight.unbind(2), map.taps, strict=True):
            output.index_add_(0, rows, torch.einsum("rgi,goi->rgo", features.index_select(0, sources), matrix))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        features, weight = ctx.saved_tensors
        features_grad = torch.zeros_like(features)
        matrix_grads = []
        for matrix, (rows, sources) in zip(weight.unbind(2), ctx.taps, strict=True):
            gathered = grad.index_select(0, rows)
            features_grad.index_add_(0, sources, torch.einsum("rgo,goi->rgi", gathered, matrix))
            matrix_grads.append(torch.einsum("rgo,rgi->goi", gathered, features.index_select(0, sources)))
        return features_grad, torch.stack(matrix_grads, dim=2), None
