from tapconv.compat._torchsparse.layers import global_avg_pool, global_max_pool, leaky_relu, relu, silu
from tapconv.compat._torchsparse.points import spcount, sphashquery, spvoxelize
from tapconv.compat.torchsparse2.nn.functional import conv_config
from tapconv.compat.torchsparse2.nn.functional.conv import conv3d
from tapconv.compat.torchsparse2.nn.functional.conv_config import Dataflow, set_conv_mode
from tapconv.compat.torchsparse2.nn.functional.devoxelize import calc_ti_weights, spdevoxelize
from tapconv.compat.torchsparse2.nn.functional.hash import sphash

__all__ = [
    "Dataflow",
    "calc_ti_weights",
    "conv3d",
    "conv_config",
    "global_avg_pool",
    "global_max_pool",
    "leaky_relu",
    "relu",
    "set_conv_mode",
    "silu",
    "spcount",
    "spdevoxelize",
    "sphash",
    "sphashquery",
    "spvoxelize",
]
