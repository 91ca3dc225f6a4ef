"""Layers that spconv itself pickled. They have the attributes of the adapter's, and a few more."""

from typing import Any

from tapconv.compat.cumm.tensorview import gemm
from tapconv.compat.spconv.core import ConvAlgo


def adopted(state: dict[str, Any]) -> dict[str, Any]:
    """A convolution's state as the adapter keeps it. Raises if it would compute something else here."""
    if "record_voxel_count" not in state and state.get("algo") is ConvAlgo.Native:  # spconv 2.2 added the first.
        raise NotImplementedError(
            "spconv 2.1 pickled this layer with ConvAlgo.Native, whose weight has another layout: save the model's "
            "state dict there, and convert it with tapconv.compat.convert_checkpoint from 'spconv2.1_native'"
        )
    return state | {"act_type": gemm.Activation(state["act_type"].value)} if "act_type" in state else state
