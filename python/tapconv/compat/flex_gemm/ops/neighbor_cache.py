"""Caches, each of which stands for a kernel and the coordinates at its two ends."""

import functools
import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from tapconv._arguments import require_tensor
from tapconv._sites import Sites
from tapconv._tensor import SparseTensor, _checked
from tapconv._tracing import untraced
from tapconv.compat._strided import in_finest_units
from tapconv.compat.flex_gemm._shapes import Watched, blank_in
from tapconv.compat.flex_gemm.ops._layout import ADVICE, Shape, grid_of, with_grid
from tapconv.compat.flex_gemm.ops._window import PerAxis, Window
from tapconv.functional._offsets import offset_table


class _End(NamedTuple):
    coords: Tensor
    shape: Shape | None
    sites: Sites


class NeighborCache:
    """It holds the sites, and with them their maps. Operations and `build_neighbor_cache` make it."""

    is_transposed: ClassVar[bool] = False

    def __init__(self, source: _End, target: _End, window: Window, watched: Watched) -> None:
        self._source, self._target, self._window, self._watched = source, target, window, watched
        self.input_coords, self.input_shape = source.coords, source.shape
        self.output_coords, self.output_shape = target.coords, target.shape
        self.num_input_coords, self.num_output_coords = len(source.coords), len(target.coords)
        self.num_kernels = len(window.listed) if window.geometry is None else math.prod(window.geometry.kernel)

    def transpose(self) -> "NeighborCache":
        """The same pairs of rows under the same taps, from the output to the input."""
        kind = NeighborCache if self.is_transposed else NeighborCacheT
        return kind(self._target, self._source, self._window, self._watched)

    T = property(transpose)

    @functools.cached_property
    def fwd_map(self) -> Tensor:
        """int32 `[outputs, taps]`: the input rows, or -1."""
        window = self._window
        table = offset_table(self._source.sites, self._target.sites, window.offsets, window.stride, self.is_transposed)
        return table.clone()  # The sites may keep theirs.

    @functools.cached_property
    def bwd_map(self) -> Tensor:
        """int32 `[inputs, taps]`: the output rows, or -1."""
        return self.transpose().fwd_map

    def assert_match(
        self,
        *,
        input_coords: Tensor | None = None,
        output_coords: Tensor | None = None,
        is_transposed: bool | None = None,
    ) -> None:
        for name, given in ("input_coords", input_coords), ("output_coords", output_coords):
            known = getattr(self, name)
            if given is not None and given is not known and _memory(given) != _memory(known):
                raise AssertionError(f"the neighbor cache was made for other {name}")
        if self._watched.changed(self.input_coords, self.output_coords):
            raise AssertionError("the coordinates of this neighbor cache have been changed in place: make a new one")
        if is_transposed is not None and is_transposed != self.is_transposed:
            raise AssertionError("the neighbor cache goes in the other direction: give its .T")

    def _input(self, feats: Tensor) -> SparseTensor:
        return SparseTensor._on(self._source.sites, _checked(feats, self._source.sites))


class NeighborCacheT(NeighborCache):
    is_transposed = True


@untraced
def build_neighbor_cache(
    input_coords: Tensor,
    output_coords: Tensor | None = None,
    *,
    submanifold: bool,
    kernel_size: Sequence[int] | None = None,
    kernel_delta: Tensor | None = None,
    stride: PerAxis = None,
    dilation: PerAxis = None,
    padding: PerAxis = None,
    offset: PerAxis = None,
    input_shape: Shape | None = None,
    output_shape: Shape | None = None,
    symmetric: bool | None = None,
    transpose: bool = False,
) -> NeighborCache:
    """Without `padding` or `offset`, a box is centred. All but a submanifold with a shape wait for the GPU."""
    if kernel_size is not None and kernel_delta is None:
        window = Window.of_box(kernel_size, stride, dilation, None if submanifold else padding, offset)
    elif kernel_delta is not None and kernel_size is None and dilation is None and padding is None:
        window = Window.of_offsets(kernel_delta, stride, offset)
    else:
        raise ValueError("give either kernel_size, or kernel_delta without a dilation or a padding")
    axes = len(window.stride)
    _require_coords(input_coords, "input_coords", axes)
    if not submanifold:
        source, target = _strided_ends(input_coords, output_coords, input_shape, output_shape, window, transpose)
    elif transpose or max(window.stride) > 1 or _moves(padding) or _moves(offset):
        raise ValueError("a submanifold cache has no stride, padding, offset or transpose")
    elif output_coords is not None and output_coords is not input_coords:
        raise ValueError("a submanifold cache has no output_coords but its input's")
    else:
        source = target = _End(input_coords, input_shape, _submanifold_sites(input_coords, input_shape, window))
    kind = NeighborCacheT if transpose else NeighborCache
    return kind(source, target, window, Watched(source.coords, target.coords))


