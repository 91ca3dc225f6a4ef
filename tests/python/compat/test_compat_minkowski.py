"""The adapter for MinkowskiEngine, against sums over the offsets that its kernels have."""

import numpy as np
import pytest
import torch

import lattice
from compat_support import assert_equal
from lattice import assert_close_with_gradients, leaf
from tapconv.compat import MinkowskiEngine as ME


def make(device, stride=1, channels=3, dimensions=3):
    coords = lattice.scaled(lattice.signed_sites(200, dimensions), [stride] * dimensions)
    return ME.SparseTensor(leaf(len(coords), channels, device=device), coords.to(device), tensor_stride=stride)


def offsets(kernel, step=1):
    """The first axis runs fastest. An odd one is centred, and an even one starts at its site."""
    axes = [[(tap - size // 2 * (size % 2)) * step for tap in range(size)] for size in kernel]
    return [offset[::-1] for offset in lattice.box(*axes[::-1])]


def floored(coords, stride):
    steps = [stride] * (coords.shape[1] - 1)
    return lattice.scaled(lattice.floored(coords.cpu(), steps), steps)


def assert_same_sites(actual, expected):
    assert sorted(actual.tolist()) == sorted(expected.tolist())


def assert_convolves(layer, x, y, taps):
    expected = lattice.convolved(x.F, lattice.neighbours(x.C, y.C, taps), layer.kernel, layer.bias)
    assert_close_with_gradients(y.F, expected, [x.F, *layer.parameters()])


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation"),
    [((3, 3, 3), 1, 2), ((2, 3, 4), 1, 1), ((3, 3, 3), 2, 1), ((2, 2, 2), 2, 1), ((1, 1, 1), 2, 1), ((3, 2), 3, 1)],
)
def test_convolutions_write_to_floored_sites_and_transposed_ones_return(device, kernel, stride, dilation):
    x, options = make(device, 2, dimensions=len(kernel)), {"bias": True, "dimension": len(kernel)}
    down = ME.MinkowskiConvolution(3, 4, kernel, stride, dilation, **options).to(device, torch.float64)
    up = ME.MinkowskiConvolutionTranspose(4, 2, kernel, stride, dilation, **options).to(device, torch.float64)
    y = down(x)
    assert y.tensor_stride == [2 * stride] * len(kernel)
    assert_same_sites(y.C, floored(x.C, 2 * stride))
    assert_convolves(down, x, y, offsets(kernel, 2 * dilation))
    z = up(y)
    assert z.coordinate_map_key == x.coordinate_map_key
    assert_convolves(up, y, z, lattice.negated(offsets(kernel, 2 * dilation)))


def test_a_cross(device):
    x, cross = make(device, dimensions=2), ME.KernelGenerator(5, region_type=ME.RegionType.HYPER_CROSS, dimension=2)
    layer = ME.MinkowskiConvolution(3, 4, kernel_generator=cross, dimension=2).to(device, torch.float64)
    assert_convolves(layer, x, layer(x), [(0, 0), (1, 0), (2, 0), (-2, 0), (-1, 0), (0, 1), (0, 2), (0, -2), (0, -1)])


def test_a_channelwise_convolution(device):
    x = make(device)
    layer = ME.MinkowskiChannelwiseConvolution(3, 3, stride=2, bias=True, dimension=3).to(device, torch.float64)
    y = layer(x)
    expected = lattice.convolved(
        x.F, lattice.neighbours(x.C, y.C, offsets((3, 3, 3))), layer.kernel.diag_embed(), layer.bias
    )
    assert_close_with_gradients(y.F, expected, [x.F, *layer.parameters()])


@pytest.mark.parametrize("size", [2, 3])
def test_generating_and_pruning(device, size):
    x, taps = make(device, 2), offsets([size] * 3)
    layer = ME.MinkowskiGenerativeConvolutionTranspose(3, 2, size, 2, dimension=3).to(device, torch.float64)
    y = layer(x)
    assert_same_sites(y.C, (x.C.cpu()[:, None] + torch.tensor([(0, *tap) for tap in taps])).flatten(0, 1).unique(dim=0))
    assert_convolves(layer, x, y, lattice.negated(taps))
    kept = y.F[:, 0] > 0
    pruned = ME.MinkowskiPruning()(y, kept)
    assert_equal(pruned.F, lattice.rows_at(y.F, lattice.neighbours(y.C, pruned.C, [(0, 0, 0)])[:, 0]))
    assert_same_sites(pruned.C, y.C[kept])


@pytest.mark.parametrize(("name", "reduction"), [("Sum", "sum"), ("Avg", "mean"), ("Max", "max")])
@pytest.mark.parametrize(("size", "stride"), [(2, 2), (3, 2), (3, 1), (3, 3)])
def test_pooling(device, name, reduction, size, stride):
    x = make(device)
    y = getattr(ME, f"Minkowski{name}Pooling")(size, stride, dimension=3)(x)
    assert_same_sites(y.C, floored(x.C, stride))
    table = lattice.neighbours(x.C, y.C, lattice.box(*[range(size)] * 3) if size == stride else offsets([size] * 3))
    assert_close_with_gradients(y.F, lattice.pooled(x.F, table, reduction), [x.F])


def test_unpooling_copies_each_parent(device):
    x = make(device)
    y = ME.MinkowskiAvgPooling(2, 2, dimension=3)(x)
    z = ME.MinkowskiPoolingTranspose(2, 2, dimension=3)(y)
    table = lattice.neighbours(y.C, z.C, lattice.negated(offsets((2, 2, 2))))
    assert_close_with_gradients(z.F, lattice.pooled(y.F, table, "sum"), [x.F])


def test_samples_are_pooled_broadcast_normalised_and_split(device):
    x = make(device)
    samples = x.C[:, 0].long()
    parts = [x.F[samples == sample] for sample in range(2)]
    means, variances = (
        torch.stack([f(part) for part in parts]) for f in (lambda p: p.mean(0), lambda p: p.var(0, False))
    )
    scaled = ME.MinkowskiBroadcastMultiplication()(x, ME.MinkowskiGlobalAvgPooling()(x))
    assert_close_with_gradients(scaled.F, x.F * means[samples], [x.F])
    normalised = ME.MinkowskiInstanceNorm(3).to(device, torch.float64)(x)
    assert_close_with_gradients(normalised.F, (x.F - means[samples]) / (variances[samples] + 1e-8).sqrt(), [x.F])
    for rows, part, expected in zip(x._batchwise_row_indices, x.decomposed_features, parts, strict=True):
        assert_equal(part, x.F[rows])
        assert_equal(x.F[rows.sort().values], expected)


def test_a_sum_on_different_sites(device):
    x, coords = make(device), lattice.signed_sites(200).to(device)
    y = ME.SparseTensor(leaf(len(coords), 3, device=device), coords, coordinate_manager=x.coordinate_manager)
    total = x + y
    assert_same_sites(total.C, torch.cat([x.C, y.C]).unique(dim=0))
    left, right = (lattice.rows_at(t.F, lattice.neighbours(t.C, total.C, [(0, 0, 0)])[:, 0]) for t in (x, y))
    assert_close_with_gradients(total.F, left + right, [x.F, y.F])


def test_a_field_is_averaged_sliced_and_interpolated(device):
    points = torch.cat([torch.randint(2, (150, 1)), torch.randint(-16, 16, (150, 3)) / 8], dim=1)
    features = leaf(150, 3, device=device)
    field = ME.TensorField(features, points.to(device))
    x = field.sparse()
    together = (points.floor()[:, None] == points.floor()).all(2).double()
    assert_close_with_gradients(x.slice(field).F, together @ features.cpu() / together.sum(1, keepdim=True), [features])
    interpolated = x.features_at_coordinates(points.to(device, torch.float64))
    assert_close_with_gradients(interpolated, lattice.tent_weights(points, x.C) @ x.F.cpu(), [features])


def test_quantising_and_batching():
    points = np.array([[0.9, -0.1], [2.0, 2.0], [0.6, -0.4], [2.1, 2.2]])
    cells, first, inverse = ME.utils.sparse_quantize(
        points, quantization_size=0.5, return_index=True, return_inverse=True
    )
    assert (cells.tolist(), first.tolist(), inverse.tolist()) == ([[1, -1], [4, 4]], [0, 1], [0, 1, 0, 1])
    labels = np.array([1, 7, 9, 7], dtype=np.int32)
    assert ME.utils.sparse_quantize(points, labels=labels, quantization_size=0.5)[1].tolist() == [-100, 7]
    coords, features = ME.utils.sparse_collate([cells, cells[:1]], [points[:2], points[:1]])
    assert coords.tolist() == [[0, 1, -1], [0, 4, 4], [1, 1, -1]] and features.tolist() == points[[0, 1, 0]].tolist()


def test_no_rows(device):
    x = ME.SparseTensor(leaf(0, 3, device=device), torch.zeros(0, 4, dtype=torch.int32, device=device))
    kinds = ME.MinkowskiConvolution, ME.MinkowskiConvolutionTranspose
    model = torch.nn.Sequential(*(kind(3, 3, 3, 2, dimension=3) for kind in kinds)).to(device, torch.float64)
    y = model(x)
    y.F.sum().backward()
    assert y.shape == (0, 3) and not model[0].kernel.grad.any()


def test_misuse_is_named(device):
    x = make(device)
    with pytest.raises(ValueError, match="share a coordinate manager"):
        ME.cat(x, make(device))
    with pytest.raises(ValueError, match="dimension must be 1 to 4"):
        ME.MinkowskiConvolution(3, 3, 3, dimension=6)
    with pytest.raises(ValueError, match="multiples of that stride"):
        ME.SparseTensor(x.F, x.C, tensor_stride=2)
    with pytest.raises(ValueError, match="must be a multiple of"):
        ME.MinkowskiConvolutionTranspose(3, 3, 2, 2, dimension=3)(x)
    with pytest.raises(TypeError, match="must be a MinkowskiEngine SparseTensor"):
        ME.MinkowskiConvolution(3, 3, 3, dimension=3)(x.F)
