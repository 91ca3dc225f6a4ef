"""Other projects' unedited models, timed as their users run them."""

from pathlib import Path

SAVED = Path(__file__).with_name("results.json")  # The run that docs/performance.md shows.
LIBRARIES = ("peer", "eager", "compiled")
TITLES = {
    "detector-inference": "OpenPCDet's backbone, one scan",
    "detector-step": "OpenPCDet's backbone, training step",
    "segmenter-inference": "Pointcept's SpUNet, inference",
    "segmenter-step": "Pointcept's SpUNet, training step",
    "decoder-inference": "TRELLIS.2's shape decoder",
}
