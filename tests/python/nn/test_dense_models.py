"""Layers of audio, image and video models against float64, at the tolerances that kernel libraries test them with."""

import pytest
import torch

from dense_problems import Case, assert_no_faults, cudnn
from problems import DEVICES, FAMILIES, PRECISIONS, describe_faults
from tapconv import functional as F
from tapconv._backends import native

TOLERANCES = {"fp16": 1e-3, "bf16": 1.6e-2}  # Both absolute and relative.
MOST_PRODUCTS_ON_THE_CPU = 3e7

FP16 = [
    Case((2, 64, 512), 128, 3, 1, 1),
    Case((4, 256, 32000), 512, 1),
    Case((4, 128, 4096), 256, 3, 1, 1),
    Case((4, 64, 16000), 128, 5, 2, 2),
    Case((1, 32, 256), 64, 7, 1, 3),
    Case((1, 32, 256), 64, 5, 2, 2),
    Case((1, 32, 256), 64, 3, 1, 1),
    Case((1, 32, 256), 64, 1),
    Case((1, 32, 512), 64, 3, 1, 2, 2),
    Case((1, 32, 128), 64, 3, 1, 2, 2),
    Case((1, 32, 128), 64, 3, 1, "valid"),
    Case((1, 32, 128), 64, 3, 1, "same"),
    Case((1, 16, 129), 32, 2, 1, "same"),
    Case((1, 32, 128), 64, 3, 1, 1, groups=2),
    Case((1, 48, 128), 72, 3, 1, 1, groups=3),
    Case((1, 64, 128), 64, 31, 1, 15, groups=64),
    Case((2, 32, 32, 32), 64, 3, 1, 1),
    Case((1, 32, 32, 32), 64, 3, 1, 1),
    Case((1, 16, 32, 32), 24, 3, 1, 1),
    Case((2, 16, 32, 32), 24, 3, 1, 1),
    Case((1, 3, 112, 112), 64, 3, 2, 1),
    Case((1, 64, 56, 56), 64, 3, 1, 1),
    Case((1, 128, 56, 56), 256, 3, 2, 1),
    Case((1, 64, 28, 28), 128, 3, 2, 1),
    Case((1, 32, 28, 28), 64, 5, 1, 2),
    Case((1, 32, 32, 32), 64, 5, 1, 2),
    Case((1, 64, 28, 28), 128, 5, 2, 2),
    Case((2, 32, 32, 32), 64, 1),
    Case((1, 32, 32, 32), 64, 1),
    Case((1, 16, 32, 32), 64, 1, 1, 1),
    Case((1, 64, 32, 32), 128, 3, 1, 2, 2),
    Case((1, 32, 16, 16), 64, 5, 2, 4, 2),
    Case((1, 16, 16, 16), 16, 3, 1, 1, groups=16),
    Case((1, 16, 16, 16), 32, 3, 1, 1, groups=8),
    Case((1, 128, 28, 28), 256, 3, 1, 1, groups=32),
    Case((1, 16, 8, 32, 32), 32, 3, 1, 1),
    Case((1, 8, 8, 32, 32), 16, 3, 1, 1),
    Case((1, 3, 16, 112, 112), 64, 3, 1, 1),
    Case((1, 64, 8, 56, 56), 128, 3, 2, 1),
    Case((1, 8, 8, 16, 16), 16, 3, 2, 1),
    Case((1, 8, 8, 16, 16), 16, 3, 2, 2, 2),
    Case((1, 16, 8, 32, 32), 32, 3, 1, 2, 2),
    Case((1, 8, 4, 12, 12), 8, 3, 1, 1, groups=8),
    Case((1, 8, 4, 12, 12), 16, 3, 1, 1, groups=4),
    Case((1, 64, 8, 28, 28), 128, 3, 1, 1, groups=32),
]
BF16 = [
    Case((2, 64, 512), 128, 3, 1, 1),
    Case((2, 128, 4096), 256, 3, 2, 1),
    Case((2, 32, 32, 32), 64, 3, 1, 1),
    Case((1, 64, 56, 56), 128, 3, 2, 1),
    Case((1, 64, 28, 28), 64, 1),
    Case((1, 16, 8, 32, 32), 32, 3, 1, 1),
    Case((1, 32, 32, 64, 64), 64, 3, 1, 1),
]


@pytest.mark.parametrize(
    ("device", "case", "precision"),
    [
        (device, case, precision)
        for device in DEVICES
        for precision, layers in [("fp16", FP16), ("bf16", BF16)]
        for case in layers
        if device == "cuda" or case.products <= MOST_PRODUCTS_ON_THE_CPU
    ],
    ids=str,
)
def test_layer(device, case, precision):
    """With and without a bias, on the planner's choice and on each of a GPU's pipelines."""
    shapes = case.input, case.weight, (case.outputs,)
    input, weight, bias = (torch.randn(shape, device=device).to(PRECISIONS[precision]) for shape in shapes)
    families = [name for owner, name in FAMILIES if owner == device == "cuda"]
    faults = []
    for offset in bias, None:
        with cudnn(enabled=False):
            expected = case.theirs(input.double(), weight.double(), None if offset is None else offset.double())
        bound = TOLERANCES[precision] * (1 + expected.abs())
        for kernel in ["", *families]:
            with native.force(kernel):
                plan, output = F.conv_plan(input, weight, offset, *case.arguments), case.ours(input, weight, offset)
            assert (output.shape, output.dtype, output.is_contiguous()) == (expected.shape, input.dtype, True)
            label = f"{case}, {precision}, bias {offset is not None}, forced {kernel!r}, {plan.kind} on {plan.kernel}:"
            faults += describe_faults(label, output, expected, bound)
    assert_no_faults(faults)
