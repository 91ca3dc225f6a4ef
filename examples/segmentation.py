"""Trains a U-Net to label the points of generated scans, and draws the result.

python -m examples.segmentation
torchrun --standalone --nproc-per-node 2 -m examples.segmentation
"""

import argparse
import importlib.util
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, distributed
from torch.utils.data import DataLoader, Dataset

import tapconv
from examples.scenes import CLASSES, Scan, Scenes
from tapconv import SparseTensor, functional, nn

VOXEL_SIZE = 0.1  # In metres.
GRID = 512, 512, 128  # In voxels. The exported network's grid is this, or larger if the held-out scans need it.
HELD_OUT = Scenes(range(8))  # Training takes the seeds after these.


def voxelized(points: Tensor) -> tuple[SparseTensor, Tensor]:
    """The network's input, and each point's row. The only feature is 1, so shape alone tells the classes apart."""
    x, rows = tapconv.voxelize(points, VOXEL_SIZE)
    return x.with_features(torch.ones_like(x.features[:, :1])), rows


def augmented(points: Tensor) -> Tensor:
    """Turned about the vertical, scaled and jittered. Any columns after x, y and z stay as they are."""
    angle = 2 * math.pi * torch.rand(()).item()
    cos, sin = math.cos(angle), math.sin(angle)
    positions = points[:, :3].to(torch.promote_types(points.dtype, torch.float32))
    turned = positions @ positions.new_tensor([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    moved = turned * torch.empty(()).uniform_(0.9, 1.1) + 0.005 * torch.randn_like(turned)
    return torch.cat([moved, points[:, 3:]], dim=1)


class TrainingSet(Dataset[tuple[SparseTensor, SparseTensor]]):
    """Gives a scan's voxels and the most common label in each. `DataLoader` batches both by `tapconv.collate`."""

    def __init__(self, scans: Dataset[Scan]) -> None:
        self.scans = scans

    def __getitem__(self, index: int) -> tuple[SparseTensor, SparseTensor]:
        points, labels = self.scans[index]
        x, rows = voxelized(augmented(points))
        return x, functional.pool_points(labels.long()[:, None], rows, x, reduce="mode")


def block(in_channels: int, out_channels: int) -> nn.Sequential:
    conv = nn.SubmanifoldConv3d(in_channels, out_channels, 3, bias=False)
    return nn.Sequential(conv, nn.BatchNorm(out_channels), torch.nn.ReLU())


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
        self.layers = nn.Sequential(block(1, 16), Level(16, 32, 48), torch.nn.Linear(16, len(CLASSES)))

    def forward(self, x: SparseTensor) -> Tensor:
        logits: Tensor = self.layers(x).features
        return logits


def mean_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Weights every row of every rank alike, although the ranks have different numbers of rows, or none."""
    rows = torch.full((), float(len(labels)), device=logits.device)
    if distributed.is_initialized():
        distributed.all_reduce(rows)
        rows /= distributed.get_world_size()  # DistributedDataParallel averages the ranks' gradients.
    return torch.nn.functional.cross_entropy(logits, labels, reduction="sum") / rows


def train(
    network: torch.nn.Module,
    loader: DataLoader[tuple[SparseTensor, SparseTensor]],
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    if distributed.is_initialized():
        network = torch.nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.01, total_steps=len(loader))
    scaler = torch.amp.GradScaler(device.type, init_scale=1024, enabled=dtype is torch.float16)
    for step, (x, labels) in enumerate(loader, 1):
        with torch.autocast(device.type, dtype, enabled=dtype is not torch.float32):
            logits = network(x.to(device, non_blocking=True))
            loss = mean_loss(logits, labels.features[:, 0].to(device, non_blocking=True))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        if is_first_rank():
            show_progress(step, len(loader), loss.item())


def is_first_rank() -> bool:
    return not distributed.is_initialized() or distributed.get_rank() == 0


def show_progress(done: int, steps: int, loss: float) -> None:
    """Redraws one line on a terminal, and writes about ten to a log."""
    filled = 30 * done // steps
    line = f"[{'#' * filled:-<30}] step {done}/{steps}, loss {loss:.3f}"
    if sys.stderr.isatty():
        print(f"\r{line}", end="\n" if done == steps else "", file=sys.stderr, flush=True)
    elif 10 * done % steps < 10:
        print(line, file=sys.stderr)


@torch.no_grad()
def predict(network: torch.nn.Module, points: Tensor) -> Tensor:
    """Each point takes the label of its voxel, or -1 if its position is not finite."""
    x, rows = voxelized(points)
    logits: Tensor = network.eval()(x)
    return torch.nn.functional.pad(logits.argmax(dim=1), (0, 1), value=-1)[rows]  # Row -1 reads the padding.


def evaluate(network: torch.nn.Module, device: torch.device, picture: Path) -> None:
    points, labels = zip(*(HELD_OUT[index] for index in range(len(HELD_OUT))), strict=True)
    predictions = [predict(network, scan.to(device)).cpu() for scan in points]
    predicted = torch.cat(predictions)
    predicted, truth = predicted[predicted >= 0], torch.cat(labels).long()[predicted >= 0]
    accuracy, majority = (predicted == truth).float().mean(), truth.bincount().max() / len(truth)
    print(f"Held-out accuracy on points {accuracy:.1%}, against {majority:.1%} for the commonest class")
    if importlib.util.find_spec("matplotlib") is None:
        print("No picture was drawn, because matplotlib is not installed.")
        return
    from examples.picture import draw

    shown = predictions[0] >= 0
    draw(points[0][shown, :3], {"Truth": labels[0][shown], "Prediction": predictions[0][shown]}, picture)
    print(f"The first held-out scan is drawn in {picture}")


def export(network: torch.nn.Module, device: torch.device, path: Path) -> None:
    """A network file has a fixed grid, and room for a stated number of sites. Both suit twice the held-out scans."""
    scans = [voxelized(HELD_OUT[index][0].to(device))[0] for index in range(len(HELD_OUT))]
    extents = map(max, zip(GRID, *([2 * cells for cells in x.spatial_shape] for x in scans), strict=True))
    grid = [1 << (cells - 1).bit_length() for cells in extents]  # No stride leaves out the end of a power of two.
    x = max(scans, key=len)
    max_sites = max(100_000, 2 * len(x))
    network.eval()
    path.parent.mkdir(parents=True, exist_ok=True)
    tapconv.export(lambda f, c: network(SparseTensor(f, c, grid, 1)), (x.features, x.coords), path, max_sites)
    print(f"The network is exported to {path}, for {max_sites} sites on a grid of {grid}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--steps", type=int, default=300, help="default: %(default)s")
    add("--batch-size", type=int, default=4, help="scans in a step, on all ranks together (default: %(default)s)")
    add("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    add(
        "--dtype",
        choices=["float16", "bfloat16", "float32"],
        help="of autocast (default: float16, or float32 on a CPU)",
    )
    add("--workers", type=int, default=2, help="processes that prepare scans (default: %(default)s)")
    add("--eager", action="store_true", help="train without tapconv.compile")
    add("--picture", type=Path, default=Path("build/segmentation.png"), help="default: %(default)s")
    add("--network", type=Path, default=Path("build/segmentation.tap"), help="default: %(default)s")
    options = parser.parse_args(arguments)
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if min(options.steps, options.batch_size) < 1 or options.batch_size % ranks:
        parser.error(f"--steps and --batch-size must be positive, and the latter a multiple of the {ranks} ranks")

    device = torch.device(options.device)
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if distributed.is_torchelastic_launched():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")

    torch.manual_seed(0)
    network: torch.nn.Module = UNet().to(device)
    if distributed.is_initialized() and device.type == "cuda":  # DistributedDataParallel refuses it on a CPU.
        network = nn.SyncBatchNorm.convert_sync_batchnorm(network)

    scans = Scenes(range(len(HELD_OUT), len(HELD_OUT) + options.steps * options.batch_size))
    torch.manual_seed(1 + rank)  # Each rank augments in its own way.
    loader = DataLoader(
        TrainingSet(scans),
        options.batch_size // ranks,
        sampler=range(rank, len(scans), ranks),
        num_workers=options.workers,
        pin_memory=device.type == "cuda",
    )
    dtype = getattr(torch, options.dtype or ("float16" if device.type == "cuda" else "float32"))
    # A compiled model shares its parameters, so this trains `network`.
    train(network if options.eager else tapconv.compile(network), loader, device, dtype)
    if is_first_rank():
        evaluate(network, device, options.picture)
        export(network, device, options.network)
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
