"""What compiled models call in place of a few of PyTorch's operations on many rows, in inference."""

import torch
from torch import Tensor

from tapconv import _core
from tapconv._backends.choice import choice_for
from tapconv._ops.conv import native_conv
from tapconv._ops.epilogue import Epilogue, activate
from tapconv._ops.reduce import gather

# With fewer values than this a pass over them takes less time than the launches that would save it.
FEWEST_VALUES = 1 << 23
WIDEST_INPUT = 1024  # On longer sums PyTorch's product gains more than an epilogue saves.
_FEWEST_ROWS = 1 << 17  # Of a few values each.


def linear(input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, epilogue: Epilogue) -> Tensor:
    """A linear layer with an epilogue: a convolution of one tap."""
    rows, width = input.shape
    if rows * weight.shape[0] < FEWEST_VALUES or width > WIDEST_INPUT or not choice_for(input.device)["conv"]:
        output = torch.nn.functional.linear(input, weight, bias)
        return activate(epilogue, output if residual is None else output.add_(residual))
    return native_conv(input, weight.unsqueeze(1), bias, residual, (_core.identity_map(input), 1, "auto"), epilogue)


def take_rows(features: Tensor, rows: Tensor) -> Tensor:
    """`features[rows]`, for which PyTorch gives each row a block of threads, however short it is."""
    if rows.shape[0] * features.shape[1] < FEWEST_VALUES or not features.is_contiguous():
        return features[rows]
    # PyTorch still reads the indices, and so counts negative ones from the end and refuses those out of range.
    table = torch.arange(features.shape[0], dtype=torch.int32, device=features.device)[rows]
    return gather(features, table.unsqueeze(1))


def repeat_rows(input: Tensor, repeats: Tensor, output_size: int | None) -> Tensor:
    """`repeat_interleave` of rows, which has the same fault. Indexing both axes gives each value a thread."""
    if input.shape[0] < _FEWEST_ROWS or input.shape[1] > 16 or repeats.shape != input.shape[:1]:
        return torch.repeat_interleave(input, repeats, 0, output_size=output_size)
    rows = torch.repeat_interleave(repeats, output_size=output_size)
    return input[rows.unsqueeze(1), torch.arange(input.shape[1], device=input.device)]


def add_repeated(input: Tensor, repeats: int, residual: Tensor) -> Tensor:
    """`residual + input.repeat_interleave(repeats, 1)` in one pass."""
    output, groups = residual.new_empty(residual.shape), (input.shape[1], repeats)
    torch.add(residual.unflatten(1, groups), input.unsqueeze(2), out=output.unflatten(1, groups))
    return output
