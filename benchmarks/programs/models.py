"""Imports each model from its project's clone, without the rest of that project, and gives it an input."""

import argparse
import importlib
import sys
import types
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

CLONES = {
    "detector": ("OpenPCDet", "https://github.com/open-mmlab/OpenPCDet", "8caccce"),
    "segmenter": ("Pointcept", "https://github.com/Pointcept/Pointcept", "d74c646"),
    "decoder": ("TRELLIS.2", "https://github.com/microsoft/TRELLIS.2", "5565d24"),
}
Coordinates = Callable[[str, int], Tensor]  # Of a geometry, in a batch of this size.


class Program(NamedTuple):
    model: torch.nn.Module
    call: Callable[[torch.nn.Module], Tensor]


def require(parser: argparse.ArgumentParser, clones: Path, kinds: Iterable[str]) -> None:
    """Ends the program unless these models can run."""
    for folder, address, commit in map(CLONES.__getitem__, kinds):
        if not (clones / folder).is_dir():
            parser.error(f"{clones} has no {folder}: clone {address} there, and check out {commit}")
    if not torch.cuda.is_available():
        parser.error("the programs need a GPU, and PyTorch finds none")


def detector(clone: Path, coordinates: Coordinates, training: bool) -> Program:
    _provide("SharedArray")
    source = _import(clone, "pcdet.models.backbones_3d.spconv_backbone")
    batch = 4 if training else 1
    coords = coordinates("lidar_sweeps", batch)

    def call(model: torch.nn.Module, features: Tensor) -> Any:
        outputs = model({"voxel_features": features, "voxel_coords": coords, "batch_size": batch})
        return outputs["encoded_spconv_tensor"].features

    return _in_fp16(source.VoxelResBackBone8x({}, 5, np.array([1440, 1440, 40])), call, coords, 5, training)


def segmenter(clone: Path, coordinates: Coordinates, training: bool) -> Program:
    coords = coordinates("room", 4)
    _provide("pointcept.models.builder", MODELS=types.SimpleNamespace(register_module=lambda *_: lambda model: model))
    _provide("pointcept.models.utils", offset2batch=lambda samples: samples.long())
    _provide("torch_geometric.utils", scatter=None)
    _provide("timm.layers", trunc_normal_=torch.nn.init.trunc_normal_)
    source = _import(clone, "pointcept.models.sparse_unet.spconv_unet_v1m1_base")

    def call(model: torch.nn.Module, features: Tensor) -> Any:
        return model({"grid_coord": coords[:, 1:], "feat": features, "offset": coords[:, 0]})

    return _in_fp16(source.SpUNetBase(6, 20), call, coords, 6, training)


def decoder(clone: Path, coordinates: Coordinates, _: bool) -> Program:
    _provide("trellis2", __path__=[str(clone / "trellis2")])
    sparse_tensor = importlib.import_module("trellis2.modules.sparse").SparseTensor
    source = importlib.import_module("trellis2.models.sc_vaes.sparse_unet_vae")
    surface = coordinates("object1024", 1)
    widths, depths = [1024, 512, 256, 128, 64], [4, 16, 8, 4, 0]
    blocks = ["SparseConvNeXtBlock3d"] * 5, ["SparseResBlockC2S3d"] * 4
    with surface.device:
        model = source.SparseUnetVaeDecoder(7, widths, 32, depths, *blocks, [{}] * 5, use_fp16=True, pred_subdiv=False)
    for weight in model.parameters():
        if weight.ndim > 1 and not weight.any():  # Zeros draw less power, and so multiply faster than trained weights.
            weight.data.normal_(std=0.3 / weight[0].numel() ** 0.5)
    levels = _octree(surface, 4)
    guides = [sparse_tensor(kept.half(), coords) for coords, kept in levels]
    latent = torch.randn(len(levels[0][0]), 32, device=surface.device)
    return Program(model.eval(), lambda model: model(sparse_tensor(latent, levels[0][0]), guide_subs=guides).feats)


def _octree(surface: Tensor, depth: int) -> list[tuple[Tensor, Tensor]]:
    """From the coarsest level on: its sites, and which of their eight children lead to the surface."""
    scale = surface.new_tensor([1, 2, 2, 2])
    corners = surface.new_tensor([[0, i & 1, i >> 1 & 1, i >> 2] for i in range(8)])
    places = torch.tensor([0, 1 << 40, 1 << 20, 1], device=surface.device)
    levels, coords = [], (surface // scale**depth).unique(dim=0).contiguous()
    for level in reversed(range(depth)):
        children = coords[:, None] * scale + corners
        kept = torch.isin((children * places).sum(2), (surface // scale**level * places).sum(1))
        levels.append((coords, kept))
        coords = children[kept]
    return levels


def _in_fp16(model: Any, call: Callable[..., Tensor], coords: Tensor, channels: int, training: bool) -> Program:
    """Training uses autocast, and inference a model in fp16."""
    dtype = torch.float32 if training else torch.float16
    features = torch.randn(len(coords), channels, dtype=dtype, device=coords.device)

    def cast_call(model: torch.nn.Module) -> Tensor:
        with torch.autocast(coords.device.type, torch.float16, enabled=training):
            return call(model, features)

    return Program(model.to(coords.device, dtype).train(training), cast_call)


def _import(clone: Path, name: str) -> Any:
    """Without running the `__init__` of its packages, which import everything."""
    parts = name.split(".")
    for length in range(1, len(parts)):
        _provide(".".join(parts[:length]), __path__=[str(clone.joinpath(*parts[:length]))])
    return importlib.import_module(name)


def _provide(name: str, **members: Any) -> None:
    sys.modules[name] = module = types.ModuleType(name)
    vars(module).update(members)
