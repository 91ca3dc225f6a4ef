"""The other back ends' tests of sparse layers again. They keep float64 on the device, which only the emulation can."""

import importlib
import re

import pytest

from metal_support import only_emulated

pytestmark = only_emulated

# By module, the beginnings of the tests that always run, and of those that run with --all. Those left out are about
# the compiled library's own kernels or calls, or have more rows than the emulation can take.
BORROWED = {
    "activations": ("", "sparse|a_fused"),
    "arithmetic": ("float32_carries", ""),
    "autograd": (
        "autocast_with|gradient_penalty|gradient_of_a_sum",
        "first_and|only_wanted|autocast_computes|autocast_sums",
    ),
    "compat_flex_gemm": ("", ".*"),
    "compat_spconv": ("", ".*"),
    "compiled_operations": ("linear_layers|a_chain", "float32_parameters"),
    "crowds": ("", "crowds_among|crowds_briefly|an_input_gradient"),
    "functional": (
        "duplicates|taps_reach|far_corner|without_bias|one_misaligned|maps_are|weights_are|bad_arguments|unchecked",
        "output_feeds|any_layout|nan_reaches|random|row_order",
    ),
    "grids": ("four_levels|a_network|empty_sites", "layers_reach|voxels_keep|open_sites_cross"),
    "groups": ("", "groups|nan_stays|each_kernel"),
    "kernels": ("", "width|geometry|duplicate|algorithm|no_rows"),
    "limits": ("the_longest_steps", "the_most_taps"),
    "nn": ("", "loaded_layer"),
    "sharing": ("sites_go|long_lived|geometries", ""),
    "strided": (
        "input_that|far_corner|bad_arguments",
        "random|common|algorithms|no_rows|many_shuffled|repeats|nan_reaches|inverse|each_map|unchecked",
    ),
    "transforms": ("sparse_flops", "grad_jacrev|transforms_of_a|make_fx_records|a_mode"),
    "zero_tensors": ("as_each|a_gradient", "as_a_gradient"),
}
for module, (quick, long) in BORROWED.items():
    members = vars(importlib.import_module(f"test_{module}"))
    globals().update({key: value for key, value in members.items() if "Fixture" in type(value).__name__})
    for beginnings, mark in (quick, lambda test: test), (long, pytest.mark.long):
        for beginning in filter(None, beginnings.split("|")):
            chosen = [key for key in members if re.match(f"test_{beginning}", key)]
            assert chosen, f"test_{module} no longer has {beginning}"
            globals().update({f"test_{module}{key[4:]}": mark(members[key]) for key in chosen})
