"""A scan's points, coloured by class."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor

from examples.scenes import CLASSES

COLOURS = ("#d9d9d9", "#4c8fd6", "#f0913a", "#3aa876")


def draw(points: Tensor, panels: dict[str, Tensor], path: Path) -> None:
    """One view of the scan for each set of labels in `panels`."""
    positions = points.cpu().numpy()
    colours = to_rgba_array(COLOURS[: len(CLASSES)])
    if len(CLASSES) > len(COLOURS):
        colours = colormaps["turbo"](np.linspace(0, 1, len(CLASSES)))
    figure = Figure(figsize=(5.5 * len(panels), 5.2), layout="constrained")
    for index, (title, labels) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), index, projection="3d", title=title)
        axes.scatter(*positions.T, s=6, c=colours[labels.cpu().numpy()], linewidths=0, depthshade=False)
        axes.set_box_aspect(np.ptp(positions, axis=0), zoom=1.08)
        axes.set_axis_off()
    handles = [Patch(color=colour, label=name) for name, colour in zip(CLASSES, colours, strict=True)]
    figure.legend(handles=handles, loc="outside lower center", ncols=min(len(CLASSES), 7), frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
