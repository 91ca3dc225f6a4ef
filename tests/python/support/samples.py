"""Stores a program for each group of operators and a model for each kind of layer, with their results.

Run it with the release installed: `python samples.py FOLDER`. `graph/test_released.py` reads what it writes.
"""

import sys
from pathlib import Path

import torch

import tapconv
from tapconv import functional as F
from tapconv import nn
from tapconv.compat.mx_driving import spconv as mx_driving
from tapconv.compat.spconv import pytorch as spconv

GRID = (5, 6, 7)


def sparse(features, coords):
    return tapconv.SparseTensor(features, coords, GRID, batch_size=2)


class Convolutions(torch.nn.Module):
    """No two axes have the same geometry, so that an attribute in the wrong place shows."""

    def __init__(self):
        super().__init__()
        geometry = {"kernel_size": (3, 2, 1), "stride": (2, 1, 3), "padding": (1, 0, 0), "dilation": (1, 2, 1)}
        self.first = nn.SubmanifoldConv3d(2, 4, (3, 1, 5), dilation=(2, 1, 1), groups=2, algorithm="masked")
        self.down = nn.SparseConv3d(4, 4, **geometry, groups=4, bias=False)
        self.up = nn.SparseConvTranspose3d(4, 2, **geometry)
        self.fused = tapconv.fuse(nn.Sequential(nn.Residual(nn.SubmanifoldConv3d(2, 2, 3)), torch.nn.ReLU()))

    def forward(self, features, coords):
        x = self.first(sparse(features, coords))
        coarse = self.down(x)
        return coarse.features, coarse.coords, self.fused(self.up(coarse, sites=x)).features


class Resampling(torch.nn.Module):
    def forward(self, features, coords):
        x = sparse(features, coords)
        pooled = F.upsample(F.avg_pool(x, (2, 1, 2)), (2, 1, 2), sites=x)
        kept = F.prune(x, features[:, 0] > 0)
        points = coords + coords.new_tensor([0, 1, 1, 1]) * 0.75
        return F.add(pooled, kept).features, F.sample(x, points), F.sample(x, points, "nearest"), F.global_max_pool(x)


