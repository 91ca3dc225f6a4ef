// What the files of the bindings share. Each binds the public header of its name.
#pragma once

// Every file must see the same casters.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "context.h"
#include "tensor.h"

namespace tapconv::python {

using namespace nb::literals;
using Extents = std::vector<std::int64_t>;
using BatchSize = std::optional<std::int64_t>;

void bind_sites(nb::module_& module);
void bind_conv(nb::module_& module);
void bind_dense_conv(nb::module_& module);
void bind_tiled_matmul(nb::module_& module);
void bind_norm(nb::module_& module);
void bind_blocks(nb::module_& module);
void bind_reduce(nb::module_& module);
void bind_lookup(nb::module_& module);
void bind_dense(nb::module_& module);
void bind_curves(nb::module_& module);
void bind_voxelize(nb::module_& module);
void bind_network(nb::module_& module);
void bind_runtime(nb::module_& module);

}  // namespace tapconv::python
