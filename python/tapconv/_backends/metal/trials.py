"""The small, ragged cases on which the guard compares the kernels with the compiled library's CPU back end.

A trial launches every kernel that its operation can, down each of its paths, and raises if any result differs.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from tapconv import _core, _grid
from tapconv._backends.metal import conv, sites
from tapconv._backends.metal.geometry import Sites
from tapconv._backends.metal.maps import SLAB, TableMap
from tapconv._grid import Geometry

# The sites lie in the far corner of a grid whose cells need more than 32 bits.
_GRID = 2**30, 2**20
_ROWS = 75
_SUBMANIFOLD = Geometry((3, 1), (1, 1), (1, 0), (1, 1))
_STRIDED = Geometry((2, 3), (2, 1), (1, 2), (1, 2))
_MANY_TAPS = Geometry((7, 5), (1, 1), (3, 2), (1, 1))
# Two groups, each of which ends within a second tile and a third stage.
_GROUPS, _INPUTS, _OUTPUTS = 2, 67, 70
_WALKS = conv.Options(_GROUPS, "implicit", 1), conv.Options(_GROUPS, "masked_split_k", 2)


def try_sites(device: torch.device) -> None:
    coords = _coords(repeats=True)
    for geometry in _STRIDED, _STRIDED._replace(stride=(1, 2), transposed=True):
        expected, grid = _reached_sites(coords, geometry)
        _compare("the list of sites", sites.reached_sites(Sites(coords.to(device), _GRID, 2), grid, geometry), expected)


def try_maps(device: torch.device) -> None:
    """A layer whose weights are the identity, on features that count the rows, spells out the CPU's map."""
    for ours, theirs, kernel in _maps(device, _MANY_TAPS):
        neighbors, order, slab_masks = (tensor.cpu() for tensor in ours.table)
        rows, taps = neighbors.shape
        counter = torch.arange(1, theirs.input_rows + 1, dtype=torch.float32)[:, None]
        identity = torch.eye(taps, dtype=torch.float32).view(taps, *kernel, 1)
        expected = _core.conv(theirs, counter, identity, None, None, ("none", 0), _cpu_options(1)).int() - 1
        _compare("the table of neighbours", neighbors, expected)
        _compare("the order of the rows", order.sort().values, torch.arange(rows, dtype=torch.int32))
        masks = torch.stack([slab.any(0) for slab in (expected[order] >= 0).split(SLAB)])
        _compare("the masks of the slabs", slab_masks, masks.byte())


def try_conv(device: torch.device, dtype: torch.dtype) -> None:
    ours, theirs, kernel = next(_maps(device, _SUBMANIFOLD))
    input, weight, residual = _operands(theirs, kernel, dtype)
    bias = residual[1]
    # Each walk meets every activation, and most of these sums lie where the activations bend.
    for options, activation in itertools.product(_WALKS, conv.ACTIVATIONS):
        addends = [None if activation == "none" else addend for addend in (bias, residual)]
        expected = _core.conv(theirs, input, weight, addends[0], addends[1], (activation, 0.25), _cpu_options(_GROUPS))
        on_device = [None if addend is None else addend.to(device) for addend in addends]
        epilogue = conv.Epilogue(on_device[0], on_device[1], activation, 0.25)
        actual = conv.output(ours, input.to(device), weight.to(device), options, epilogue)
        is_exact = activation in ("none", "relu", "leaky_relu")
        _compare(f"the output with the activation {activation}", actual, expected, approximate=not is_exact)


def try_conv_grads(device: torch.device, dtype: torch.dtype) -> None:
    for (ours, theirs, kernel), options in itertools.product(_maps(device, _SUBMANIFOLD), _WALKS):
        operands = _operands(theirs, kernel, dtype)
        specs = (operands[1].shape, torch.float32), torch.float32
        expected = _core.conv_grads(theirs, *operands, *specs, _cpu_options(_GROUPS))
        input, weight, grad = (operand.to(device) for operand in operands)
        _compare("the input's gradient", conv.input_grad(ours, grad, weight, options), expected[0])
        _compare("the weight's gradient", conv.weight_grad(ours, input, grad, options).view(weight.shape), expected[1])
        _compare("the bias's gradient", conv.bias_grad(grad), expected[2])


def _coords(repeats: bool) -> Tensor:
    """Shuffled, in two samples. Like all numbers here they are not random, which would disturb the caller's."""
    cells = torch.arange(_ROWS) % (60 if repeats else _ROWS) * 37 % 126
    return torch.stack([cells // 63, _GRID[0] - 1 - cells // 7 % 9, _GRID[1] - 1 - cells % 7], dim=1).int()


def _reached_sites(coords: Tensor, geometry: Geometry) -> tuple[Tensor, tuple[int, ...]]:
    """The CPU's, and their grid."""
    (reached,) = _core.reached_levels(coords, [(_GRID, geometry)], 2, False)
    return reached, _grid.reached(_grid.from_zero(_GRID), geometry).shape


def _maps(device: torch.device, submanifold: Geometry) -> Iterator[tuple[TableMap, _core.Map, tuple[int, ...]]]:
    """Ours, the CPU's and their kernel: a submanifold without and with repeats, and a strided map."""
    for repeats in False, True:
        coords = _coords(repeats)
        inputs = Sites(coords.to(device), _GRID, 2)
        theirs = _core.submanifold_map(coords, _GRID, submanifold.kernel, submanifold.dilation, False)
        yield TableMap(theirs, inputs, None, submanifold), theirs, submanifold.kernel
    output_coords, grid = _reached_sites(coords, _STRIDED)
    theirs = _core.conv_map(coords, _GRID, output_coords, grid, _STRIDED, True, False)
    yield TableMap(theirs, inputs, Sites(output_coords.to(device), grid, 2), _STRIDED), theirs, _STRIDED.kernel


def _operands(map: _core.Map, kernel: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """An input, a weight and an output's shape of values. Their sums are exact in float32, but not in 16 bits."""

    def values(*shape: int) -> Tensor:
        counter = torch.arange(torch.Size(shape).numel())
        return ((counter * counter // 7 % 61 - 30).float() / 32).to(dtype).view(shape)

    inputs, outputs = _GROUPS * _INPUTS, _GROUPS * _OUTPUTS
    return values(map.input_rows, inputs), values(outputs, *kernel, _INPUTS), values(map.output_rows, outputs)


def _cpu_options(groups: int) -> tuple[int, _core.Algorithm, bool, str, int]:
    return groups, _core.Algorithm.auto, False, "", 0


def _compare(what: str, actual: Tensor, expected: Tensor | None, approximate: bool = False) -> None:
    """Exactly, unless an exponential is involved. That may move a result to the next number of its dtype."""
    assert expected is not None
    actual = actual.cpu()
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise RuntimeError(f"{what} has another shape or dtype than the CPU's")
    wrong = actual != expected
    if approximate:
        wrong = ~torch.isclose(actual.float(), expected.float(), rtol=torch.finfo(actual.dtype).eps, atol=2**-16)
    if wrong.any():
        raise RuntimeError(f"{what} differs from the CPU's in {int(wrong.sum())} of {wrong.numel()} elements")
