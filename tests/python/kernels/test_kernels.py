"""Every kernel, forced, against float64: the forward pass and all three gradients."""

import pytest

from problems import (
    ALGORITHMS,
    CHAINING,
    DEVICES,
    FAMILIES,
    KERNELS,
    PRECISIONS,
    Case,
    assert_same_bits,
    cases,
    check_case,
    every_precision,
    forcing,
    on_gpu,
    problem,
)
from tapconv._backends import native

# Channels below, at and between the tiles' and stages' widths, aligned or not. The last tile of rows is mostly ragged.
widths = cases(
    Case(1, 1, 1),
    Case(1000, 3, 5),
    Case(777, 5, 16),
    Case(1301, 16, 33),
    Case(900, 33, 65),
    Case(1024, 32, 32),
    Case(850, 24, 12),
    Case(800, 32, 64),
    Case(1500, 64, 64),
    Case(641, 96, 128),
    Case(700, 128, 96),
    Case(515, 256, 256),
    Case(300, 72, 320),
    Case(300, 320, 24),
)


@forcing(KERNELS)
@every_precision
@widths
def test_width(case, precision, device, kernel):
    with native.force(kernel):
        check_case(case, device, precision)


@forcing(on_gpu(KERNELS))
@pytest.mark.parametrize("splits", [1, 3, 16], ids="splits{}".format)
@every_precision
@cases(Case(777, 5, 16), Case(900, 33, 65), Case(1500, 64, 64), Case(515, 256, 320))
def test_splits(case, precision, splits, device, kernel):
    with native.force(kernel, splits):
        check_case(case, device, precision)


@forcing(on_gpu(KERNELS))
@pytest.mark.parametrize("splits", [2, 4, 8], ids="splits{}".format)
@pytest.mark.parametrize("precision", ["fp16", "tf32"])
@cases(Case(300, 40, 65, distinct=250), Case(100, 96, 280, (3, 3, 2), groups=2, stride=2))
def test_splits_in_a_cluster(case, precision, splits, device, kernel):
    with native.force(kernel, splits):
        check_case(case, device, precision)


@forcing(on_gpu(KERNELS))
@every_precision
@cases(Case(150_001, 64, 96), Case(110_000, 16, 264), Case(150_001, 24, 16))
def test_many_tiles_per_block(case, precision, device, kernel):
    with native.force(kernel):
        check_case(case, device, precision)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_many_rows(device, precision):
    check_case(Case(100_003, 4, 8), device, precision)


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU and a build with CUDA")
@pytest.mark.parametrize("rows", [4096, 4097, 7169, 140_000, 450_000, 1_050_000, 1_200_000, 4_500_000])
@pytest.mark.parametrize("share", [1, 0.9], ids=["distinct", "repeats"])
def test_each_size_of_sort(share, rows):
    """One block, one team of them, several, several windows, the most keys for each thread, CUB, and cut keys."""
    check_case(Case(rows, 8, 8, distinct=int(share * rows)), "cuda", "fp32")


@pytest.mark.sanitizer
@pytest.mark.parametrize("channels", [6, 16], ids=["stem", "ordered"])
@pytest.mark.parametrize("distinct", [900, 700], ids=["distinct", "repeats"])
def test_large_kernel(distinct, channels, device):
    check_case(Case(900, channels, 32, (5, 5, 5), distinct=distinct), device, "fp16")


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU and a build with CUDA")
@pytest.mark.parametrize("channels", [4, 16], ids=["stem", "ordered"])
@pytest.mark.parametrize("rows", [30_000, 1_200_000])
def test_large_kernel_on_many_rows(rows, channels):
    check_case(Case(rows, channels, 8, (5, 3, 3)), "cuda", "fp16")


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU and a build with CUDA")
@pytest.mark.parametrize("channels", [8, 40])
def test_rows_for_several_launches(channels):
    check_case(Case(4_300_000, channels, channels, (3,), distinct=4_000_000), "cuda", "fp16")


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU and a build with CUDA")
def test_one_tap_on_many_rows():
    check_case(Case(1_200_000, 8, 8, (1, 1, 1), distinct=1_100_000), "cuda", "fp32")


@forcing(on_gpu(KERNELS))
@pytest.mark.parametrize("splits", [1, 3], ids="splits{}".format)
@cases(Case(700, 136, 64, distinct=600), Case(700, 264, 192, (3, 2, 2), stride=2), Case(300, 8, 128, (5, 3, 3)))
def test_weights_read_transposed(case, splits, device, kernel):
    with native.force(kernel, splits):
        check_case(case, device, "fp16")


@forcing(on_gpu(FAMILIES))
@every_precision
@cases(Case(9000, 128, 256), Case(2100, 256, 264, (5, 3, 3)), Case(3000, 128, 256, distinct=2000), Case(3, 128, 256))
def test_packed_pairs(case, precision, device, kernel):
    with native.force(kernel):
        check_case(case, device, precision)


@forcing(on_gpu(FAMILIES))
@pytest.mark.parametrize("splits", [3, 4, 25], ids="splits{}".format)
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@cases(
    Case(3, 768, 768),
    Case(900, 772, 40, (5, 5)),
    Case(3000, 264, 768, distinct=2000),
    Case(32_000, 768, 8),
    Case(32_000, 8, 768, distinct=31_000),
)
def test_regrouped_taps(case, precision, splits, device, kernel):
    with native.force(kernel, splits):
        check_case(case, device, precision)


@forcing(CHAINING)
@pytest.mark.parametrize("splits", [3, 7], ids="splits{}".format)
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@cases(Case(1100, 768, 768, distinct=1000), Case(300, 1536, 512, groups=2), Case(20_000, 768, 256, (5, 5)))
def test_chained_splits(case, precision, splits, device, kernel):
    with native.force(kernel, splits):
        check_case(case, device, precision)


