"""Maps as explicit tables, which some libraries expose and tapconv does not. All is built from its public operations.
The adapters give every grid, so the `_grid_coords` that they read are `coords` without the copy.

A *blank* is a `SparseTensor` without channels. It carries sites and their maps, and `with_features` fills it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tapconv import functional
from tapconv._backends.pytorch.cells import divide
from tapconv._sites import Sites
from tapconv._tensor import SparseTensor
from tapconv._tracing import untraced

_QUERIES_AT_ONCE = 1 << 24
_DIGIT = 1 << 16


def blank_at(coords: Tensor, spatial_shape: Sequence[int], batch_size: int | None, check: bool) -> SparseTensor:
    return SparseTensor(coords.new_empty(coords.shape[0], 0), coords, spatial_shape, batch_size, check)


def blank_of(x: SparseTensor) -> SparseTensor:
    return blank_on(x.sites)


def blank_on(sites: Sites) -> SparseTensor:
    coords = sites._grid_coords
    return SparseTensor._on(sites, coords.new_empty(coords.shape[0], 0))


def output_shape(
    spatial_shape: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> list[int]:
    """The grid of a dense convolution's output."""
    axes = zip(spatial_shape, kernel, stride, padding, dilation, strict=True)
    return [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]


def tap_offsets(kernel: Sequence[int], dilation: Sequence[int], padding: Sequence[int]) -> Tensor:
    """`[V, D]` on the CPU: how far each tap reads from `output * stride`."""
    axes = [torch.arange(k) * d - p for k, d, p in zip(kernel, dilation, padding, strict=True)]
    return torch.cartesian_prod(*axes).view(-1, len(axes))


@untraced  # Its loop would tie a graph to one number of rows.
def neighbor_rows(x: SparseTensor, origins: Tensor, offsets: Tensor) -> Tensor:
    """int32 `[M, V]`: the lowest row of `x` at each of `origins` `[M, 1 + D]` plus each of `offsets`, or -1."""
    # Only floating features can be gathered, so each row carries its number, from one, as two exact digits.
    numbers = torch.arange(1, len(x.sites) + 1, dtype=torch.int32, device=origins.device)
    numbered = x.with_features(torch.stack([*divide(numbers.long(), _DIGIT)], dim=1).float())
    last = torch.tensor([x.batch_size, *x.spatial_shape], dtype=origins.dtype, device=origins.device) - 1
    offsets = torch.nn.functional.pad(offsets, (1, 0)).to(origins)

    table = numbers.new_empty(len(origins), len(offsets))
    step = max(_QUERIES_AT_ONCE // len(offsets), 1)
    for start in range(0, len(origins), step):
        wanted = (origins[start : start + step, None] + offsets).flatten(0, 1)
        clamped = wanted.clamp(min=0).minimum(last)
        sites = Sites(clamped, x.spatial_shape, x.batch_size, check=False)
        high, low = functional.upsample(numbered, 1, sites).features.int().unbind(1)
        found = (high * _DIGIT + low) * (clamped == wanted).all(dim=1)
        table[start : start + step] = found.view(-1, len(offsets)) - 1
    return table


def pair_lists(table: Tensor, length: int) -> Tensor:
    """int32 `[2, V, length]`: each column's entries that are not negative and the rows they stand in, then -1."""
    columns = torch.nn.functional.pad(table.T, (0, max(length - len(table), 0)), value=-1)
    order = (columns < 0).int().argsort(dim=1, stable=True)[:, :length]
    named = columns.gather(1, order)
    return torch.stack([named, order.int().masked_fill(named < 0, -1)])


def inverted(table: Tensor, rows: int) -> Tensor:
    """`[rows, V]`: for each row and tap, the lowest row of `table` that names it at that tap, or -1."""
    owners = torch.arange(len(table), dtype=torch.int32, device=table.device)[:, None].expand_as(table)
    result = table.new_full((rows + 1, table.shape[1]), -1)  # The first row takes the entries that name none.
    return result.scatter_reduce_(0, table.long() + 1, owners, "amin", include_self=False)[1:]


class Pairs:
    """A convolution over any list of distinct (output row, tap) pairs.

    Each pair is a site in a grid of rows by taps, so that a kernel one row high and all taps wide adds them up.
    """

    def __init__(self, rows: Tensor, taps: Tensor, output_rows: int, volume: int) -> None:
        height = max(output_rows, 1)
        self._pairs = blank_at(torch.stack([torch.zeros_like(rows), rows, taps], dim=1), (height, volume), 1, False)
        outputs = torch.arange(output_rows, dtype=torch.int32, device=rows.device)
        self._outputs = Sites(torch.nn.functional.pad(outputs[:, None], (1, 1)), (height, 1), 1, check=False)

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None, algorithm: str = "auto") -> Tensor:
        """`inputs` has a row for each pair, and `weight` is `[C_out, taps, C_in]`."""
        x = self._pairs.with_features(inputs)
        return functional.sparse_conv(x, weight.unsqueeze(1), bias, sites=self._outputs, algorithm=algorithm).features
