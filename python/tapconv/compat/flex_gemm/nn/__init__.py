"""FlexGEMM's layers, which take and return what its operations do."""

from tapconv.compat.flex_gemm.nn import _conv, _resample
from tapconv.compat.flex_gemm.nn._conv import *  # noqa: F403
from tapconv.compat.flex_gemm.nn._resample import *  # noqa: F403

__all__ = []
__all__ += _conv.__all__
__all__ += _resample.__all__
