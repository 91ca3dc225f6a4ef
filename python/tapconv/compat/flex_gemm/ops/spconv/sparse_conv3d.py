"""Strided convolution."""

from collections.abc import Sequence

from torch import Tensor

from tapconv import functional
from tapconv._arguments import per_axis
from tapconv._tensor import SparseTensor
from tapconv._tracing import untraced
from tapconv.compat._tables import blank_of, output_shape
from tapconv.compat.flex_gemm._shapes import Watched, blank_3d, blank_in
from tapconv.compat.flex_gemm.ops.spconv._options import native_algorithm, output_curve, uncast


class SparseConv3dNeighborCache:
    """Holds the geometry and the sites at both ends, and with them the map."""

    _watched = Watched()

    def __init__(self, input: SparseTensor, geometry: tuple[tuple[int, ...], ...], out_coords: Tensor | None) -> None:
        self._input = input
        self._geometry = geometry
        self._output = None
        if out_coords is not None:
            self._output = blank_in(out_coords, output_shape(input.spatial_shape, *geometry), input.batch_size)

    def _convolve(self, feats: Tensor, weight: Tensor, bias: Tensor | None, algorithm: str | None) -> SparseTensor:
        kernel, stride, padding, dilation = self._geometry
        if weight.shape[1:-1] != kernel:
            raise ValueError(f"the cache was made for a kernel of {kernel}, but weight is {list(weight.shape)}")
        x, curve = self._input.with_features(feats), output_curve()
        with uncast(feats, weight):
            y = functional.sparse_conv(
                x, weight, bias, stride, padding, dilation, 1, self._output, native_algorithm(algorithm)
            )
        if self._output is None:
            if curve is not None:
                order = functional.encode_sites(y, curve).argsort()
                y = SparseTensor(
                    y.features[order], y.sites._grid_coords[order], y.spatial_shape, y.batch_size, check=False
                )
            self._output = blank_of(y)
        return y


@untraced
def sparse_conv3d(
    feats: Tensor,
    coords: Tensor,
    shape: Sequence[int],
    weight: Tensor,
    bias: Tensor | None = None,
    neighbor_cache: SparseConv3dNeighborCache | None = None,
    out_coords: Tensor | None = None,
    stride: int | Sequence[int] = (1, 1, 1),
    padding: int | Sequence[int] = (0, 0, 0),
    dilation: int | Sequence[int] = (1, 1, 1),
    algorithm: str | None = None,
) -> tuple[Tensor, Tensor, SparseConv3dNeighborCache]:
    """Returns the features, their coordinates and a cache.

    Without `out_coords`, the output has every site that an input reaches, in the order of `SERIALIZATION_MODE`.
    """
    if neighbor_cache is None or neighbor_cache._watched.changed(coords, out_coords):
        if weight.ndim != 5:
            raise ValueError(f"weight must be [C_out, K0, K1, K2, C_in], not {list(weight.shape)}")
        geometry = (
            tuple(weight.shape[1:-1]),
            per_axis(stride, 3, "stride"),
            per_axis(padding, 3, "padding", allow_zero=True),
            per_axis(dilation, 3, "dilation"),
        )
        neighbor_cache = SparseConv3dNeighborCache(blank_3d(coords, shape), geometry, out_coords)
        neighbor_cache._watched = Watched(coords, out_coords)
    y = neighbor_cache._convolve(feats, weight, bias, algorithm)
    return y.features, y.sites._grid_coords.clone() if out_coords is None else out_coords, neighbor_cache
