"""What the operations' fallbacks share. Those run on any device, in plain PyTorch.

They keep to what Apple's MPS has, so float64 appears only where the operands have it. Results are those of the native
back end up to rounding, and in the same order. Unlike that one, they often wait for the device.
"""
