"""Pooling, in windows and over whole samples."""

from collections.abc import Sequence
from typing import ClassVar

from tapconv import functional
from tapconv._grid import Geometry
from tapconv._ops.reduce import Links, reduce
from tapconv.compat.MinkowskiEngine.MinkowskiCommon import MinkowskiModuleBase
from tapconv.compat.MinkowskiEngine.MinkowskiKernelGenerator import Coordinates, KernelGenerator
from tapconv.compat.MinkowskiEngine.MinkowskiSparseTensor import SparseTensor, TensorField
from tapconv.compat.MinkowskiEngine.MinkowskiTensor import Tensor, require_input
from tapconv.functional._offsets import offset_table
from tapconv.functional._points import reduce_points
from tapconv.functional._pool import pool


class MinkowskiPoolingBase(MinkowskiModuleBase):
    is_transpose: ClassVar[bool] = False
    _reduction: ClassVar[str]

    def __init__(
        self,
        kernel_size: int | Sequence[int] = -1,
        stride: int | Sequence[int] = 1,
        dilation: int | Sequence[int] = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
    ) -> None:
        super().__init__()
        self.kernel_generator = kernel_generator or KernelGenerator(kernel_size, stride, dilation, dimension=dimension)
        self.dimension = self.kernel_generator.dimension

    def forward(self, input: SparseTensor, coordinates: Coordinates = None) -> SparseTensor:
        require_input(input, SparseTensor)
        generator = self.kernel_generator
        key, geometry = generator._route(input, coordinates, self.is_transpose)
        x, sites = input._native(), input._manager._sites_of(key)
        if generator.kernel_size == generator.kernel_stride:  # The window is the coarse cell, even if it is odd.
            geometry = Geometry(geometry.stride, geometry.stride, (0,) * input.D, (1,) * input.D, self.is_transpose)
        elif generator._cross is not None:
            table = offset_table(x.sites, sites, generator._cross, geometry.stride, self.is_transpose)
            return input._under(key, reduce(x.features, Links(table), self._reduction, len(sites)))
        return input._under(key, pool(x, self._reduction, geometry, sites).features)

    def extra_repr(self) -> str:
        return repr(self.kernel_generator)


class MinkowskiAvgPooling(MinkowskiPoolingBase):
    _reduction = "mean"


class MinkowskiSumPooling(MinkowskiPoolingBase):
    _reduction = "sum"


class MinkowskiMaxPooling(MinkowskiPoolingBase):
    _reduction = "max"


class MinkowskiPoolingTranspose(MinkowskiPoolingBase):
    """Each fine site gets the sum of the coarse ones whose windows hold it."""

    is_transpose = True
    _reduction = "sum"

    def __init__(
        self,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int],
        dilation: int | Sequence[int] = 1,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        dimension: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, kernel_generator, dimension)
        if kernel_generator is None:
            self.kernel_generator.expand_coordinates = expand_coordinates


class MinkowskiGlobalPooling(MinkowskiModuleBase):
    """The mean of each sample, as a sparse tensor whose sites lie at zero."""

    _reduction: ClassVar[str] = "mean"

    def forward(self, input: Tensor) -> SparseTensor:
        require_input(input)
        manager = input._manager
        if isinstance(input, TensorField) and not manager._inserted:
            input.sparse()  # The manager learns its samples from the sites that it is given.
        key, cells = manager.origin(), input._find_coordinates()
        cells[:, 1:] = 0
        rows = functional.find_rows(manager._sites_of(key), cells)
        features = reduce_points(input.F, rows, manager.size(key), self._reduction)
        return SparseTensor(features, coordinate_map_key=key, coordinate_manager=manager)


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    pass


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    _reduction = "sum"


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    _reduction = "max"
