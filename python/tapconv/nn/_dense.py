"""Dense convolution layers. They inherit PyTorch's arguments, initialisation and state."""

import torch
from torch import Tensor

from tapconv._ops.epilogue import NO_EPILOGUE
from tapconv._unfinished import Unfinished
from tapconv.functional._dense import convolve


class _Conv(torch.nn.modules.conv._ConvNd):
    # `fuse` sets these three. See `Unfinished` for the marks.
    _epilogue = NO_EPILOGUE
    _marks: tuple[str, ...] = ()
    _normalizes = False

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        axes, padding, epilogue = len(self.kernel_size), self.padding, self._epilogue
        if self._normalizes and input.dim() == axes + 1:
            raise ValueError(f"a convolution that has taken over a batch norm needs a batch axis: {list(input.shape)}")
        if self.padding_mode != "zeros":
            input = torch.nn.functional.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
            padding = "valid"
        output = convolve(axes, input, weight, bias, self.stride, padding, self.dilation, self.groups, False, epilogue)
        return Unfinished(output, self._marks) if self._marks else output  # type: ignore[return-value]

    def extra_repr(self) -> str:
        text: str = super().extra_repr()  # type: ignore[no-untyped-call]
        return text if self._epilogue == NO_EPILOGUE else f"{text}, then {self._epilogue.activation}"


class Conv1d(_Conv, torch.nn.Conv1d):
    """`torch.nn.Conv1d` on tapconv's kernels."""


class Conv2d(_Conv, torch.nn.Conv2d):
    """`torch.nn.Conv2d` on tapconv's kernels."""


class Conv3d(_Conv, torch.nn.Conv3d):
    """`torch.nn.Conv3d` on tapconv's kernels."""
