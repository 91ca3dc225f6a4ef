"""The adapters for TileOPs and xformers."""

import pytest
import torch

from compat_support import assert_equal, assert_equal_with_gradients, integers
from tapconv import functional
from tapconv.compat.tileops import ops
from tapconv.compat.tileops.kernels import convolution as kernels
from tapconv.compat.xformers.ops.tiled_matmul import tiled_matmul, tiled_matmul_out


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("weight_shape", "options", "name", "direct"),
    [
        ((4, 3, 2), {"padding": "same"}, "Conv1dKernel", False),
        ((4, 3, 1), {"padding": "valid"}, "Conv1dPointwiseKernel", False),
        ((4, 1, 3), {"groups": 4}, "GroupConv1dKernel", True),
        ((8, 1, 3), {"groups": 4}, "GroupConv1dKernel", False),
        ((4, 32, 1, 1), {"tune": True}, "Conv2d1x1Kernel", False),
        ((4, 16, 1, 1), {"padding": 1}, "Conv2dKernel", False),
        ((4, 32, 3, 3), {"padding": 1, "dilation": 2}, "Conv2dSymmetricKernel", False),
        ((4, 32, 3, 3), {"stride": (1, 2)}, "Conv2dKernel", False),
        ((4, 32, 3, 3), {"groups": 2}, "GroupConv2dKernel", False),
        ((4, 3, 1, 1, 1), {}, "Conv3dKernel", False),
        ((4, 2, 3, 3, 3), {"groups": 2, "stride": 2}, "GroupConv3dKernel", False),
    ],
)
def test_operators_name_their_kernels(device, weight_shape, options, name, direct):
    dimensions = len(weight_shape) - 2
    input = integers(2, weight_shape[1] * options.get("groups", 1), *(7, 6, 5)[:dimensions])
    operands = [t.to(device, torch.float16) for t in (input, integers(*weight_shape), integers(weight_shape[0]))]
    geometry = {key: value for key, value in options.items() if key != "tune"}
    expected = getattr(torch.nn.functional, f"conv{dimensions}d")(*(t.cpu().double() for t in operands), **geometry)
    for variant in "Bias", "":
        op = getattr(ops, f"Conv{dimensions}d{variant}FwdOp")(**options)
        assert_equal(op(*operands), expected)
        assert type(op.kernel) is getattr(kernels, name) and op.kernel.use_direct is direct
        assert op.kernel.plan == functional.conv_plan(*operands, **options)


def test_the_cache_and_the_roofline_follow_the_shapes(device):
    op = ops.Conv2dFwdOp(padding=1)
    with pytest.raises(RuntimeError, match="requires a prior forward"):
        op.eval_roofline()
    weight = torch.ones(5, 4, 3, 3, dtype=torch.bfloat16, device=device)
    for batch, entries in (1, 1), (1, 1), (2, 2), (1, 2):
        op(weight.new_ones(batch, 4, 6, 6), weight)
        assert len(op._kernel_cache) == len(list(op.iter_kernels())) == entries
        assert op.eval_roofline() == (2 * batch * 5 * 36 * 4 * 9, 2 * (batch * 9 * 36 + 180))
    op(weight.new_ones(1, 4, 6, 6), weight, weight.new_ones(5))
    assert op.eval_roofline() == (5 * 36 * (2 * 4 * 9 + 1), 2 * (9 * 36 + 180 + 5))


def test_operators_refuse_bad_arguments():
    with pytest.raises(ValueError, match="bias=True"):
        ops.Conv1dBiasFwdOp(bias=False)
    with pytest.raises(TypeError, match="bias must be a tensor"):
        ops.Conv1dBiasFwdOp()(torch.ones(1, 2, 5), torch.ones(2, 2, 3))
    with pytest.raises(ValueError, match="input must be"):
        ops.Conv2dFwdOp()(torch.ones(2, 5, 5), torch.ones(2, 2, 3, 3))
    with pytest.raises(NotImplementedError, match="kernel_map"):
        ops.Conv3dFwdOp(kernel_map={"conv3d_kernel": object})


def tiles(matrix, heights, widths):
    return [list(row.split(widths, dim=1)) for row in matrix.split(heights)]


def test_tiled_products_compile_without_a_break(device):
    a, b = (integers(*shape).to(device).requires_grad_() for shape in [(9, 12), (12, 7)])
    compiled = torch.compile(tiled_matmul, fullgraph=True, backend="aot_eager")
    rows = compiled(tiles(a, [9], [5, 7]), tiles(b, [5, 7], [1, 2, 4]))
    assert_equal_with_gradients(torch.cat(rows[0], dim=1), a.double() @ b.double(), [a, b])


def test_tiled_products(device):
    a, b = (integers(*shape).to(device).requires_grad_() for shape in [(9, 12), (12, 7)])
    operands = tiles(a, [4, 5], [5, 7]), tiles(b, [5, 7], [3, 4])
    product = torch.cat([torch.cat(row, dim=1) for row in tiled_matmul(*operands)])
    assert_equal_with_gradients(product, a.double() @ b.double(), [a, b])

    out = torch.empty_like(product)
    assert tiled_matmul_out(*operands, tiles(out, [4, 5], [3, 4])) is None
    assert_equal(out, product)
    with pytest.raises(AssertionError):
        tiled_matmul(operands[0], tiles(b, [6, 6], [3, 4]))
