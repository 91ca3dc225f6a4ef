"""Generated scans: points on the surfaces of boxes, balls and poles on a floor, with a label for every point."""

import torch
from torch import Tensor
from torch.utils.data import Dataset

CLASSES = ("floor", "box", "ball", "pole")

Scan = tuple[Tensor, Tensor]  # Points `[N, 3 + attributes]` in metres with z up, and labels `[N]` that index `CLASSES`.

_ROOM = torch.tensor([4.0, 4.0, 2.0])
_OBJECTS = 7
_CANDIDATES = 100_000
_THICKNESS = 0.08


class Scenes(Dataset[Scan]):
    """One scan for each seed. Any other data set of scans can take its place."""

    def __init__(self, seeds: range) -> None:
        self.seeds = seeds

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> Scan:
        generator = torch.Generator().manual_seed(self.seeds[index])

        def uniform(low: float, high: float, count: int = 1) -> Tensor:
            return torch.empty(count).uniform_(low, high, generator=generator)

        # For each thing, how far every point lies outside it.
        points = torch.rand(_CANDIDATES, 3, generator=generator) * _ROOM
        distances, labels = [points[:, 2] - uniform(0.1, 0.3)], [0]
        for number in range(_OBJECTS):
            offsets = points - torch.cat([uniform(0.4, 3.6, 2), uniform(0.4, 0.8)])
            labels.append(1 + number % 3)
            match CLASSES[labels[-1]]:
                case "box":
                    distances.append((offsets.abs() - uniform(0.25, 0.6, 3)).amax(dim=1))
                case "ball":
                    distances.append(offsets.norm(dim=1) - uniform(0.35, 0.6))
                case "pole":
                    distances.append(
                        torch.maximum(offsets[:, :2].norm(dim=1) - 0.12, offsets[:, 2] - uniform(0.5, 1.1))
                    )
        distance, nearest = torch.stack(distances).min(dim=0)
        on_surface = (distance > -_THICKNESS) & (distance <= 0)
        return points[on_surface], torch.tensor(labels)[nearest[on_surface]]
