"""Running programs and checkpoints that were made for other libraries.

Each subpackage is an adapter that has the name and the layout of the package that it stands in for.
"""

from tapconv.compat._aliases import NAMES, install
from tapconv.compat._checkpoints import convert_checkpoint

__all__ = ["NAMES", "convert_checkpoint", "install"]
