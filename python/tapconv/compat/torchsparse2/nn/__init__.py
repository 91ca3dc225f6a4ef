from tapconv.compat._torchsparse.layers import BatchNorm, GlobalAvgPool, GlobalMaxPool, GroupNorm, LeakyReLU, ReLU, SiLU
from tapconv.compat.torchsparse2.nn import functional, utils
from tapconv.compat.torchsparse2.nn.modules import Conv3d

__all__ = [
    "BatchNorm",
    "Conv3d",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GroupNorm",
    "LeakyReLU",
    "ReLU",
    "SiLU",
    "functional",
    "utils",
]
