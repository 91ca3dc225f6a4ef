"""Trains a U-Net to segment generated scenes, and draws the result.

python -m examples.segmentation
torchrun --standalone --nproc-per-node 2 -m examples.segmentation
"""

import argparse
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, distributed

from examples import scenes
from tapconv import SparseTensor, functional, nn

HELD_OUT = range(8)  # Seeds. Training takes the ones after them.


def block(in_channels: int, out_channels: int) -> nn.Sequential:
    # Group norm sees one sample at a time, so the ranks need not share statistics.
    conv = nn.SubmanifoldConv3d(in_channels, out_channels, 3, bias=False)
    return nn.Sequential(conv, nn.GroupNorm(4, out_channels), torch.nn.ReLU())


class Level(torch.nn.Module):
    """Goes to a grid half as fine and through the deeper levels, then returns to the sites that it came from."""

    def __init__(self, fine: int, coarse: int, *deeper: int) -> None:
        super().__init__()
        self.down = nn.Sequential(nn.SparseConv3d(fine, coarse, kernel_size=2, stride=2), block(coarse, coarse))
        self.deeper = Level(coarse, *deeper) if deeper else torch.nn.Identity()
        self.up = nn.SparseConvTranspose3d(coarse, fine, kernel_size=2, stride=2)
        self.merge = block(2 * fine, fine)

    def forward(self, x: SparseTensor) -> SparseTensor:
        context = self.up(self.deeper(self.down(x)), sites=x)
        y: SparseTensor = self.merge(functional.cat([x, context]))
        return y


class UNet(torch.nn.Module):
    """Returns each row's logits."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(block(1, 16), Level(16, 32, 48), torch.nn.Linear(16, len(scenes.CLASSES)))

    def forward(self, x: SparseTensor) -> Tensor:
        logits: Tensor = self.layers(x).features
        return logits


def mean_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Weights every row of every rank alike, although the ranks have different numbers of rows, or none."""
    rows = logits.new_tensor(len(labels))
    if distributed.is_initialized():
        distributed.all_reduce(rows)
        rows /= distributed.get_world_size()  # DistributedDataParallel averages the ranks' gradients.
    return torch.nn.functional.cross_entropy(logits, labels, reduction="sum") / rows


def train(network: torch.nn.Module, steps: int, batch_size: int, device: torch.device) -> None:
    rank, ranks = (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)
    if ranks > 1:
        network = torch.nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.01, total_steps=steps)
    for step in range(steps):
        first = len(HELD_OUT) + step * batch_size
        x, labels = scenes.batch(range(first + rank, first + batch_size, ranks), device)
        loss = mean_loss(network(x), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if rank == 0:
            show_progress(step + 1, steps, loss.item())


def show_progress(done: int, steps: int, loss: float) -> None:
    """Redraws one line on a terminal, and writes about ten to a log."""
    filled = 30 * done // steps
    line = f"[{'#' * filled:-<30}] step {done}/{steps}, loss {loss:.3f}"
    if sys.stderr.isatty():
        print(f"\r{line}", end="\n" if done == steps else "", file=sys.stderr, flush=True)
    elif 10 * done % steps < 10:
        print(line, file=sys.stderr)


@torch.no_grad()
def evaluate(network: UNet, device: torch.device, picture: Path) -> None:
    x, labels = scenes.batch(HELD_OUT, device)
    predictions = network.eval()(x).argmax(dim=1)
    accuracy, majority = (predictions == labels).float().mean(), labels.bincount().max() / len(labels)
    print(f"Held-out accuracy {accuracy:.1%}, against {majority:.1%} for the commonest class")
    if importlib.util.find_spec("matplotlib") is None:
        print("No picture was drawn, because matplotlib is not installed.")
        return
    from examples.picture import draw

    first = x.coords[:, 0] == 0
    draw(x.coords[first, 1:], {"Truth": labels[first], "Prediction": predictions[first]}, picture)
    print(f"The first held-out scene is drawn in {picture}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--steps", type=int, default=300, help="default: %(default)s")
    add("--batch-size", type=int, default=4, help="scenes in a step, on all ranks together (default: %(default)s)")
    add("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--picture", type=Path, default=Path("build/segmentation.png"), help="default: %(default)s")
    options = parser.parse_args(arguments)
    if min(options.steps, options.batch_size) < 1:
        parser.error("--steps and --batch-size must be positive")

    device = torch.device(options.device)
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if distributed.is_torchelastic_launched():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")

    torch.manual_seed(0)
    network = UNet().to(device)
    train(network, options.steps, options.batch_size, device)
    if not distributed.is_initialized() or distributed.get_rank() == 0:
        evaluate(network, device, options.picture)
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
