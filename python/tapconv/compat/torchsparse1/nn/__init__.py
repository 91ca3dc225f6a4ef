from tapconv.compat._torchsparse.layers import BatchNorm, GlobalAvgPool, GlobalMaxPool, GroupNorm, LeakyReLU, ReLU
from tapconv.compat.torchsparse1.nn import functional, utils
from tapconv.compat.torchsparse1.nn.modules import Conv3d

__all__ = [
    "BatchNorm",
    "Conv3d",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GroupNorm",
    "LeakyReLU",
    "ReLU",
    "functional",
    "utils",
]