def _submanifold_sites(coords: Tensor, shape: Shape | None, window: Window) -> Sites:
    axes = len(window.stride)
    has_centre = window.geometry is not None and math.prod(window.geometry.kernel) % 2
    if shape is not None and has_centre and len(shape) - 2 == axes == coords.shape[1] - 1:
        # This grid holds the sites under either layout, and the results do not depend on it.
        return blank_in(coords, [int(max(shape[axis + 1 : axis + 3])) for axis in range(axes)], shape[0]).sites
    return Sites(_with_one_sample_column(coords, axes)[0])


def _strided_ends(
    coords: Tensor,
    output_coords: Tensor | None,
    shape: Shape | None,
    output_shape: Shape | None,
    window: Window,
    transposed: bool,
) -> tuple[_End, _End]:
    axes = len(window.stride)
    if output_shape is None and shape is not None:
        output_shape = with_grid(shape, window.output_grid(grid_of(shape, axes), transposed))
    if output_coords is not None:
        _require_coords(output_coords, "output_coords", axes)
        if output_coords.shape[1] != coords.shape[1]:
            raise ValueError(f"output_coords must be [M, {coords.shape[1]}], not {list(output_coords.shape)}")
        both, _ = _with_one_sample_column(torch.cat([coords, output_coords]), axes)
        source, target = map(Sites, both.split([len(coords), len(output_coords)]))
        return _End(coords, shape, source), _End(output_coords, output_shape, target)
    if shape is None or output_shape is None:
        raise ValueError("a layer that creates its output_coords needs the input's shape")

    folded, samples = _with_one_sample_column(coords, axes)
    source, grid, output_grid = Sites(folded), grid_of(shape, axes), grid_of(output_shape, axes)
    box = zip(source.origin, source.spatial_shape, grid, strict=True)
    if len(source) and any(first < 0 or first + extent > end for first, extent, end in box):
        raise ValueError(
            f"coords lie outside the grid {grid} of the shape {list(shape)}. If that is not its grid, {ADVICE}"
        )
    if min(output_grid) < 1:
        raise ValueError(f"the kernel does not fit the grid {grid}: the output's would be {output_grid}")
    target = window.reached(source, output_grid, transposed)
    with torch.inference_mode(False):  # Or changes to them would not be counted.
        created = in_finest_units(target, ())
        if samples is not None:
            created = torch.cat([samples[created[:, 0]], created[:, 1:]], dim=1)
        return _End(coords, shape, source), _End(created.to(coords.dtype), output_shape, target)


def _with_one_sample_column(coords: Tensor, axes: int) -> tuple[Tensor, Tensor | None]:
    """Where there were none or several, also the batch columns that each new index stands for."""
    columns = coords.shape[1] - axes
    if columns == 1:
        return coords, None
    if columns == 0:
        return torch.nn.functional.pad(coords, (1, 0)), coords.new_empty(1, 0)
    samples, indices = coords[:, :columns].unique(dim=0, return_inverse=True)
    return torch.cat([indices[:, None], coords[:, columns:]], dim=1), samples


def _require_coords(coords: Tensor, name: str, axes: int) -> None:
    require_tensor(coords, name)
    if coords.ndim != 2 or coords.shape[1] < axes:
        raise ValueError(f"{name} must be [N, batch columns + {axes}], not {list(coords.shape)}")


def _moves(cells: PerAxis) -> bool:
    return any(cells) if isinstance(cells, Sequence) else bool(cells)


def _memory(coords: Tensor) -> tuple[object, ...]:
    return coords.shape, coords.stride(), coords.dtype, coords.device, coords.data_ptr()


def compute_strided_kernel_size_output_shape(
    input_shape: Shape, kernel_size: Sequence[int], stride: PerAxis, padding: PerAxis, dilation: PerAxis
) -> torch.Size:
    window = Window.of_box(kernel_size, stride, dilation, padding, None)
    return with_grid(input_shape, window.output_grid(grid_of(input_shape, len(kernel_size)), False))


def compute_strided_kernel_size_transpose_output_shape(
    input_shape: Shape, kernel_size: Sequence[int], stride: PerAxis, padding: PerAxis, dilation: PerAxis
) -> torch.Size:
    window = Window.of_box(kernel_size, stride, dilation, padding, None)
    return with_grid(input_shape, window.output_grid(grid_of(input_shape, len(kernel_size)), True))


def compute_strided_kernel_delta_output_shape(input_shape: Shape, stride: Sequence[int]) -> torch.Size:
    return with_grid(input_shape, Window(tuple(stride)).output_grid(grid_of(input_shape, len(stride)), False))


def compute_strided_kernel_delta_transpose_output_shape(input_shape: Shape, stride: Sequence[int]) -> torch.Size:
    return with_grid(input_shape, Window(tuple(stride)).output_grid(grid_of(input_shape, len(stride)), True))
