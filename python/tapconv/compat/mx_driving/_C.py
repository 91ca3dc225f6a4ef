"""mx_driving's compiled operator for the gradients of a strided convolution."""

import math

import torch
from torch import Tensor

from tapconv._backends.pytorch.cells import divide
from tapconv.compat._tables import Pairs


def npu_sparse_conv3d_grad(
    former_sorted_indices: Tensor, indices_offset: Tensor, feature: Tensor, weight: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of the features and of the weight. Checking the indices waits for the GPU.

    Args:
        former_sorted_indices: Distinct pairs, each as `input row * V + tap`, ordered by their output rows.
        indices_offset: `[M + 1]`: where each output row's pairs begin. Those before the first have no output.
        feature: `[N, C_in]`.
        weight: `[K0, K1, K2, C_in, C_out]`.
        grad: `[M, C_out]`.
    """
    _check_operands(former_sorted_indices, indices_offset, feature, weight, grad)
    rows, volume = len(feature), math.prod(weight.shape[:3])
    # mx_driving widens float16 too. On 16-bit operands, tensor cores would truncate the long sums as they add.
    wide = torch.promote_types(feature.dtype, torch.float32)
    # It may be called from a backward pass, or for inference.
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(feature.device.type, enabled=False):
        ids, output_rows = _valid_pairs(former_sorted_indices, indices_offset, rows * volume)
        # The features' gradient is a convolution from the pairs onto the input rows. That is linear in the weight, and
        # its derivative along the features is the weight's gradient.
        matrices = weight.detach().flatten(0, 2).transpose(0, 1).to(wide, copy=True).requires_grad_()
        pairs = Pairs(*divide(ids.long(), volume), rows, volume)
        feature_grad = pairs.convolve(grad.detach().to(wide).index_select(0, output_rows), matrices)
        (matrices_grad,) = torch.autograd.grad(feature_grad, matrices, feature.detach().to(wide))
    weight_grad = matrices_grad.transpose(0, 1).contiguous().view(weight.shape)
    return feature_grad.detach().to(feature.dtype), weight_grad.to(weight.dtype)


def _valid_pairs(ids: Tensor, offsets: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """The pairs that have an output row, and those rows."""
    lengths = offsets.diff()
    first, last, falls = torch.stack([offsets[0], offsets[-1], (lengths < 0).any().to(offsets.dtype)]).tolist()
    if falls or first < 0 or last > len(ids):
        raise ValueError(f"indices_offset must not decrease, and must lie within the {len(ids)} indices")
    ids = ids[first:last]
    if ((ids < 0) | (ids > min(limit - 1, torch.iinfo(ids.dtype).max))).any():
        raise ValueError(f"former_sorted_indices must lie below {limit}, the number of input rows times taps")
    return ids, torch.repeat_interleave(lengths, output_size=last - first)


def _check_operands(ids: Tensor, offsets: Tensor, feature: Tensor, weight: Tensor, grad: Tensor) -> None:
    for name, indices in ("former_sorted_indices", ids), ("indices_offset", offsets):
        if indices.ndim != 1 or indices.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"{name} must be a vector of int32, not {list(indices.shape)} of {indices.dtype}")
    if weight.ndim != 5:
        raise ValueError(f"weight must be [K0, K1, K2, C_in, C_out], not {list(weight.shape)}")
    inputs, outputs = weight.shape[3:]
    if feature.shape[1:] != (inputs,):
        raise ValueError(f"feature must be [N, {inputs}], not {list(feature.shape)}")
    if grad.shape != (len(offsets) - 1, outputs):
        raise ValueError(f"grad must be [{len(offsets) - 1}, {outputs}], one row per run, not {list(grad.shape)}")
    if not feature.dtype == weight.dtype == grad.dtype:
        raise ValueError(f"feature, weight and grad differ in dtype: {feature.dtype}, {weight.dtype}, {grad.dtype}")
    if len(devices := {str(operand.device) for operand in (ids, offsets, feature, weight, grad)}) > 1:
        raise ValueError(f"the operands are on different devices: {', '.join(sorted(devices))}")
