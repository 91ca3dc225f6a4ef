"""Quantising and batching a data set's points, and initialising kernels."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from tapconv.compat.MinkowskiEngine.MinkowskiCoordinateManager import distinct_sites
from tapconv.compat.MinkowskiEngine.MinkowskiSparseTensor import whole_cells

_Array = Tensor | npt.NDArray[Any]
_Device = torch.device | str | None


def sparse_quantize(
    coordinates: _Array,
    features: _Array | None = None,
    labels: _Array | None = None,
    ignore_label: int = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    return_maps_only: bool = False,
    quantization_size: Any = None,
    device: _Device = "cpu",
) -> Any:
    """The distinct cells in the order of their first points, then what was asked for of those points.

    A cell whose points have different labels gets `ignore_label`. As in MinkowskiEngine, the cells and the maps are
    tensors unless there are labels, which also make `return_maps_only` and `device` void.
    """
    if coordinates.ndim != 2 or not 1 <= coordinates.shape[1] <= 4:
        raise ValueError(f"coordinates must be [N, D] with 1 to 4 dimensions, not {list(coordinates.shape)}")
    for name, values in ("features", features), ("labels", labels):
        if values is not None and len(values) != len(coordinates):
            raise ValueError(f"there are {len(coordinates)} coordinates, but {len(values)} {name}")
    cells = whole_cells(_as_tensor(_divided(coordinates, quantization_size)))
    cells = cells.to(device) if labels is None else cells
    _, firsts, inverse = distinct_sites(torch.nn.functional.pad(cells.long(), (1, 0)))
    if return_maps_only and labels is None:
        return (firsts, inverse) if return_inverse else firsts

    def like_input(values: Tensor) -> _Array:
        return values.numpy() if labels is not None and not isinstance(coordinates, Tensor) else values

    results = [like_input(cells[firsts].int())]
    if features is not None:
        results.append(features[firsts.to(features.device) if isinstance(features, Tensor) else firsts.cpu().numpy()])
    if labels is not None:
        results.append(like_input(_agreed(_as_tensor(labels).to(cells.device), firsts, inverse, ignore_label)))
    results += [like_input(map) for map, wanted in ((firsts, return_index), (inverse, return_inverse)) if wanted]
    return results[0] if len(results) == 1 else tuple(results)


def _divided(coordinates: _Array, size: Any) -> _Array:
    """In the coordinates' own library and precision, so that a point on a boundary falls where it always has."""
    if size is None:
        return coordinates
    sizes = np.asarray(size.cpu() if isinstance(size, Tensor) else size)
    if sizes.shape not in ((), coordinates.shape[1:]) or not (sizes > 0).all():
        raise ValueError(f"quantization_size must be one positive number or {coordinates.shape[1]}, not {size!r}")
    if not sizes.ndim:
        return coordinates if size == 1 else coordinates / sizes.item()
    if isinstance(coordinates, Tensor):
        return coordinates / torch.tensor(sizes, dtype=torch.float32, device=coordinates.device)
    quotients: _Array = coordinates / sizes
    return quotients


def _agreed(labels: Tensor, firsts: Tensor, inverse: Tensor, ignore_label: int) -> Tensor:
    labels = labels.reshape(len(inverse)).int()
    return labels[firsts].index_fill(0, inverse[labels != labels[firsts][inverse]], ignore_label)


def batched_coordinates(coords: Sequence[_Array], dtype: torch.dtype = torch.int32, device: _Device = None) -> Tensor:
    """The samples' coordinates end to end, each behind its index, and on the CPU by default. For int32, floored."""
    if dtype not in (torch.int32, torch.float32):
        raise ValueError(f"dtype must be torch.int32 or torch.float32, not {dtype}")
    parts = [_as_tensor(part) for part in coords]
    if len({part.shape[1:] for part in parts}) != 1 or parts[0].ndim != 2:
        raise ValueError(f"coords must be a list of [N, D] with one D, not {[list(part.shape) for part in parts]}")
    parts = [(whole_cells(part) if dtype is torch.int32 else part).to(device or "cpu", dtype) for part in parts]
    return torch.cat([torch.nn.functional.pad(part, (1, 0), value=index) for index, part in enumerate(parts)])


def sparse_collate(
    coords: Sequence[_Array],
    feats: Sequence[_Array],
    labels: Sequence[Any] | None = None,
    dtype: torch.dtype = torch.int32,
    device: _Device = None,
) -> tuple[Any, ...]:
    """Labels that are arrays are joined too. Others, such as a class for each sample, stay a list."""
    if list(map(len, coords)) != list(map(len, feats)):
        raise ValueError(f"the samples have {list(map(len, coords))} coordinates but {list(map(len, feats))} features")
    if device is None and coords and isinstance(coords[0], Tensor):
        device = coords[0].device
    batch = batched_coordinates(coords, dtype, device), torch.cat([_as_tensor(part) for part in feats])
    if labels is None:
        return batch
    is_array = isinstance(labels[0], (Tensor, np.ndarray))
    return *batch, torch.cat([_as_tensor(part) for part in labels]) if is_array else list(labels)


def batch_sparse_collate(
    data: Sequence[Sequence[Any]], dtype: torch.dtype = torch.int32, device: _Device = None
) -> tuple[Any, ...]:
    """For samples that are `(coords, feats)` or `(coords, feats, labels)`."""
    coords, feats, *labels = zip(*data, strict=True)
    return sparse_collate(coords, feats, labels[0] if labels else None, dtype, device)


def fnv_hash_vec(arr: npt.NDArray[Any]) -> npt.NDArray[np.uint64]:
    """The 64-bit FNV-1 hash of each row, with a column in the place of each byte."""
    hashes = np.full(len(arr), 0xCBF29CE484222325, dtype=np.uint64)
    for column in arr.astype(np.int64).view(np.uint64).T:
        hashes = hashes * np.uint64(0x100000001B3) ^ column
    return hashes


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: Literal["fan_in", "fan_out"] = "fan_in", nonlinearity: Any = "leaky_relu"
) -> Tensor:
    """For a kernel `[taps, C_in, C_out]`. A matrix is taken for the weight of a linear layer."""
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f"mode must be fan_in or fan_out, not {mode!r}")
    if tensor.ndim not in (2, 3):
        raise ValueError(f"tensor must be a kernel or a matrix, not {list(tensor.shape)}")
    taps, inputs, outputs = tensor.shape if tensor.ndim == 3 else (1, *reversed(tensor.shape))
    fan = taps * (inputs if mode == "fan_in" else outputs)
    return torch.nn.init.normal_(tensor, std=torch.nn.init.calculate_gain(nonlinearity, a) / math.sqrt(fan))


def _as_tensor(values: _Array) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, order="C"))
