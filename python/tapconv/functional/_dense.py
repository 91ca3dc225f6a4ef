"""Dense convolutions, with the arguments of `torch.nn.functional`."""

from torch import Tensor

from tapconv._arguments import autocast, may_autocast, require_tensor
from tapconv._ops.dense_conv import ConvPlan, conv_dense, plan
from tapconv._ops.dense_layer import Axes, Layer, layer_for
from tapconv._ops.epilogue import NO_EPILOGUE, Epilogue
from tapconv.functional._tuning import tuned


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Axes = 1,
    padding: Axes | str = 0,
    dilation: Axes = 1,
    groups: int = 1,
    *,
    tune: bool = False,
) -> Tensor:
    """`conv2d` along one axis. A transposed `[N, L, C]` tensor counts as channels-last, and so is its output."""
    return convolve(1, input, weight, bias, stride, padding, dilation, groups, tune)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Axes = 1,
    padding: Axes | str = 0,
    dilation: Axes = 1,
    groups: int = 1,
    *,
    tune: bool = False,
) -> Tensor:
    """Convolves a dense tensor as `torch.nn.functional.conv2d` does.

    Args:
        input: `[N, C_in, H, W]` or `[C_in, H, W]` in float16, bfloat16, float32 or float64.
        weight: `[C_out, C_in / groups, *kernel]`.
        bias: `[C_out]`.
        stride: The step of the kernel, for all axes or for each.
        padding: The zeros added at both ends, for all axes or for each, or `"valid"` or `"same"`.
        dilation: The distance between taps, for all axes or for each.
        groups: Into how many independent parts both widths are divided.
        tune: Times the forward kernels at the first call with these shapes, which waits for the GPU, and uses the
            fastest. Another process may then round differently.

    Returns:
        A tensor that is channels-last if the input or the weight is.
    """
    return convolve(2, input, weight, bias, stride, padding, dilation, groups, tune)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Axes = 1,
    padding: Axes | str = 0,
    dilation: Axes = 1,
    groups: int = 1,
    *,
    tune: bool = False,
) -> Tensor:
    """`conv2d` along three axes."""
    return convolve(3, input, weight, bias, stride, padding, dilation, groups, tune)


def conv_plan(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Axes = 1,
    padding: Axes | str = 0,
    dilation: Axes = 1,
    groups: int = 1,
    *,
    tune: bool = False,
) -> ConvPlan:
    """What `conv1d`, `conv2d` or `conv3d` would run for these arguments. The weight's shape says which is meant."""
    require_tensor(weight, "weight")
    if not 3 <= weight.dim() <= 5:
        raise ValueError(f"weight must be [C_out, C_in / groups, *kernel] with 1 to 3 axes, not {list(weight.shape)}")
    if not _is_batched(input, weight.dim() - 2):
        input = input.unsqueeze(0)
    return plan(*_prepare(input, weight, bias, stride, padding, dilation, groups, tune))


def convolve(
    dimensions: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Axes,
    padding: Axes | str,
    dilation: Axes,
    groups: int,
    tune: bool = False,
    epilogue: Epilogue = NO_EPILOGUE,
) -> Tensor:
    if (type(input) is not Tensor or input.dim() != dimensions + 2) and not _is_batched(input, dimensions):
        options = stride, padding, dilation, groups, tune, epilogue
        return convolve(dimensions, input.unsqueeze(0), weight, bias, *options).squeeze(0)
    input, weight, bias, layer = _prepare(input, weight, bias, stride, padding, dilation, groups, tune)
    return conv_dense(input, weight, bias, None, layer, epilogue)


def _is_batched(input: Tensor, dimensions: int) -> bool:
    require_tensor(input, "input")
    leading = input.dim() - dimensions
    if leading not in (1, 2):
        raise ValueError(
            f"input must be [N, C, *grid] or [C, *grid] with a {dimensions}-dimensional grid, not {list(input.shape)}"
        )
    return leading == 2


def _prepare(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Axes,
    padding: Axes | str,
    dilation: Axes,
    groups: int,
    tune: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Layer]:
    """The operands in the dtype to compute in, and their layer."""
    require_tensor(weight, "weight")
    if bias is not None:
        require_tensor(bias, "bias")
    layer = layer_for(input, weight, stride, padding, dilation, groups)
    if may_autocast(input):
        input, weight, bias = autocast(input), autocast(weight), None if bias is None else autocast(bias)
    return input, weight, bias, tuned(layer, input, weight, bias) if tune else layer
