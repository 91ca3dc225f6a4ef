// tapconv._core: the C++ API, function for function. python/tapconv/_core.pyi gives the Python types.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <cstring>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "context.h"
#include "conv.h"
#include "dense.h"
#include "direct.h"
#include "pytorch.h"
#include "tapconv/runtime.h"
#include "tapconv/sites.h"
#include "tapconv/voxelize.h"
#include "tensor.h"

namespace tapconv::python {
namespace {

using namespace nb::literals;
using Extents = std::vector<std::int64_t>;
// Structures arrive as tuples of their fields, which is quicker than making an object for every call.
using GeometryFields = std::tuple<Extents, Extents, Extents, Extents, bool>;

Geometry to_geometry(const GeometryFields& fields) {
  const auto& [kernel, stride, padding, dilation, transposed] = fields;
  return {Shape(kernel), Shape(stride), Shape(padding), Shape(dilation), transposed};
}

void bind_sites(nb::module_& module) {
  module.attr("MAX_ROWS") = kMaxRows;
  module.attr("MAX_CHANNELS") = kMaxChannels;

  module.def(
      "check_grid",
      [](const Extents& grid, std::optional<std::int64_t> batch_size) {
        const View no_coords{nullptr, DType::kInt32, Device::cpu(), {0, 1 + std::ssize(grid)}};
        check_sites(Context{}, {no_coords, Shape(grid)}, batch_size);
      },
      "grid"_a, "batch_size"_a.none());

  module.def(
      "check_sites",
      [](nb::handle coords, const Extents& grid, std::optional<std::int64_t> batch_size) {
        const Sites sites = to_sites(coords, grid);
        return run_unlocked(current_context(sites.coords.device), check_sites, sites, batch_size);
      },
      "coords"_a, "grid"_a, "batch_size"_a.none());

  module.def("same_bytes", [](nb::handle first, nb::handle second) {
    const View a = to_view(first, "coords");
    const View b = to_view(second, "coords");
    if (a.device != Device::cpu() || b.device != Device::cpu()) throw nb::value_error("coords must be on the CPU");
    return a.bytes() == b.bytes() && (a.bytes() == 0 || std::memcmp(a.data, b.data, a.bytes()) == 0);
  });

  module.def(
      "reached_sites",
      [](nb::handle coords, const Extents& grid, const GeometryFields& fields, std::optional<std::int64_t> batch_size) {
        const Sites sites = to_sites(coords, grid);
        const Geometry geometry = to_geometry(fields);
        const Shape output = output_grid(sites.grid, geometry);
        const Array reached = run_for_tensors(sites.coords.device, reached_sites, sites, geometry, batch_size);
        return nb::make_tuple(to_tensor(reached), Extents(output.begin(), output.end()));
      },
      "coords"_a, "grid"_a, "geometry"_a, "batch_size"_a.none());
}

void bind_maps(nb::module_& module) {
  nb::class_<Map>(module, "Map")
      .def_prop_ro("input_rows", &Map::input_rows)
      .def_prop_ro("output_rows", &Map::output_rows)
      .def("transposed", &Map::transposed);

  module.def("submanifold_map", [](nb::handle coords, const Extents& grid, const Extents& kernel,
                                   const Extents& dilation, bool channelwise) {
    const Sites sites = to_sites(coords, grid);
    return run(sites.coords.device, submanifold_map, sites, Shape(kernel), Shape(dilation),
               MapOptions{.channelwise = channelwise});
  });

  module.def("conv_map",
             [](nb::handle input_coords, const Extents& input_grid, nb::handle output_coords,
                const Extents& output_grid, const GeometryFields& geometry, bool reversible, bool channelwise) {
               const Sites input = to_sites(input_coords, input_grid);
               return run(input.coords.device, conv_map, input, to_sites(output_coords, output_grid),
                          to_geometry(geometry), MapOptions{reversible, channelwise});
             });

  module.def("count_pairs",
             [](const Map& map) { return run_unlocked(current_context(map.device()), count_pairs, map); });
}

void bind_voxelize(nb::module_& module) {
  module.def(
      "voxelize",
      [](nb::handle points, const Xyz& voxel_size, const std::optional<std::pair<Xyz, Xyz>>& box) {
        const View view = to_view(points, "points");
        const auto bounds = box ? std::optional(Bounds{box->first, box->second}) : std::nullopt;
        const Voxels voxels = run_for_tensors(view.device, voxelize, view, voxel_size, bounds);
        return nb::make_tuple(to_tensor(voxels.coords), to_tensor(voxels.features), to_tensor(voxels.point_rows),
                              Extents(voxels.grid.begin(), voxels.grid.end()));
      },
      "points"_a, "voxel_size"_a, "bounds"_a.none());
}

void bind_runtime(nb::module_& module) {
  module.attr("__version__") = TAPCONV_VERSION;
  module.def("cuda_architectures", cuda_architectures);
  module.def("kernel_names", [](int gpu) { return kernel_names(gpu < 0 ? Device::cpu() : Device::cuda(gpu)); });
  nb::class_<CapturedGraph>(module, "CapturedGraph")
      .def_ro("id", &CapturedGraph::id)
      .def_prop_ro("expired", [](const CapturedGraph& graph) { return graph.lifetime.expired(); });
  module.def("captured_graph",
             [](int gpu) { return captured_graph(current_context(Device::cuda(gpu)), Device::cuda(gpu)); });
  module.def("use_c_interfaces", use_c_interfaces);
}

}  // namespace
}  // namespace tapconv::python

NB_MODULE(_core, module) {
  using namespace tapconv::python;
  // A map that is still referenced when the interpreter ends is no fault of the user's.
  nb::set_leak_warnings(false);
  find_pytorch();
  bind_sites(module);
  bind_maps(module);
  bind_conv(module);
  bind_dense(module);
  bind_direct(module);
  bind_voxelize(module);
  bind_runtime(module);
}
