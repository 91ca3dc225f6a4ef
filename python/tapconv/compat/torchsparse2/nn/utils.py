from tapconv.compat._torchsparse.layers import fapply
from tapconv.compat._torchsparse.points import get_kernel_offsets

__all__ = ["fapply", "get_kernel_offsets"]
