"""Tiled matrix products against float64, with tiles that lie in memory in every way."""

import functools
import itertools
import math
import random
from typing import NamedTuple

import pytest
import torch

from dense_problems import Arena, assert_no_faults
from problems import (
    DEVICES,
    FAMILIES,
    KERNELS,
    PRECISIONS,
    describe_faults,
    error_bound,
    every_precision,
    forcing,
    on_gpu,
    poisoned_memory,
    tf32,
)
from tapconv import functional as F
from tapconv._backends import native

needs_gpu = pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU and a build with CUDA")


class Grid(NamedTuple):
    heights: tuple
    widths: tuple
    depths: tuple

    def __str__(self):
        return "_".join("+".join(map(str, extents)) for extents in self)


RAGGED = Grid((70, 131, 5), (33, 136, 2), (65, 7, 90))
ALIGNED = Grid((136, 64), (264, 8, 64), (72, 128))
SMALL = Grid((3, 5), (4, 2, 6), (7, 1))

# How a tile is stored: by rows or by columns, with lines that start on 16 bytes or anywhere, or with gaps along both.
STORAGES = "rows", "columns", "rows+1", "columns+1", "gaps"


def grids(*values):
    return pytest.mark.parametrize("grid", values, ids=str)


def random_grid(seed, counts, total):
    choose = random.Random(seed)
    return Grid(*(tuple(choose.randint(1, total // count) for _ in range(count)) for count in counts))


def split(matrix, heights, widths):
    return [list(row.split(widths, dim=1)) for row in matrix.split(heights)]


def join(tiles):
    return torch.cat([torch.cat(row, dim=1) for row in tiles])


def empty_tiles(arena, heights, widths, storage):
    """`storage` is one of `STORAGES`, or "mixed" for all in turn, or "blocks" for views of one matrix."""
    if storage == "blocks":
        return split(arena.strided((sum(heights), sum(widths)), (sum(widths), 1)), heights, widths)
    storages = itertools.cycle(STORAGES if storage == "mixed" else [storage])

    def tile(height, width):
        order, _, offset = next(storages).partition("+")
        if order == "gaps":
            return arena.strided((height, width), (2 * width + 1, 2))
        length = width if order == "rows" else height
        pitch = length | 1 if offset else length + -length % 8
        return arena.strided((height, width), (pitch, 1) if order == "rows" else (1, pitch), int(offset or 0))

    return [[tile(height, width) for width in widths] for height in heights]


def stored(arena, matrix, heights, widths, storage):
    tiles = empty_tiles(arena, heights, widths, storage)
    values = split(matrix.to(arena.device, arena.dtype), heights, widths)
    for tile, value in zip(itertools.chain(*tiles), itertools.chain(*values), strict=True):
        tile.copy_(value)
    return tiles


@functools.lru_cache(maxsize=16)
def matrices(grid, dtype=None):
    """In float64: a, b, the gradient of c, and c. They are normal numbers rounded to `dtype`, or small integers."""
    generator = torch.Generator().manual_seed(0)
    m, n, k = map(sum, grid)

    def draw(*shape):
        if dtype is None:
            return torch.randint(-2, 3, shape, generator=generator).double()
        return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype).double()

    a, b = draw(m, k), draw(k, n)
    return a, b, draw(m, n), a @ b


def inexact(label, actual, expected):
    return describe_faults(label, actual.cpu(), expected.to(actual.dtype).double(), 0)


def trial(grid, device, precision, storages, kernel="", splits=0, exact=True):
    """The faults of one product. `storages` are those of a, b and out, which may be None."""
    arena = Arena(PRECISIONS[precision], device)
    a, b, _, expected = matrices(grid, None if exact else arena.dtype)
    a_tiles = stored(arena, a, grid.heights, grid.depths, storages[0])
    b_tiles = stored(arena, b, grid.depths, grid.widths, storages[1])
    out = storages[2] and empty_tiles(arena, grid.heights, grid.widths, storages[2])
    with tf32(precision == "tf32"), native.force(kernel, splits), poisoned_memory():
        c_tiles = F.tiled_matmul(a_tiles, b_tiles, out)
    c = join(out or c_tiles)
    label = f"{grid}, {precision}, a, b and out as {storages}, forced {kernel!r} with {splits} splits:"
    assert (c.shape, c.dtype) == (expected.shape, arena.dtype), label
    assert not (stray := arena.stray_writes()), f"{label} {stray} stray writes"
    if exact:
        return inexact(label, c, expected)
    return describe_faults(label, c.cpu(), expected, error_bound(precision, expected, a.abs() @ b.abs(), len(b)))


@pytest.mark.sanitizer
@forcing(on_gpu(KERNELS))
@pytest.mark.parametrize(("precision", "splits"), [("fp16", 2), ("bf16", 40), ("fp32", 5), ("fp64", 3)])
def test_splits_briefly(precision, splits, device, kernel):
    faults = trial(RAGGED, device, precision, ("mixed", "mixed", "mixed"), kernel, splits)
    assert_no_faults(faults + trial(ALIGNED, device, precision, ("rows", "columns", None), kernel, splits))


@forcing(KERNELS)
@every_precision
def test_each_kernel(precision, device, kernel):
    faults = trial(RAGGED, device, precision, ("mixed", "mixed", "mixed"), kernel)
    for orders in itertools.product(["rows", "columns"], repeat=2):
        faults += trial(ALIGNED, device, precision, (*orders, None), kernel)
    assert_no_faults(faults)


@pytest.mark.sanitizer
@forcing(on_gpu(KERNELS))
def test_long_sums_whose_tiles_are_loaded_in_different_ways(device, kernel):
    """The cuts are longer than a ring of stages, or only one to three stages long. Unaligned ones lie between them."""
    grid = Grid((264,), (136, 128), (1096, 64, 70, 130, 8, 192, 832))
    faults = trial(grid, device, "fp16", ("mixed", "rows", None), kernel, 1)
    assert_no_faults(faults + trial(grid, device, "bf16", ("columns", "mixed", None), kernel, 3))


@forcing(FAMILIES)
@every_precision
def test_accuracy(precision, device, kernel):
    assert_no_faults(
        trial(RAGGED, device, precision, ("columns+1", "blocks", None), kernel, exact=False)
        + trial(ALIGNED, device, precision, ("rows", "rows", None), kernel, exact=False)
    )


@grids(RAGGED, ALIGNED)
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_every_storage(grid, precision, device):
    every = *STORAGES, "mixed", "blocks"
    outs = itertools.cycle([*every, None])
    pairs = itertools.product(every, repeat=2)
    assert_no_faults([fault for pair in pairs for fault in trial(grid, device, precision, (*pair, next(outs)))])


@pytest.mark.parametrize("counts", [(1, 1, 1), (1, 12, 1), (12, 1, 2), (2, 1, 12), (4, 5, 6), (12, 12, 12)], ids=str)
def test_many_tiles(counts, device):
    grid = random_grid(0, counts, 400)
    assert_no_faults(
        trial(grid, device, "fp16", ("mixed", "blocks", None))
        + trial(grid, device, "fp32", ("rows", "mixed", "blocks"))
        + trial(grid, device, "bf16", ("columns", "rows", "mixed"), splits=3)
    )


@forcing(FAMILIES)
@pytest.mark.parametrize("splits", [1, 2, 16], ids="splits{}".format)
def test_splits(splits, device, kernel):
    grid = Grid((64,), (136, 24), (520, 33, 256))
    assert_no_faults(
        trial(grid, device, "fp16", ("rows", "columns", None), kernel, splits)
        + trial(grid, device, "fp32", ("mixed", "mixed", "mixed"), kernel, splits)
    )


@grids(
    Grid((1,), (1,), (1,)),
    Grid((1, 1), (1, 300), (1, 1, 1)),
    Grid((0, 5, 0), (3, 0), (0, 4, 0, 2)),
    Grid((5, 70), (3, 9), (0, 0)),
    Grid((0,), (3,), (4,)),
)
def test_thin_and_empty_tiles(grid, device):
    storages = itertools.product(["fp16", "fp32"], [("rows", "columns", None), ("mixed", "blocks", "mixed")])
    assert_no_faults([fault for precision, storage in storages for fault in trial(grid, device, precision, storage)])


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(("tiles", "seed"), list(itertools.product([1, 3], range(5))))
def test_forward_and_backward(tiles, seed, precision, device):
    """The tiles of `a` are column-major and each has its own memory, while those of `b` are views of one matrix."""
    grid = random_grid(seed, [tiles] * 3, 1024 if device == "cuda" else 256)
    a, b, grad, c = matrices(grid)
    faults = []
    for kernel in [name for owner, name in FAMILIES if owner == device == "cuda"] or [""]:
        leaves = [matrix.to(device, PRECISIONS[precision]).requires_grad_() for matrix in (a, b)]
        a_tiles = [[tile.t().contiguous().t() for tile in row] for row in split(leaves[0], grid.heights, grid.depths)]
        with native.force(kernel), poisoned_memory():
            output = join(F.tiled_matmul(a_tiles, split(leaves[1], grid.depths, grid.widths)))
            a_grad, b_grad = torch.autograd.grad(output, leaves, grad.to(output))
        for name, actual, expected in [
            ("c", output, c),
            ("a_grad", a_grad, grad @ b.T),
            ("b_grad", b_grad, a.T @ grad),
        ]:
            faults += inexact(f"{grid}, {precision}, forced {kernel!r}: {name}", actual.detach(), expected)
    assert_no_faults(faults)


def small_operands(device, dtype=torch.float64, grid=SMALL):
    a, b, *_ = (matrix.to(device, dtype, copy=True) for matrix in matrices(grid))
    return split(a, grid.heights, grid.depths), split(b, grid.depths, grid.widths)


@pytest.mark.parametrize("wanted", ["a", "b", "both"])
def test_gradients_of_one_tile_to_the_second_order(wanted, device):
    """The gradient of a sum has strides of zero, and the unused tiles have no gradient at all."""

    def second_derivatives(multiply):
        a, b = ([[tile.clone() for tile in row] for row in operand] for operand in small_operands(device))
        leaves = [tile.requires_grad_() for name, tile in [("a", a[1][0]), ("b", b[0][2])] if wanted in (name, "both")]
        c = multiply(a, b)
        first = torch.autograd.grad(c[1][2].square().sum() + c[1][0].sum(), leaves, create_graph=True)
        return first, torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves)

    expected = second_derivatives(lambda a, b: split(join(a) @ join(b), SMALL.heights, SMALL.widths))
    torch.testing.assert_close(second_derivatives(F.tiled_matmul), expected, rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_operands_may_be_broadcast_or_overlap_themselves(precision, device):
    line = torch.randint(-2, 3, (200,)).to(device, PRECISIONS[precision])
    a = [[line[:72].expand(40, 72), line[:40, None].expand(40, 9)]]
    b = [[line.as_strided((72, 48), (1, 2))], [line[:1].expand(9, 48)]]
    assert_no_faults(inexact(precision, F.tiled_matmul(a, b)[0][0], (join(a).double() @ join(b).double()).cpu()))


def test_results_are_separate_tensors(device):
    tiles = list(itertools.chain(*F.tiled_matmul(*small_operands(device))))
    assert all(tile.is_contiguous() and tile._base is None for tile in tiles)
    assert len({tile.untyped_storage().data_ptr() for tile in tiles}) == len(tiles)


def test_nan_stays_in_its_row_and_column(device):
    a, b, *_ = (matrix.clone() for matrix in matrices(RAGGED))
    a[70, 64] = b[65, 32] = math.nan
    for dtype in torch.float16, torch.float32:
        a_tiles = split(a.to(device, dtype), RAGGED.heights, RAGGED.depths)
        c = join(F.tiled_matmul(a_tiles, split(b.to(device, dtype), RAGGED.depths, RAGGED.widths)))
        assert_no_faults(inexact(f"{dtype}, NaN as 0.5:", c.nan_to_num(0.5), (a @ b).nan_to_num(0.5)))


def test_repeats_have_the_same_bits(device):
    a, b = ([[torch.randn(shape, device=device)] * 2] * 2 for shape in [(40, 1500), (1500, 72)])
    assert torch.equal(join(F.tiled_matmul(a, b)), join(F.tiled_matmul(a, b)))


def test_autocast(device):
    a, b = small_operands(device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        c = join(F.tiled_matmul(a, b))
    assert c.dtype == torch.bfloat16
    assert_no_faults(inexact("c", c, matrices(SMALL)[3]))


def test_autograd_notices_that_out_was_overwritten():
    out, scale = torch.zeros(2, 2), torch.ones(2, 2, requires_grad=True)
    product = (out * scale).sum()
    assert F.tiled_matmul([[torch.eye(2)]], [[torch.eye(2)]], [[out]])[0][0] is out
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.sanitizer
@forcing(KERNELS)
def test_each_kernel_briefly(device, kernel):
    """The tiles have no guards here, which would hide a stray read from the sanitizer."""
    for grid, dtype, splits in (RAGGED, torch.float16, 1), (ALIGNED, torch.bfloat16, 2), (SMALL, torch.float32, 0):
        a, b = small_operands(device, dtype, grid)
        with native.force(kernel, splits):
            c = F.tiled_matmul([[tile.t().contiguous().t() for tile in row] for row in a], b)
        assert_no_faults(inexact(f"{grid}, {dtype}, {kernel}:", join(c), matrices(grid)[3]))


@needs_gpu
@grids(RAGGED, random_grid(0, (12, 12, 12), 200))
def test_a_cuda_graph_keeps_the_list_of_tiles(grid):
    a, b = small_operands("cuda", torch.float16, grid)
    F.tiled_matmul(a, b)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        c = F.tiled_matmul(a, b)
    F.tiled_matmul(*small_operands("cuda", torch.float16, grid))
    for tile in itertools.chain(*a):
        tile.neg_()
    graph.replay()
    assert_no_faults(inexact(f"{grid}:", join(c), -matrices(grid)[3]))


@needs_gpu
@pytest.mark.parametrize("kernel", ["sm80", "sm90/2x128x256", "sm90/2x256x128", "sm90/64x128", "sm90/64x64"])
def test_products_that_fill_the_gpu_on_cuda(kernel):
    grid = Grid((3000, 1104), (1536, 128, 136), (200, 312))
    orders = itertools.product(["rows", "columns"], repeat=2)
    assert_no_faults([fault for order in orders for fault in trial(grid, "cuda", "bf16", (*order, None), kernel)])


def test_out_is_refused_exactly_when_it_shares_an_element():
    choose, refusals = random.Random(0), 0
    for _ in range(3000):
        memory, places = torch.ones(400), torch.arange(400)
        height, depth, width = (choose.randint(1, 5) for _ in range(3))
        pitches = [choose.randint(1, 24), choose.choice([1, 1, 2, 3, 7])]
        layouts = [
            (shape, choose.choice([pitches, pitches[::-1], choose.sample(range(25), 2)]), choose.randint(0, 40))
            for shape in ((height, depth), (height, width))
        ]
        read, written = (places.as_strided(*layout).flatten().tolist() for layout in layouts)
        a, out = (memory.as_strided(*layout) for layout in layouts)
        if len(set(written)) < len(written) or set(written) & set(read):
            refusals += 1
            with pytest.raises(ValueError, match=r"overlaps|share an address"):
                F.tiled_matmul([[a]], [[torch.ones(depth, width)]], [[out]])
        else:
            F.tiled_matmul([[a]], [[torch.ones(depth, width)]], [[out]])
            assert out.eq(depth).all()
    assert 500 < refusals < 2500


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda t: (t(2, 3), [[t(3, 4)]]), TypeError, "a must be a list of lists of tensors, not Tensor"),
        (lambda t: ([[t(2, 3)]], [t(3, 4)]), TypeError, "each row of b must be a list"),
        (lambda t: ([[None]], [[t(3, 4)]]), TypeError, "each tile of a must be a tensor, not NoneType"),
        (lambda t: ([], [[t(3, 4)]]), ValueError, "a must have at least one tile"),
        (lambda t: ([[t(2, 3)], []], [[t(3, 4)]]), ValueError, r"a\[1\] has 0 tiles, but a\[0\] has 1"),
        (lambda t: ([[t(2, 3)]], [[t(3)]]), ValueError, r"a tile of b must be a matrix, not of shape \[3\]"),
        (lambda t: ([[t(2, 3)] * 2], [[t(3, 4)]]), ValueError, "2 columns of tiles, but b has 1 rows of tiles"),
        (lambda t: ([[t(2, 3)]], [[t(5, 4)]]), ValueError, r"b\[0\]\[0\] has 5 rows, but a\[0\]\[0\] has 3 columns"),
        (
            lambda t: ([[t(2, 3), t(1, 3)]], [[t(3, 4)]] * 2),
            ValueError,
            r"a\[0\]\[1\] has 1 rows, but a\[0\]\[0\] has 2",
        ),
        (
            lambda t: ([[t(2, 3)]], [[t(3, 4).half()]]),
            ValueError,
            r"b\[0\]\[0\] is float16, but a\[0\]\[0\] is float32",
        ),
        (lambda t: ([[t(2, 3).int()]], [[t(3, 4).int()]]), ValueError, "must be float16, .* not int32"),
        (lambda t: ([[t(2, 3)]], [[t(3, 4)]], [[t(2, 4)] * 2]), ValueError, "out must have 1 by 1 tiles, not 1 by 2"),
        (lambda t: ([[t(2, 3)]], [[t(3, 4)]], [[t(2, 5)]]), ValueError, r"out\[0\]\[0\] has 5 columns, but b"),
        (lambda t: ([[t(2, 3)]], [[t(3, 4)]], [[t(4).expand(2, 4)]]), ValueError, "elements that share an address"),
        (lambda t: ([[x := t(3, 3)]], [[t(3, 3)]], [[x.t()]]), ValueError, "overlaps"),
        (lambda t: ([[t(2, 3)]], [[t(3, 4)] * 2], [[(x := t(2, 7))[:, :4], x[:, 3:]]]), ValueError, "overlaps"),
        (lambda t: ([[t(2, 3).requires_grad_()]], [[t(3, 4)]], [[t(2, 4)]]), ValueError, "no gradients with out="),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message, device):
    with pytest.raises(error, match=message):
        F.tiled_matmul(*arguments(functools.partial(torch.ones, device=device)))
    assert_no_faults(trial(SMALL, device, "fp32", ("rows", "rows", None)))


@needs_gpu
def test_tiles_on_the_cpu_and_on_cuda_are_refused():
    with pytest.raises(ValueError, match=r"b\[0\]\[0\] is on cpu, but a\[0\]\[0\] is on cuda"):
        F.tiled_matmul([[torch.ones(2, 2, device="cuda")]], [[torch.ones(2, 2)]])
