"""Generated scenes: the surfaces of boxes, balls and poles on a floor, with a label for every voxel."""

from collections.abc import Sequence

import torch
from torch import Tensor

import tapconv

CLASSES = ("floor", "box", "ball", "pole")
GRID = (40, 40, 20)
OBJECTS = 7

_CELLS = torch.cartesian_prod(*map(torch.arange, GRID))


def batch(seeds: Sequence[int], device: torch.device) -> tuple[tapconv.SparseTensor, Tensor]:
    """One scene for each seed, and each row's label. The only feature is 1, so shape alone tells the classes apart."""
    volumes = torch.full((len(seeds), *GRID), -1)
    for volume, seed in zip(volumes, seeds, strict=True):
        volume.copy_(_scene(seed))
    coords, labels = (volumes >= 0).nonzero().to(device), volumes[volumes >= 0].to(device)
    return tapconv.SparseTensor(torch.ones(len(coords), 1, device=device), coords, GRID, len(seeds)), labels


def _scene(seed: int) -> Tensor:
    """Each cell's label, or -1 where it is empty."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(low: float, high: float, count: int = 1) -> Tensor:
        return torch.empty(count).uniform_(low, high, generator=generator)

    # For each thing, how far every cell lies outside it.
    distances, labels = [_CELLS[:, 2] - uniform(0, 3)], [0]
    for index in range(OBJECTS):
        offsets = _CELLS - torch.cat([uniform(4, GRID[0] - 4, 2), uniform(4, 8)])
        labels.append(1 + index % 3)
        match CLASSES[labels[-1]]:
            case "box":
                distances.append((offsets.abs() - uniform(2.5, 6, 3)).amax(dim=1))
            case "ball":
                distances.append(offsets.norm(dim=1) - uniform(3.5, 6))
            case "pole":
                distances.append(torch.maximum(offsets[:, :2].norm(dim=1) - 1.2, offsets[:, 2] - uniform(5, 11)))
    distance, nearest = torch.stack(distances).min(dim=0)
    return torch.tensor(labels)[nearest].where((distance > -1) & (distance <= 0), -1).view(GRID)
