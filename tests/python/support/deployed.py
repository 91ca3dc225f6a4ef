"""Small models that between them have every kind of node of a network file, and how to compare one with its model."""

import copy

import torch

import tapconv
from tapconv import nn
from tapconv._testing.measure import worst_error
from tapconv.compat._indexed import IndexedTensor
from tapconv.compat.spconv import pytorch as spconv

GRID = (9, 12, 14)
VOXEL_SIZE, BOUNDS = (0.5, 0.5, 0.25), (-4, -3, -1, 4, 3, 1)
# Of `worst_error`, for a whole network: the roundings of a dozen layers.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}


class Segmenter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.SubmanifoldConv3d(4, 4, 3), nn.BatchNorm(4), torch.nn.LeakyReLU(0.2))
        self.down = nn.Sequential(nn.SparseConv3d(4, 6, 2, 2, bias=False), nn.BatchNorm(6), torch.nn.SiLU())
        self.block = nn.Residual(nn.Sequential(nn.SubmanifoldConv3d(6, 6, 3, groups=6), nn.BatchNorm(6)))
        self.up = nn.SparseConvTranspose3d(6, 3, 2, 2)
        self.norm = nn.GroupNorm(2, 6)
        self.head = nn.Sequential(nn.LayerNorm(11), torch.nn.GELU(), torch.nn.Linear(11, 5))
        self.grow = nn.SparseConv3d(4, 4, (1, 1, 3), padding=(0, 0, 1))
        self.classify = torch.nn.Linear(6, 2)

    def forward(self, features, coords):
        x = self.stem(tapconv.SparseTensor(features, coords, GRID, batch_size=2))
        coarse = self.block(self.down(x))
        pooled = tapconv.functional.upsample(tapconv.functional.max_pool(x, 2), 2, sites=x)
        y = self.head(tapconv.functional.cat([x, self.up(self.norm(coarse), sites=x), pooled]))
        return {
            "logits": y.features[:, 1:4],
            "grown": self.grow(x) + x,
            "scores": (self.classify(tapconv.functional.global_avg_pool(coarse)).sigmoid(), 8),
        }


class Detector(torch.nn.Module):
    """From points to a bird's-eye map, as OpenPCDet's are: on spconv, with the axes as z, y, x."""

    def __init__(self):
        super().__init__()
        self.backbone = spconv.SparseSequential(
            spconv.SubMConv3d(4, 4, 3, bias=False),
            torch.nn.BatchNorm1d(4),
            torch.nn.ReLU(),
            spconv.SparseConv3d(4, 3, 3, 2, (0, 1, 1)),
            torch.nn.ReLU(inplace=True),
        )
        self.neck = torch.nn.Sequential(
            torch.nn.ZeroPad2d(1),
            torch.nn.Conv2d(12, 4, 3, 2, bias=False),
            torch.nn.BatchNorm2d(4),
            torch.nn.ReLU(),
            torch.nn.ConvTranspose2d(4, 3, 2, 2),
            torch.nn.BatchNorm2d(3),
            torch.nn.GELU("tanh"),
        )

    def forward(self, points):
        x, _ = tapconv.voxelize(points, VOXEL_SIZE, BOUNDS, dtype=self.neck[1].weight.dtype)
        dense = self.backbone(spconv.SparseConvTensor(x.features, x.coords[:, [0, 3, 2, 1]], (9, 12, 16), 1)).dense()
        samples, channels, depth, height, width = dense.shape
        return self.neck(dense.view(samples, channels * depth, height, width)).permute(0, 2, 3, 1).half()


def make_model(kind, dtype=torch.float32):
    """In eval mode, with norms that are not the identity."""
    torch.manual_seed(0)
    model = kind()
    for layer in model.modules():
        if isinstance(layer, (torch.nn.modules.batchnorm._BatchNorm, torch.nn.LayerNorm, torch.nn.GroupNorm)):
            for name, values in layer.state_dict().items():
                if values.ndim:
                    values.uniform_(0.5, 1.5) if name in ("weight", "running_var") else values.normal_(0, 0.2)
    return model.to(dtype).eval()


def make_frame(rows, seed=0, dtype=torch.float32, device="cpu", grid=GRID):
    """Features and coordinates of two samples. A few sites repeat."""
    generator = torch.Generator().manual_seed(seed)
    coords = torch.stack([torch.randint(extent, (rows,), generator=generator) for extent in (2, *grid)], dim=1)
    return torch.randn(rows, 4, generator=generator).to(device, dtype), coords.int().to(device)


def make_points(count, seed=0, device="cpu"):
    """Some are out of bounds."""
    generator = torch.Generator().manual_seed(seed)
    return ((torch.randn(count, 4, generator=generator) * torch.tensor([2, 1.5, 0.5, 1])).to(device),)


@torch.no_grad()
def in_float64(model, inputs):
    """The model's result from the `pytorch` back end, which shares no kernel with the engine."""
    wide = copy.deepcopy(model).to("cpu", torch.float64)
    tapconv.set_conv_backend("pytorch")
    try:
        return wide(*[(tensor.double() if tensor.is_floating_point() else tensor).cpu() for tensor in inputs])
    finally:
        tapconv.set_conv_backend(None)


def assert_same(actual, expected, tolerance):
    """In structure and coordinates exactly, and in features to the tolerance."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()), tolerance)
    elif isinstance(expected, (list, tuple)):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, tolerance)
    elif isinstance(expected, (tapconv.SparseTensor, IndexedTensor)):
        names = (
            "features",
            "indices" if isinstance(expected, IndexedTensor) else "coords",
            "spatial_shape",
            "batch_size",
        )
        assert_same(*([getattr(x, name) for name in names] for x in (actual, expected)), tolerance)
    elif not isinstance(expected, torch.Tensor):
        assert actual == expected
    elif not expected.is_floating_point() or not expected.numel():
        assert torch.equal(actual.cpu().to(expected.dtype), expected)
    else:
        assert actual.shape == expected.shape
        assert expected.any()
        # Where the model itself ends by rounding, the two may fall on either side of a tie.
        rounding = 0 if expected.dtype is torch.float64 else torch.finfo(expected.dtype).eps
        assert worst_error(actual.cpu().double(), expected.double()) <= tolerance + rounding


class Wrapped(torch.nn.Module):
    """A model of one function, which takes the input as a sparse tensor, and then these layers."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, torch.nn.ModuleList(layers)

    def forward(self, features, coords):
        return self.function(tapconv.SparseTensor(features, coords, GRID, 2), *self.layers)
