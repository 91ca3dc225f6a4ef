"""Layers that spconv itself pickled. They have the attributes of the adapter's, and a few more."""

from typing import Any

from tapconv.compat.spconv.core import ConvAlgo


def refuse_foreign_state(state: dict[str, Any]) -> None:
    """Raises for a convolution that would compute something else here than where it was pickled."""
    if (activation := state.get("act_type")) is not None and activation.value != 0:
        raise NotImplementedError(
            "tapconv's adapter for spconv does not offer fused activations: pickle the model before fusing it"
        )
    if "record_voxel_count" not in state and state.get("algo") is ConvAlgo.Native:  # spconv 2.2 added the first.
        raise NotImplementedError(
            "spconv 2.1 pickled this layer with ConvAlgo.Native, whose weight has another layout: save the model's "
            "state dict there, and convert it with tapconv.compat.convert_checkpoint from 'spconv2.1_native'"
        )
