"""What the back end asks of PyTorch, beside launching its kernels."""

import re

import pytest
import torch

from metal_support import DEVICE, only_emulated
from problems import Case, Problem
from test_fallback import Recorder, operators_on_mps

pytestmark = [only_emulated, pytest.mark.under("address")]


def test_it_needs_no_product_no_float64_and_nothing_that_mps_lacks(monkeypatch):
    monkeypatch.setattr("tapconv._ops.operation.is_watched", lambda: False)  # An operator would hide the calls.
    layers = [
        Problem(case, "cpu")
        for case in (
            Case(60, 4, 6, (3, 3)),
            Case(60, 4, 6, (3, 3), distinct=40, groups=2),
            Case(60, 4, 6, (2, 2), stride=2, transposed=True),
        )
    ]
    with Recorder() as recorder:
        for layer in layers:
            layer.solve("fp16", device=DEVICE)
    assert "sort.stable" in recorder.operators
    assert not [name for name in recorder.operators if re.search("mm|conv|dot|sum|index_add|index_put|scatter", name)]
    assert torch.float64 not in recorder.dtypes
    assert torch.__version__ < "2.11" or recorder.operators <= operators_on_mps()
