"""The native back end of Apple's GPUs: maps, site creation and sparse convolution with its gradients.

PyTorch compiles `kernels/` on first use and launches them on its own stream, so nothing here links to Metal or to
libtorch. The operations come in through `operations`, where each must first pass the `guard`.
"""
