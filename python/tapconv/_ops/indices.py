"""Sites that follow a client's own coordinates, which it may write to at any time. The adapters call them indices.

`tapconv.compile` does not trace into these functions. It calls them with fake tensors, and makes each a node.
"""

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.compiler import is_dynamo_compiling

from tapconv import _core
from tapconv._backends.choice import is_capturing
from tapconv._ops.schema import Axes
from tapconv._ops.sites import copy_of, own_sites

NO_VERSION = -1


def version_of(indices: Tensor) -> int:
    """How often the tensor has been written to. A tracer gets one symbol until the next write."""
    if not isinstance(indices, FakeTensor):
        return NO_VERSION if indices.is_inference() else indices._version
    if torch.compiler.is_exporting():
        raise NotImplementedError(
            "torch.export does not take the sparse layers of the adapters for spconv and mx_driving. Use "
            "tapconv.export, or build the model from tapconv.nn"
        )
    symbols: dict[int, int] = vars(indices).setdefault("_tapconv_versions", {})
    if indices._version not in symbols:
        symbols[indices._version] = indices.fake_mode.shape_env.create_unbacked_symint()  # type: ignore[union-attr, assignment]
    return symbols[indices._version]


def are_unchanged(indices: Tensor, version: int, coords: Tensor) -> bool:
    """Whether `indices` still hold `coords`, as they did at that `version`. A tracer says so only if it is sure."""
    if is_dynamo_compiling():
        return torch.fx.experimental.symbolic_shapes.statically_known_true(version_of(indices) == version)
    if indices.is_inference() or indices._version != version:
        return False
    # Changes through NumPy or `data` are not counted. On a GPU, looking for them would make every layer wait.
    if not indices.is_cpu or type(indices) is not Tensor:
        return True
    if indices.dtype is torch.int32 and indices.is_contiguous():
        return _core.same_bytes(indices, coords)  # `torch.equal` is slow beside a small layer.
    return torch.equal(indices, coords)


def follow_indices(
    indices: Tensor, grid: Axes, batch_size: int, check: bool, known: Tensor | None, version: int
) -> Tensor:
    """`own_sites`, or any `known` result of it if the indices are unchanged since that `version`."""
    if isinstance(indices, FakeTensor):
        return own_sites.shapes(indices, grid, batch_size, check)
    if known is not None and are_unchanged(indices, version, known):
        return known
    return own_sites(indices, grid, batch_size, check and not is_capturing(indices.device))


def indices_from(coords: Tensor) -> Tensor:
    """A copy for the client. One that was made in inference mode would not count its changes."""
    if not torch.is_inference_mode_enabled():
        return copy_of(coords)
    with torch.inference_mode(False):
        return copy_of(coords)
