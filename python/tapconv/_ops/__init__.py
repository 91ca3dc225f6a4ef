"""The `torch.library` operators `torch.ops.tapconv.*`, which `torch.compile` and `torch.export` put in their graphs.

Only `backends.traced` calls them. Eager calls do not, since an operator costs several times an `autograd.Function`.
"""

from tapconv._ops import coordinates, dense, features

__all__ = ["coordinates", "dense", "features"]
