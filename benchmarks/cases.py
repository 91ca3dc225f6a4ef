"""The cases of a workloads folder, and the tensors that make one concrete."""

import json
import math
import runpy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tapconv import _reference
from tapconv._measure import Precision, reference_results

CPU_GEOMETRIES = ("lidar", "room", "object256")
CPU_WIDTHS = (16, 32, 64, 128)


class Case(NamedTuple):
    geometry: str
    batch: int
    c_in: int
    c_out: int
    kernel: tuple[int, ...] = (3, 3, 3)


@dataclass(frozen=True)
class Problem:
    """One layer's operands, which every library is given."""

    coords: torch.Tensor
    spatial_shape: tuple[int, ...]
    batch_size: int
    features: torch.Tensor
    weight: torch.nn.Parameter
    bias: torch.nn.Parameter
    output_grad: torch.Tensor

    @classmethod
    def random(cls, case: Case, coords: torch.Tensor, spatial_shape: tuple[int, ...], dtype: torch.dtype) -> "Problem":
        generator = torch.Generator(coords.device).manual_seed(0)

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, device=coords.device, dtype=dtype)

        weight = normal(case.c_out, *case.kernel, case.c_in) / math.sqrt(math.prod(case.kernel) * case.c_in)
        return cls(
            coords,
            spatial_shape,
            case.batch,
            features=normal(len(coords), case.c_in).requires_grad_(),
            weight=torch.nn.Parameter(weight),
            bias=torch.nn.Parameter(normal(case.c_out)),
            output_grad=normal(len(coords), case.c_out),
        )

    @property
    def device(self) -> torch.device:
        return self.coords.device

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(self.weight.shape[1:-1])

    @property
    def operands(self) -> tuple[torch.Tensor, ...]:
        return (self.features, self.weight, self.bias)

    def gradients(self, output: torch.Tensor, keep_graph: bool = False) -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(output, self.operands, self.output_grad, retain_graph=keep_graph)

    def expected(self, training: bool) -> tuple[torch.Tensor, ...]:
        map = _reference.submanifold_map(_reference.Sites(self.coords, self.spatial_shape), self.kernel, (1, 1, 1))
        return reference_results(map, self.operands, self.output_grad if training else None)


class Workloads:
    """A folder with a `workloads.py` that defines two names, and optionally `baselines/h100.json`.

    `SUBMANIFOLD` maps names to objects with the fields of `Case`. `coordinates(geometry, batch)` returns an int32
    array of sites and the grid's shape.
    """

    def __init__(self, folder: Path) -> None:
        self._definitions = runpy.run_path(str(folder / "workloads.py"))
        self._baselines = folder / "baselines" / "h100.json"

    def cases(self, device: torch.device) -> dict[str, Case]:
        if device.type == "cpu":
            return {f"{name}-{width}": Case(name, 1, width, width) for name in CPU_GEOMETRIES for width in CPU_WIDTHS}
        return {
            name: Case(*(getattr(entry, field) for field in Case._fields))
            for name, entry in self._definitions["SUBMANIFOLD"].items()
        }

    def problem(self, case: Case, device: torch.device, precision: Precision) -> Problem:
        coords, spatial_shape = self._definitions["coordinates"](case.geometry, case.batch)
        return Problem.random(case, torch.from_numpy(coords).to(device), spatial_shape, precision.dtype)

    def recorded(self) -> dict[str, Any] | None:
        """The peers' fp16 times from an earlier run, if the folder has them."""
        return json.loads(self._baselines.read_text()) if self._baselines.exists() else None
