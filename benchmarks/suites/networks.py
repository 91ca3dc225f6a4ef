"""Three published networks as lists of layers that name no library. `model.py` runs them."""

import functools
import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from benchmarks.suites.problems import Conv


class Linear(NamedTuple):
    """A 1x1x1 convolution, which is a plain matrix product in every library."""

    c_in: int
    c_out: int


class Norm(NamedTuple):
    kind: Literal["batch", "layer"]
    channels: int


class Activation(NamedTuple):
    name: Literal["relu", "silu"]


class Residual(NamedTuple):
    """Adds the results of both branches."""

    body: "Network"
    shortcut: "Network" = ()


class Skip(NamedTuple):
    """A level of a U-Net. The body's inverse layer returns to the input's sites, whose channels are then appended."""

    body: "Network"


class Subdivide(NamedTuple):
    """Deals each site's channels to its eight children on a grid twice as fine, and keeps the occupied ones."""


Layer = Conv | Linear | Norm | Activation | Residual | Skip | Subdivide
Network = Sequence[Layer]

RELU, SILU = Activation("relu"), Activation("silu")
_conv = functools.partial(Conv, bias=False)  # A batch norm follows.


def _normalized(conv: Conv) -> list[Layer]:
    return [conv, Norm("batch", conv.c_out), RELU]


def _basic_block(c_in: int, c_out: int) -> list[Layer]:
    body = [*_normalized(_conv(c_in, c_out)), _conv(c_out, c_out), Norm("batch", c_out)]
    return [Residual(body, [] if c_in == c_out else [Linear(c_in, c_out), Norm("batch", c_out)]), RELU]


def lidar_encoder() -> Network:
    """BEVFusion's, with 21 convolutions. The first axis is height."""
    stages = (
        _conv(16, 32, stride=(2, 2, 2)),
        _conv(32, 64, stride=(2, 2, 2)),
        _conv(64, 128, stride=(2, 2, 2), padding=(0, 1, 1)),
        _conv(128, 128, (3, 1, 1), (2, 1, 1), (0, 0, 0)),
    )
    layers = _normalized(_conv(5, 16))
    for down in stages:
        layers += 2 * _basic_block(down.c_in, down.c_in) + _normalized(down)
    return layers


def segmentation_unet() -> Network:
    """Pointcept's SpUNet, with 60 convolutions, five of them 1x1x1."""
    encoder, decoder, blocks = (32, 32, 64, 128, 256), (96, 96, 128, 256, 256), (2, 3, 4, 6)
    halving = functools.partial(_conv, kernel=(2, 2, 2), stride=(2, 2, 2), padding=(0, 0, 0))
    deeper: list[Layer] = []
    for level in reversed(range(len(blocks))):
        skipped, wide, narrow = encoder[level], encoder[level + 1], decoder[level]
        down, up = halving(skipped, wide), halving(decoder[level + 1], narrow, inverse=True)
        body = _normalized(down) + blocks[level] * _basic_block(wide, wide) + deeper + _normalized(up)
        deeper = [Skip(body), *_basic_block(narrow + skipped, narrow), *_basic_block(narrow, narrow)]
    return [*_normalized(_conv(6, 32, (5, 5, 5))), *deeper, Linear(96, 20)]


def shape_decoder(widths: Sequence[int] = (1024, 512, 256, 128, 64)) -> Network:
    """TRELLIS.2's, with 40 convolutions on five grids. The children that it would predict are given."""
    layers: list[Layer] = []
    for (wide, narrow), blocks in zip(itertools.pairwise(widths), (4, 16, 8, 4), strict=True):
        block = Residual([Conv(wide, wide), Norm("layer", wide), Linear(wide, 4 * wide), SILU, Linear(4 * wide, wide)])
        layers += [*blocks * [block], Norm("layer", wide), SILU, Conv(wide, 8 * narrow), Subdivide()]
        layers += [Residual([Norm("layer", narrow), SILU, Conv(narrow, narrow)])]
    return layers


def convolutions_of(network: Network) -> Network:
    """Only the convolutions, and the subdivisions that take them from grid to grid."""
    layers: list[Layer] = []
    for layer in network:
        if isinstance(layer, Residual):
            layers += convolutions_of(layer.body)
        elif isinstance(layer, Conv | Subdivide):
            layers.append(layer)
    return layers


def decoder_convolutions() -> Network:
    return convolutions_of(shape_decoder())
