#include "tapconv/sites.h"

#include <cstring>

#include "module.h"

namespace tapconv::python {
namespace {

using GeometryFields = std::tuple<Extents, Extents, Extents, Extents, bool>;

Geometry to_geometry(const GeometryFields& fields) {
  const auto& [kernel, stride, padding, dilation, transposed] = fields;
  return {Shape(kernel), Shape(stride), Shape(padding), Shape(dilation), transposed};
}

}  // namespace

void bind_sites(nb::module_& module) {
  module.attr("MAX_ROWS") = kMaxRows;
  module.attr("MAX_CHANNELS") = kMaxChannels;

  module.def(
      "check_grid",
      [](const Extents& grid, BatchSize batch_size) {
        const View no_coords{nullptr, DType::kInt32, Device::meta(), {0, 1 + std::ssize(grid)}};
        check_sites(Context{}, {no_coords, Shape(grid)}, batch_size);
      },
      "grid"_a, "batch_size"_a.none(), "`check_sites` without coordinates.");

  module.def(
      "check_sites",
      [](const Tensor& coords, const Extents& grid, BatchSize batch_size) {
        const Sites sites = to_sites(coords, grid);
        return run_unlocked(current_context(sites.coords.device), check_sites, sites, batch_size);
      },
      "coords"_a, "grid"_a, "batch_size"_a.none());

  module.def(
      "same_bytes",
      [](const Tensor& first, const Tensor& second) {
        const View a = to_view(first, "coords");
        const View b = to_view(second, "coords");
        if (a.device != Device::cpu() || b.device != Device::cpu()) throw nb::value_error("coords must be on the CPU");
        return a.bytes() == b.bytes() && (a.bytes() == 0 || std::memcmp(a.data, b.data, a.bytes()) == 0);
      },
      "first"_a, "second"_a, "For CPU tensors. It takes a fraction of the time of `torch.equal`.");

  module.def(
      "reached_levels",
      [](const Tensor& coords, const std::vector<std::pair<Extents, GeometryFields>>& fields, BatchSize batch_size,
         bool check) {
        const View view = to_view(coords, "coords");
        std::vector<Level> levels;
        levels.reserve(fields.size());
        for (const auto& [grid, geometry] : fields) levels.push_back({Shape(grid), to_geometry(geometry)});
        std::vector<Tensor> results;
        for (const Array& level : run_for_tensors(view.device, reached_levels, view, levels, batch_size, check)) {
          results.push_back(to_tensor(level));
        }
        return results;
      },
      "coords"_a, "levels"_a, "batch_size"_a.none(), "check"_a, "A level is its input's grid and its geometry.");

  nb::class_<Map>(module, "Map", nb::is_final())
      .def_prop_ro("input_rows", &Map::input_rows)
      .def_prop_ro("output_rows", &Map::output_rows)
      .def("transposed", &Map::transposed);

  module.def(
      "submanifold_map",
      [](const Tensor& coords, const Extents& grid, const Extents& kernel, const Extents& dilation, bool channelwise) {
        const Sites sites = to_sites(coords, grid);
        return run(sites.coords.device, submanifold_map, sites, Shape(kernel), Shape(dilation),
                   MapOptions{.channelwise = channelwise});
      },
      "coords"_a, "grid"_a, "kernel"_a, "dilation"_a, "channelwise"_a);

  module.def(
      "conv_map",
      [](const Tensor& input_coords, const Extents& input_grid, const Tensor& output_coords, const Extents& output_grid,
         const GeometryFields& geometry, bool reversible, bool channelwise, std::int64_t pair_products) {
        const Sites input = to_sites(input_coords, input_grid);
        return run(input.coords.device, conv_map, input, to_sites(output_coords, output_grid), to_geometry(geometry),
                   MapOptions{reversible, channelwise, pair_products});
      },
      "input_coords"_a, "input_grid"_a, "output_coords"_a, "output_grid"_a, "geometry"_a, "reversible"_a,
      "channelwise"_a, "pair_products"_a = 0);

  module.def(
      "count_pairs", [](const Map& map) { return run_unlocked(current_context(map.device()), count_pairs, map); },
      "map"_a);
}

}  // namespace tapconv::python
