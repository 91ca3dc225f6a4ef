"""Layers on sparse tensors, and dense convolutions."""

from tapconv.nn._containers import Residual, Sequential, SparseModule
from tapconv.nn._conv import (
    SparseConv1d,
    SparseConv2d,
    SparseConv3d,
    SparseConv4d,
    SparseConvTranspose1d,
    SparseConvTranspose2d,
    SparseConvTranspose3d,
    SparseConvTranspose4d,
    SubmanifoldConv1d,
    SubmanifoldConv2d,
    SubmanifoldConv3d,
    SubmanifoldConv4d,
)
from tapconv.nn._dense import Conv1d, Conv2d, Conv3d
from tapconv.nn._norm import BatchNorm, GroupNorm, LayerNorm, SyncBatchNorm
from tapconv.nn._offsets import OffsetConv
from tapconv.nn._pool import AvgPool, GlobalAvgPool, GlobalMaxPool, GlobalSumPool, MaxPool, SumPool
from tapconv.nn._resample import Add, Cat, FromDense, Prune, Sample, ToDense, Upsample

__all__ = [
    "Add",
    "AvgPool",
    "BatchNorm",
    "Cat",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "FromDense",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GlobalSumPool",
    "GroupNorm",
    "LayerNorm",
    "MaxPool",
    "OffsetConv",
    "Prune",
    "Residual",
    "Sample",
    "Sequential",
    "SparseConv1d",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConv4d",
    "SparseConvTranspose1d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvTranspose4d",
    "SparseModule",
    "SubmanifoldConv1d",
    "SubmanifoldConv2d",
    "SubmanifoldConv3d",
    "SubmanifoldConv4d",
    "SumPool",
    "SyncBatchNorm",
    "ToDense",
    "Upsample",
]
