"""TileOPs's classes of convolution kernels. Here they only describe: the operators make them."""

import dataclasses

from tapconv._ops.dense_conv import ConvPlan


@dataclasses.dataclass(frozen=True)
class Kernel:
    plan: ConvPlan
    """What tapconv runs for these shapes on this device."""
    use_direct: bool
    """Whether there are several groups, each with one input and one output channel."""


class Conv1dKernel(Kernel):
    pass


class Conv1dPointwiseKernel(Kernel):
    pass


class GroupConv1dKernel(Kernel):
    pass


class Conv2dKernel(Kernel):
    pass


class Conv2d1x1Kernel(Kernel):
    pass


class Conv2dSymmetricKernel(Kernel):
    pass


class GroupConv2dKernel(Kernel):
    pass


class Conv3dKernel(Kernel):
    pass


class GroupConv3dKernel(Kernel):
    pass
