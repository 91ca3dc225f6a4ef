"""The adapter for spconv 2.x."""

from tapconv.compat.spconv import constants, pytorch, utils
from tapconv.compat.spconv.core import ConvAlgo

__all__ = ["SPCONV_VERSION_NUMBERS", "ConvAlgo", "__version__", "constants", "pytorch", "utils"]

__version__ = "2.3.8"  # Without a suffix: OpenPCDet reads all but the first two characters as a float.
SPCONV_VERSION_NUMBERS = [int(number) for number in __version__.split(".")]