class Dense(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.plane = nn.Conv2d(2, 2, (2, 3), stride=(2, 1), padding=(0, 2), dilation=(1, 2), groups=2)
        self.line = nn.Conv1d(2, 1, 2, padding="same", bias=False)
        self.weight = torch.nn.Parameter(torch.randn(2, 3))

    def forward(self, features, coords):
        x = sparse(features, coords)
        dense = x.dense()
        codes = F.encode_sites(x.sites, "hilbert")
        image = self.plane(dense.sum(2).contiguous(memory_format=torch.channels_last))
        tiles = F.tiled_matmul([features.split(1, 1)], [row.split(2, 1) for row in self.weight.split(1)])
        rows = tapconv.SparseTensor.from_dense(dense).features
        return self.line(image.flatten(2)), *tiles[0], rows, codes, F.decode_sites(codes, GRID, "hilbert")


class Gradients(torch.nn.Module):
    """A program that differentiates itself names the operators of the backward pass."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.SparseConv3d(2, 2, 2), nn.MaxPool(2, 1), nn.AvgPool(2), nn.ToDense(), nn.Conv3d(2, 1, (1, 2, 2))
        )

    def forward(self, features, coords):
        loss = self.layers(sparse(features, coords)).square().sum()
        return torch.autograd.grad(loss, [features, *self.parameters()])


def models():
    """Each takes two channels on `GRID`, in the form that its name starts with."""
    relu = torch.nn.ReLU
    body = nn.Sequential(nn.SubmanifoldConv3d(2, 2, 3), nn.BatchNorm(2), relu(), nn.SubmanifoldConv3d(2, 2, 1))
    block = nn.Sequential(
        nn.Residual(body, torch.nn.Linear(2, 2)), relu(), nn.SparseConv3d(2, 2, 2), nn.BatchNorm(2), relu()
    )
    branches = spconv.ConcatTable().add(spconv.Identity()).add(spconv.SubMConv3d(2, 2, 1))
    yield "sparse_fused", block
    yield "sparse_pools", nn.Sequential(
        *(nn.AvgPool(2), nn.SyncBatchNorm(2), nn.Upsample(2), nn.ToDense(), nn.FromDense(), nn.GlobalMaxPool())
    )  # fmt: skip
    yield "dense", torch.nn.Sequential(
        *(nn.Conv3d(2, 2, 2, padding="same"), torch.nn.Flatten(2, 3), nn.Conv2d(2, 2, 3, 2, 1, padding_mode="reflect")),
        *(torch.nn.Flatten(2), nn.Conv1d(2, 2, 3, stride=4, groups=2)),
    )  # fmt: skip
    yield "spconv", spconv.SparseSequential(
        *(spconv.SparseConv3d(2, 2, 2, 2, indice_key="a"), spconv.SparseBatchNorm(2), spconv.SparseReLU()),
        *(spconv.SparseInverseConv3d(2, 2, 2, indice_key="a"), branches, spconv.AddTable(), spconv.SparseMaxPool3d(2)),
        *(spconv.SparseConvTranspose3d(2, 2, 2), spconv.SparseAvgPool3d(2), spconv.ToDense()),
    )  # fmt: skip
    for name, library in ("spconv", spconv), ("mx_driving", mx_driving):
        layers = library.SubMConv3d(2, 2, 3, indice_key="b"), torch.nn.BatchNorm1d(2), library.SparseConv3d(2, 2, 2, 2)
        yield f"{name}_fused", library.SparseSequential(*layers)


def run_model(name, model, features, coords):
    if name.startswith("sparse"):
        result = model(sparse(features, coords))
    elif name.startswith("dense"):
        result = model(sparse(features, coords).dense())
    else:
        library = spconv if name.startswith("spconv") else mx_driving
        result = model(library.SparseConvTensor(features, coords, GRID, 2))
    return getattr(result, "features", result)


def run_program(file, features, coords):
    """Its results, and the gradient of the features unless it is itself a gradient."""
    features = features.clone().requires_grad_()
    results = torch.export.load(file).module()(features, coords)
    losses = [result.sin().sum() for result in results if result.requires_grad and file.stem != "gradients"]
    return [result.detach() for result in results] + list(torch.autograd.grad(losses, features) if losses else ())


def scan(density):
    coords = (torch.rand(2, *GRID) < density).nonzero().int().contiguous()
    return torch.randn(len(coords), 2), coords


def main(folder):
    torch.manual_seed(0)
    traced, inputs = scan(0.03), scan(0.06)
    samples = {"inputs": inputs, "programs": {}, "models": {}}
    rows = {0: torch.export.Dim("rows")}
    for kind in Convolutions, Resampling, Dense, Gradients:
        name, example = kind.__name__.lower(), (traced[0].clone().requires_grad_(kind is Gradients), traced[1])
        exported = torch.export.export(kind().eval(), example, dynamic_shapes=(rows, rows))
        for node in exported.graph.nodes:  # They hold the paths of source files.
            node.meta.pop("stack_trace", None)
        torch.export.save(exported, folder / f"{name}.pt2")
        samples["programs"][name] = run_program(folder / f"{name}.pt2", *inputs)

    for name, model in models():
        run_model(name, model, *traced)  # Gives the batch norms their statistics.
        model = tapconv.fuse(model) if name.endswith("fused") else model.eval()
        samples["models"][name] = model, run_model(name, model, *inputs).detach()
    down, up = spconv.SparseConv3d(2, 2, 2, 2, indice_key="a"), spconv.SparseInverseConv3d(2, 2, 2, indice_key="a")
    with torch.no_grad():
        keyed = down(spconv.SparseConvTensor(*inputs, GRID, 2))
        samples["keyed"] = keyed, up, up(keyed).features
    samples["layers"] = [nn.Add(), nn.Cat(), nn.Prune(), nn.Sample("nearest"), nn.GlobalAvgPool()]
    torch.save(samples, folder / "samples.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
