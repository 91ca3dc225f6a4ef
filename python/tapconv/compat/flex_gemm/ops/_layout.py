"""A `shape` is `[*batch, C, *grid]` in some revisions of FlexGEMM, and `[*batch, *grid, C]` in later ones."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from tapconv.compat.flex_gemm import config

Shape = Sequence[int]

ADVICE = "set TAPCONV_FLEX_GEMM_SHAPE to channels_first or channels_last, as the program's FlexGEMM has its shapes"


def is_channels_last() -> bool:
    if config.SHAPE_LAYOUT not in (None, "channels_first", "channels_last"):
        raise ValueError(f"the layout of shapes is {config.SHAPE_LAYOUT!r}: {ADVICE}")
    return config.SHAPE_LAYOUT == "channels_last"


def grid_of(shape: Shape, axes: int) -> tuple[int, ...]:
    if len(shape) <= axes:
        raise ValueError(f"shape must have the channels and {axes} extents, not {list(shape)}")
    return tuple(map(int, shape[-axes - 1 : -1] if is_channels_last() else shape[-axes:]))


def with_grid(shape: Shape, grid: Sequence[int]) -> torch.Size:
    batch = shape[: -len(grid) - 1]
    return torch.Size([*batch, *grid, shape[-1]] if is_channels_last() else [*shape[: -len(grid)], *grid])


def with_channels(shape: Shape | None, axes: int, channels: int) -> torch.Size | None:
    if shape is None:
        return None
    sizes = list(shape)
    sizes[-1 if is_channels_last() else -axes - 1] = channels
    return torch.Size(sizes)


def warn_if_channels_seem_last(shape: Shape | None, axes: int, feats: Tensor) -> None:
    """It cannot be known, because programs need not keep the channels of a shape up to date."""
    if config.SHAPE_LAYOUT is None and shape is not None and shape[-1] == feats.shape[-1] != shape[-axes - 1]:
        warnings.warn(f"a shape seems to have its channels last, but is read with them first: {ADVICE}", stacklevel=2)


def sparse_to_dense(feats: Tensor, coords: Tensor, shape: Shape, batch_dims: int = 1) -> Tensor:
    """Zeros of this shape, with the features at the coordinates."""
    sizes, channel_axis = list(shape), -1 if is_channels_last() else batch_dims
    if sizes.pop(channel_axis) != feats.shape[1] or coords.shape != (len(feats), len(sizes)):
        raise ValueError(
            f"feats {list(feats.shape)} and coords {list(coords.shape)} do not fit {list(shape)}: {ADVICE}"
        )
    if not ((coords >= 0) & (coords < coords.new_tensor(sizes))).all():
        raise ValueError(f"coords must lie within {sizes}")
    dense = feats.new_zeros(*sizes, feats.shape[1]).index_put(coords.long().unbind(1), feats)
    return dense.movedim(-1, channel_axis).contiguous()
