from tapconv.compat._torchsparse.layers import global_avg_pool, global_max_pool, leaky_relu, relu
from tapconv.compat._torchsparse.points import spcount, sphashquery, spvoxelize
from tapconv.compat.torchsparse1.nn.functional.conv import conv3d
from tapconv.compat.torchsparse1.nn.functional.devoxelize import calc_ti_weights, spdevoxelize
from tapconv.compat.torchsparse1.nn.functional.hash import sphash

__all__ = [
    "calc_ti_weights",
    "conv3d",
    "global_avg_pool",
    "global_max_pool",
    "leaky_relu",
    "relu",
    "spcount",
    "spdevoxelize",
    "sphash",
    "sphashquery",
    "spvoxelize",
]
