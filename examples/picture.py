"""A scene's voxels, coloured by class."""

from pathlib import Path

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor

from examples.scenes import CLASSES, GRID

COLOURS = ("#d9d9d9", "#4c8fd6", "#f0913a", "#3aa876")


def draw(positions: Tensor, panels: dict[str, Tensor], path: Path) -> None:
    """One view of the scene for each set of labels in `panels`."""
    cells = tuple(positions.cpu().numpy().T)
    filled, colours = np.zeros(GRID, dtype=bool), np.zeros((*GRID, 3))
    filled[cells] = True
    figure = Figure(figsize=(5.5 * len(panels), 5.2), layout="constrained")
    for index, (title, labels) in enumerate(panels.items(), 1):
        colours[cells] = np.array([to_rgb(colour) for colour in COLOURS])[labels.cpu().numpy()]
        axes = figure.add_subplot(1, len(panels), index, projection="3d", title=title)
        axes.voxels(filled, facecolors=colours)
        axes.set(xlim=(0, GRID[0]), ylim=(0, GRID[1]), zlim=(0, GRID[2]))
        axes.set_box_aspect(GRID, zoom=1.08)
        axes.set_axis_off()
    handles = [Patch(color=colour, label=name) for name, colour in zip(CLASSES, COLOURS, strict=True)]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(CLASSES), frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