@forcing(FAMILIES)
@every_precision
@cases(Case(150, 4096, 8, (3,)), Case(150, 8, 4096, (3,)))
def test_4096_channels(case, precision, device, kernel):
    with native.force(kernel):
        check_case(case, device, precision)


@forcing(on_gpu(FAMILIES))
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_4096_channels_on_both_sides(precision, device, kernel):
    with native.force(kernel):
        check_case(Case(200, 4096, 4096, (3,)), device, precision)


@forcing(FAMILIES)
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@cases(
    Case(600, 16, 24, (1, 1, 1)),
    Case(600, 16, 24, (5, 5, 5)),
    Case(600, 8, 16, (7, 7, 7)),
    Case(600, 3, 5, (7, 7, 7), 2),
    Case(600, 16, 16, (1, 3, 3)),
    Case(600, 16, 16, (3, 1, 5)),
    Case(600, 16, 24, (3, 3, 3), 2),
    Case(600, 16, 24, (3, 5, 3), (3, 1, 2)),
    Case(600, 16, 24, (3, 3, 3), (1, 1000, 1)),
    Case(600, 16, 24, (3,)),
    Case(600, 16, 24, (33,), 2),
    Case(20, 16, 24, (65,)),
    Case(600, 16, 24, (3, 3)),
    Case(600, 16, 24, (9, 7), (1, 2)),
    Case(600, 16, 24, (3, 3, 3, 3)),
    Case(600, 16, 24, (3, 1, 5, 3), (2, 1, 1, 2)),
)
def test_geometry(case, precision, device, kernel):
    with native.force(kernel):
        check_case(case, device, precision)


@forcing(FAMILIES)
@every_precision
@cases(
    Case(1000, 32, 48, distinct=980),
    Case(2000, 5, 33, distinct=1000),
    Case(3000, 16, 16, distinct=40),
    Case(500, 8, 8, (5, 5, 5), distinct=300),
    Case(300, 8, 8, distinct=1),
)
def test_duplicate_sites(case, precision, device, kernel):
    with native.force(kernel):
        check_case(case, device, precision)


@forcing([("cpu", ""), *on_gpu(FAMILIES)])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@every_precision
@cases(Case(1500, 64, 96), Case(700, 5, 33, (5, 3, 3)), Case(900, 16, 16, distinct=600))
def test_algorithm(case, precision, algorithm, device, kernel):
    with native.force(kernel):
        check_case(case, device, precision, algorithm)


@forcing(FAMILIES)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("precision", ["fp16", "fp32", "fp64"])
def test_no_rows_give_zero_gradients(precision, algorithm, device, kernel):
    with native.force(kernel):
        results = problem(Case(0, 1, 3), device, None).solve(precision, algorithm)
    assert [result.shape for result in results] == [(0, 3), (0, 1), (3, 3, 3, 3, 1), (3,)]
    assert not results.weight_grad.any()
    assert not results.bias_grad.any()


@forcing([("cpu", ""), *on_gpu(FAMILIES)])
@pytest.mark.parametrize("algorithm", ["auto", "masked_split_k"])
@pytest.mark.parametrize(("precision", "share"), [("fp16", 1), ("fp32", 1), ("bf16", 0.5)])
def test_100_repeats_have_equal_bits(precision, share, algorithm, device, kernel):
    rows, channels = (100_000, 64) if device == "cuda" else (1500, 16)
    instance = problem(Case(rows, channels, channels, distinct=int(share * rows)), device, PRECISIONS[precision])
    with native.force(kernel):
        first = instance.solve(precision, algorithm)
        for _ in range(100):
            assert_same_bits(instance.solve(precision, algorithm), first)


# The references stay on the CPU here, since a sanitizer slows PyTorch's many small kernels too.
@pytest.mark.sanitizer
@forcing(KERNELS)
@every_precision
@pytest.mark.parametrize(
    ("case", "splits"), [(Case(300, 72, 40), 1), (Case(300, 5, 33), 3), (Case(300, 16, 64), 1)], ids=str
)
def test_each_kernel_briefly(case, splits, precision, device, kernel):
    instance = problem(case, "cpu", None)
    with native.force(kernel, splits):
        instance.check(instance.solve(precision, device=device), precision)


@pytest.mark.sanitizer
@pytest.mark.parametrize("algorithm", ["implicit", "masked", "explicit"])
@pytest.mark.parametrize("precision", ["fp16", "fp32", "fp64"])
@cases(Case(300, 8, 8, (5, 3, 3)), Case(300, 5, 16, distinct=200), Case(100, 128, 256, (3,)), Case(25_000, 1, 1, (3,)))
def test_each_map_briefly(case, precision, algorithm, device):
    instance = problem(case, "cpu", None)
    instance.check(instance.solve(precision, algorithm, device), precision)


@pytest.mark.sanitizer
@forcing(on_gpu(FAMILIES))
def test_regrouping_briefly(device, kernel):
    instance = problem(Case(1100, 8, 768, distinct=1000), "cpu", None)
    with native.force(kernel, 3):
        instance.check(instance.solve("fp16", device=device), "fp16")


@pytest.mark.sanitizer
@forcing(CHAINING)
def test_chains_briefly(device, kernel):
    instance = problem(Case(200, 768, 256), "cpu", None)
    with native.force(kernel, 3):
        instance.check(instance.solve("fp16", device=device), "fp16")


@pytest.mark.sanitizer
@forcing(on_gpu(KERNELS))
def test_clusters_briefly(device, kernel):
    instance = problem(Case(100, 40, 40, (3, 3)), "cpu", None)
    with native.force(kernel, 4):
        instance.check(instance.solve("fp16", device=device), "fp16")
